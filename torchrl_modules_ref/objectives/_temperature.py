"""The entropy temperature, which every maximum-entropy loss shares."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from torchrl_modules_ref._core.checks import check_choice
from torchrl_modules_ref._core.keys import key_path
from torchrl_modules_ref.data import Composite, TensorSpec
from torchrl_modules_ref.objectives._actions import draw
from torchrl_modules_ref.objectives.common import LossModule


class TemperedLoss(LossModule):
    """A loss with a temperature α, learnt so that the policy's entropy nears a target."""

    log_alpha: Tensor
    _target_entropy: Tensor

    def _add_temperature(
        self,
        alpha_init: float,
        min_alpha: float | None,
        max_alpha: float | None,
        fixed_alpha: bool,
        target_entropy: float | str,
        action_spec: TensorSpec | None = None,
    ) -> None:
        """Call it after the actor is registered."""
        if not (0 < alpha_init < math.inf and 0 <= (min_alpha or 0) <= (max_alpha or math.inf)):
            raise ValueError(
                f"Needs alpha_init > 0 and 0 <= min_alpha <= max_alpha, got {alpha_init}, {min_alpha} "
                f"and {max_alpha}."
            )
        device, self.fixed_alpha = self._device(), fixed_alpha
        self._register_coefficient("alpha_init", alpha_init, device)
        self._bounded = bool(min_alpha or max_alpha)
        if self._bounded:
            low = math.log(min_alpha) if min_alpha else -math.inf
            self._register_coefficient("min_log_alpha", low, device)
            self._register_coefficient("max_log_alpha", math.log(max_alpha or math.inf), device)
        log_alpha = torch.tensor(math.log(alpha_init), device=device)
        if fixed_alpha:
            self.register_buffer("log_alpha", log_alpha)
        else:
            self.log_alpha = nn.Parameter(log_alpha)
        self._automatic = isinstance(target_entropy, str)
        if self._automatic:
            check_choice("target_entropy", target_entropy, ["auto"])
            spec = getattr(self.actor_network, "spec", None) if action_spec is None else action_spec
            target_entropy = -_size(spec)
        # torch.compile drops writes to a float64 scalar.
        self._register_coefficient("_target_entropy", float(target_entropy), device, torch.float32)

    @property
    def target_entropy(self) -> Tensor:
        """The entropy to aim for. Assigning a number to it ends the automatic choice."""
        return self._target_entropy

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "target_entropy":
            name, value, self._automatic = "_target_entropy", float(value), False
        super().__setattr__(name, value)

    @property
    def alpha(self) -> Tensor:
        """The temperature, within its bounds and without a gradient."""
        self._clamp_alpha()
        return self.log_alpha.detach().exp()

    def _clamp_alpha(self) -> None:
        if self._bounded:
            with torch.no_grad():
                self.log_alpha.clamp_(self.min_log_alpha, self.max_log_alpha)

    def alpha_loss(self, log_prob: Tensor) -> Tensor:
        """Returns the temperature's loss for each of the actor's log-probabilities."""
        return -self.log_alpha * (log_prob.detach() + self._target_entropy)

    def _draw(self, distribution: Any) -> tuple[Any, Tensor]:
        """Draws an action. Its shape gives the automatic target, which a spec can only suggest."""
        action, log_prob = draw(distribution)
        if self._automatic:
            parts = [action] if isinstance(action, Tensor) else action.values(True, True)
            self._target_entropy.fill_(-sum(x.shape[log_prob.ndim :].numel() for x in parts))
        return action, log_prob

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        for name in ("target_entropy", "target_entropy_buffer"):  # TorchRL's other names for it
            if prefix + name in state:
                state[f"{prefix}_target_entropy"] = state.pop(prefix + name)
        super()._load_from_state_dict(state, prefix, *args)


def _size(spec: Any) -> float:
    """Counts the numbers in one agent's action, or returns NaN."""
    if not isinstance(spec, Composite):
        return spec.shape.numel() if isinstance(spec, TensorSpec) else math.nan
    sizes = []
    for key, leaf in spec.items(True, True):
        if leaf is not None:
            group = spec[key_path(key)[:-1]] if len(key_path(key)) > 1 else spec
            sizes.append(leaf.shape[group.ndim :].numel())
    return sum(sizes) if sizes else math.nan
