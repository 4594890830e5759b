"""The one-step target, as a function of a tensordict."""

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from torchrl_modules_ref._core.checks import require
from torchrl_modules_ref.objectives.value.td import TD0Estimator


def next_state_value(
    tensordict: TensorDictBase,
    operator: nn.Module | None = None,
    next_val_key: NestedKey = "state_action_value",
    gamma: float = 0.99,
    pred_next_val: Tensor | None = None,
) -> Tensor:
    r"""Computes the one-step target of a critic, without a gradient.

    .. math:: y = r + \gamma^n V(s')

    :math:`V` counts as 0 after a terminated step, but not after one that was only truncated.

    Args:
        tensordict: The steps. They are left as they are.
        operator: A tensordict module that gives :math:`V` from the entries under ``"next"``.
        next_val_key: The key of its output.
        gamma: The discount.
        pred_next_val: The values, if they are known already. The operator is then not called.

    Keys:
        Reads ``"reward"``, ``"done"`` and ``"terminated"`` under ``"next"`` (``[*batch, 1]``), and
        :math:`n` from ``"steps_to_next_obs"`` if present. The result is ``[*batch]``.

    Examples:
        With :math:`V(s) = |s|`, the first target is 1 + 0.25 × 4.

        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.modules import ValueOperator
        >>> from torchrl_modules_ref.objectives import next_state_value
        >>> later = {"observation": [[-4.0], [8.0]], "reward": [[1.0], [3.0]], "done": [[False], [True]]}
        >>> data = TensorDict(next=later, batch_size=[2])
        >>> next_state_value(data, ValueOperator(abs), "state_value", gamma=0.25)
        tensor([2., 3.])
    """
    if operator is None and pred_next_val is None:
        raise ValueError("next_state_value needs an operator or pred_next_val.")
    reward = require(tensordict, ("next", "reward"), "next_state_value", "Add that entry.")
    if pred_next_val is not None and reward.shape == (*pred_next_val.shape, 1):
        pred_next_val = pred_next_val.unsqueeze(-1)
    estimator = TD0Estimator(gamma=gamma, value_network=operator, device=reward.device)
    estimator.set_keys(value=next_val_key)
    with torch.no_grad():
        return estimator.value_estimate(tensordict, next_value=pred_next_val).squeeze(-1)
