"""Keeps a gradient away from weights, for losses that users write."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_modules_ref._core.compat.modules import parameter_slots, swapped


@contextmanager
def hold_out_net(network: nn.Module) -> Iterator[None]:
    """Within the block, calls of a network give a gradient to its inputs but not to its weights.

    The network holds detached weights until the block ends, for every thread that calls it. Lazy
    layers must have run once.

    Args:
        network: The network to hold out.

    Examples:
        >>> import torch
        >>> from torchrl_modules_ref.objectives import hold_out_net
        >>> critic = torch.nn.Linear(1, 1, bias=False)
        >>> critic.weight.data = torch.tensor([[3.0]])
        >>> action = torch.tensor([2.0], requires_grad=True)
        >>> with hold_out_net(critic):
        ...     value = critic(action)
        >>> value.backward()
        >>> action.grad, critic.weight.grad, critic.weight.requires_grad
        (tensor([3.]), None, True)
    """
    if not isinstance(network, nn.Module):
        raise TypeError(f"network must be an nn.Module, got {type(network).__name__}.")
    tables = [parameter_slots(layer) for layer in network.modules()]
    with swapped([(t, k, x.detach()) for t in tables for k, x in t.items() if x is not None]):
        yield


@contextmanager
def hold_out_params(
    params: TensorDictBase | Iterable[Tensor],
) -> Iterator[TensorDictBase | tuple[Tensor, ...]]:
    """Gives the block detached views of some weights. The weights themselves stay as they are.

    Args:
        params: A tensordict, which gives a tensordict, or tensors, which give a tuple.

    Examples:
        Only one factor of w × w gets a gradient.

        >>> import torch
        >>> from torchrl_modules_ref.objectives import hold_out_params
        >>> w = torch.tensor(3.0, requires_grad=True)
        >>> with hold_out_params([w]) as (held,):
        ...     (w * held).backward()
        >>> w.grad
        tensor(3.)
        >>> from tensordict import TensorDict
        >>> with hold_out_params(TensorDict(w=w)) as held:
        ...     print(held["w"])
        tensor(3.)
    """
    if isinstance(params, TensorDictBase):
        yield params.detach()
    else:
        yield tuple(weight.detach() for weight in params)
