"""The steps that soft actor-critic and its relatives have in common."""

from typing import Any

from tensordict import TensorDictBase
from torch import Tensor

from torchrl_modules_ref._core.compat.entries import store
from torchrl_modules_ref._core.keys import STEP_KEYS
from torchrl_modules_ref.objectives._actions import one_each, with_action
from torchrl_modules_ref.objectives._evaluation import distribution
from torchrl_modules_ref.objectives._temperature import TemperedLoss

Part = tuple[Tensor, dict[str, Tensor]]

SOFT_KEYS = STEP_KEYS(action="action", priority="td_error", priority_weight="priority_weight")
SAC_KEYS = SOFT_KEYS(
    value="state_value", state_action_value="state_action_value", log_prob="action_log_prob"
)
SCALARS = ("alpha", "entropy")
TERMS = ("loss_actor", "loss_qvalue", "loss_alpha", *SCALARS)


def acted(
    loss: TemperedLoss, states: TensorDictBase, actor: Any, at_next: bool = False
) -> tuple[TensorDictBase, Tensor]:
    """Returns the states with a drawn action, and log π."""
    action, log_prob = loss._draw(distribution(actor, states, loss, at_next=at_next))
    return with_action(states, loss.tensor_keys.action, action), log_prob


def soft_value(
    loss: TemperedLoss, states: TensorDictBase, actor: Any, at_next: bool = False, **which: bool
) -> tuple[Tensor, Tensor]:
    """Returns min Q − α log π for a drawn action, and log π."""
    states, log_prob = acted(loss, states, actor, at_next)
    key = loss.tensor_keys.state_action_value
    q = loss._values("qvalue_network", states, key, at_next=at_next, **which)
    return one_each(key, q, log_prob).min(0).values - loss.alpha * log_prob, log_prob


def fit_critics(
    loss: TemperedLoss, tensordict: TensorDictBase, q: Tensor, next_value: Tensor
) -> Part:
    """Sums the distances from ``q``, ``[critics, ..., 1]``, to the target of ``next_value``."""
    target = loss._td_target(tensordict, next_value).squeeze(-1)
    keys = loss.tensor_keys
    q = one_each(getattr(keys, "action_value", None) or keys.state_action_value, q, target)
    distances = loss._distance(q, target.expand_as(q)).sum(0)
    return loss._reduce(distances, tensordict), {"td_error": (q.detach() - target).abs().amax(0)}


def gather_terms(
    loss: TemperedLoss, tensordict: TensorDictBase, critics: Part, actor: Part
) -> dict[str, Tensor]:
    """Adds the temperature's terms to the two parts, and writes the priorities."""
    log_prob = actor[1]["log_prob"]
    store(tensordict, loss.tensor_keys.priority, critics[1]["td_error"])
    return {
        "loss_actor": actor[0],
        "loss_qvalue": critics[0],
        "loss_alpha": loss._reduce(loss.alpha_loss(log_prob), tensordict),
        "alpha": loss.alpha,
        "entropy": -loss._average(log_prob, tensordict),
    }
