"""One optimizer in place of several."""

import inspect

from torch.optim import Optimizer


def group_optimizers(*optimizers: Optimizer | None) -> Optimizer:
    """Joins optimizers of one class, so that a single ``step()`` does the work of them all.

    Each parameter group keeps its settings, and each parameter its state. Use the result in place of
    the originals, and make learning-rate schedulers for it afterwards.

    Args:
        *optimizers: Optimizers with no parameter in common. ``None`` is passed over.

    Examples:
        >>> import torch
        >>> from torchrl_modules_ref.objectives import group_optimizers
        >>> a, b = torch.nn.Parameter(torch.tensor(1.0)), torch.nn.Parameter(torch.tensor(1.0))
        >>> optimizer = group_optimizers(torch.optim.SGD([a], lr=0.25), torch.optim.SGD([b], lr=2))
        >>> (a + b).backward()
        >>> optimizer.step()
        >>> a.item(), b.item()
        (0.75, -1.0)
    """
    given = [optimizer for optimizer in optimizers if optimizer is not None]
    kinds = [type(optimizer) for optimizer in given]
    if len(set(kinds)) != 1 or not isinstance(given[0], Optimizer):
        names = [kind.__name__ for kind in kinds]
        raise ValueError(f"group_optimizers needs optimizers of one class, got {names}.")
    accepted = inspect.signature(kinds[0]).parameters
    defaults = {name: x for name, x in given[0].defaults.items() if name in accepted}
    groups = [dict(group) for optimizer in given for group in optimizer.param_groups]
    joined = kinds[0](groups, **defaults)
    for optimizer in given:
        joined.state.update(optimizer.state)
    return joined
