"""What the policy-gradient losses share: the advantage, the critic's loss and the entropy bonus."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor

from torchrl_modules_ref._core.checks import check_positive_int, require
from torchrl_modules_ref._core.compat.entries import look_up, put, unbatched
from torchrl_modules_ref._core.keys import STEP_KEYS, as_key, key_path
from torchrl_modules_ref.objectives._actions import check_probabilistic
from torchrl_modules_ref.objectives._evaluation import distribution
from torchrl_modules_ref.objectives._likelihoods import (
    entropy,
    flat_keys,
    heads,
    joint,
    log_prob_of,
    one_for_each,
    policy_keys,
)
from torchrl_modules_ref.objectives._trajectories import is_in_order
from torchrl_modules_ref.objectives.value.base import ValueEstimatorBase
from torchrl_modules_ref.objectives.value.choice import ValueEstimators
from torchrl_modules_ref.objectives.value.td import TD0Estimator
from torchrl_modules_ref.objectives.value.vtrace import VTrace

if TYPE_CHECKING:
    from torchrl_modules_ref.objectives.common import LossModule as Loss
else:
    Loss = object

# Where a call keeps the critic's output between the estimator and the critic's loss.
LIVE_VALUE = "_live_value"


class PolicyGradient(Loss):
    """A mixin for a :class:`LossModule` with an actor and a critic of states."""

    default_keys = STEP_KEYS(
        advantage="advantage",
        value_target="value_target",
        value="state_value",
        action="action",
        sample_log_prob="action_log_prob",
    )
    default_value_estimator = ValueEstimators.GAE
    _estimated_network = "critic_network"
    _head_coeffs: Mapping[NestedKey, str] = {}  # the buffer with each head's entropy coefficient
    actor_network: Any
    critic_network: Any
    clip_value: Tensor
    critic_coeff: Tensor
    entropy_coeff: Tensor

    # For constructors.

    def _add_actor(self, actor: Any, reduction: str | None, distance: str, delayed: bool) -> None:
        check_probabilistic(actor, self)
        self._configure(reduction, loss_function=distance)
        self._add_network("actor_network", actor, delayed)
        self.set_keys(**policy_keys(actor))

    def _add_critic(
        self, critic: Any, separate: bool, clip_value: float | None, delayed: bool = False
    ) -> list[str]:
        """Registers the critic, and returns the names of the figures that come with it."""
        self._add_network("critic_network", critic, delayed, separate)
        if clip_value is None:
            return []
        self._add_coefficient("clip_value", clip_value)
        return ["value_clip_fraction"]

    def _add_entropy(self, bonus: bool, samples: int, coeff: Any) -> list[str]:
        """Registers the entropy's coefficients, and returns the names of its outputs."""
        self.entropy_bonus = bonus
        self.samples_mc_entropy = check_positive_int("samples_mc_entropy", samples)
        actions = flat_keys(self.tensor_keys.action)
        if isinstance(coeff, Mapping):
            given = {as_key(key): value for key, value in coeff.items()}
            found: list[Any] = [given.get(key, given.get(_entropy_key(key))) for key in actions]
            if len(given) != len(actions) or any(value is None for value in found):
                raise ValueError(f"entropy_coeff needs exactly {actions}, got {list(given)}.")
            coeff = found[0]
            if len(actions) > 1:
                self._head_coeffs = {k: "_".join(("entropy_coeff", *key_path(k))) for k in actions}
                for name, value in zip(self._head_coeffs.values(), found, strict=True):
                    self._register_coefficient(name, value, self._device())
        if not self._head_coeffs:
            coeff = 0.01 if coeff is None else coeff
            self._register_coefficient("entropy_coeff", coeff, self._device())
        return ["entropy", "loss_entropy", *["composite_entropy"] * (len(actions) > 1)] * bonus

    def _add_coefficient(self, name: str, value: Any, dtype: torch.dtype | None = None) -> None:
        if isinstance(value, bool) or not value >= 0:
            raise ValueError(f"{name} must be a number that is not negative, got {value!r}.")
        self._register_coefficient(name, value, self._device(), dtype)

    @property
    def in_keys(self) -> list[NestedKey]:
        """The keys that the loss reads. Those under ``"next"`` serve only to estimate advantages."""
        keys = self.tensor_keys
        stored = [keys.advantage, keys.value_target, *[keys.value] * self._clips_value()]
        return flat_keys(self._step_keys(), stored, keys.sample_log_prob)

    def make_value_estimator(
        self, value_type: ValueEstimators | ValueEstimatorBase | None = None, **hyperparams: Any
    ) -> Self:
        """Chooses the estimator for batches that have no advantage. V-trace gets the loss's actor.

        Args:
            value_type: A kind of estimator, or a ready one. Defaults to GAE.
            **hyperparams: Arguments of the estimator, over those of :func:`default_value_kwargs`.
        """
        if value_type is ValueEstimators.VTrace:
            hyperparams.setdefault("actor_network", self.actor_network)
        return super().make_value_estimator(value_type, **hyperparams)

    # For the terms.

    def _scored(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, Any, Tensor]:
        """Returns the steps with their advantage, the policy, and the actions' log-probability."""
        policy = distribution(self.actor_network, tensordict, self)
        log_prob = log_prob_of(policy, tensordict, self.tensor_keys.action, self)
        if look_up(tensordict, self.tensor_keys.advantage) is None:
            tensordict = self._estimated(tensordict, policy)
        return tensordict, policy, log_prob

    def _advantage(self, tensordict: TensorDictBase, log_prob: Tensor) -> Tensor:
        key = self.tensor_keys.advantage
        return one_for_each(key, look_up(tensordict, key).detach(), log_prob)

    def _estimated(self, tensordict: TensorDictBase, policy: Any) -> TensorDictBase:
        """Returns a copy with the advantage and the value target."""
        keys, estimator, steps = self.tensor_keys, self.value_estimator, tensordict.copy()
        critic = self._modules.get("critic_network")
        if critic is None and estimator.value_network is None and keys.value not in steps:
            require(steps, keys.advantage, self, "Add it, or give the loss a critic_network.")
        usual = (
            type(estimator).forward is ValueEstimatorBase.forward and not estimator.skip_existing
        )
        if usual and critic is not None and estimator.value_network is critic:
            put(steps, LIVE_VALUE, value := self._state_value(steps))
            shares = isinstance(estimator, VTrace) and estimator.actor_network is self.actor_network
            with torch.no_grad():
                advantage, target = estimator._estimate(
                    steps, value.detach(), self._next_value(steps), None, *[policy] * shares
                )
            steps.set(keys.advantage, advantage).set(keys.value_target, target)
            steps.setdefault(keys.value, value.detach())
        else:
            with torch.no_grad():
                steps = estimator(steps)
        flat = tensordict.ndim == 1 and not isinstance(estimator, TD0Estimator)
        if flat and not is_in_order(tensordict, self._inputs(), keys.done):
            raise ValueError(
                f"{type(self).__name__} found no {keys.advantage!r}, and the rows do not seem to "
                "follow each other in time. Run the estimator first, on whole trajectories, and "
                "shuffle afterwards. If the rows are in order, pass batch.unsqueeze(0)."
            )
        return steps

    def _state_value(self, tensordict: TensorDictBase) -> Tensor:
        key, written = self.tensor_keys.value, self.critic_network.out_keys
        if key not in written:  # a stored value would take its place, and nothing would learn
            raise KeyError(f"The critic writes {written}, not {key!r}. Call set_keys(value=...).")
        return self._values("critic_network", tensordict, key)[0]

    def _next_value(self, tensordict: TensorDictBase) -> Tensor:
        if "target_critic_network" not in self._modules:
            return self.value_estimator._value(tensordict, None, at_next=True)
        states, key = self._next_states(tensordict), self.tensor_keys.value
        return self._values("critic_network", states, key, target=True, at_next=True)[0]

    def _clips_value(self) -> bool:
        return "clip_value" in self._coefficients

    def _critic_errors(self, steps: TensorDictBase) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
        """Returns each step's loss, the share of clipped values, the values and their targets."""
        keys, value = self.tensor_keys, look_up(steps, LIVE_VALUE)
        value = self._state_value(steps) if value is None else value
        target = require(steps, keys.value_target, self, "Run the estimator, which writes it.")
        target = one_for_each(keys.value_target, target.detach(), value)
        errors, fraction = self._distance(value, target), None
        if self._clips_value():
            old = require(steps, keys.value, self, "clip_value needs the estimator's values.")
            old = one_for_each(keys.value, old.detach(), value)
            change = value - old
            clipped = change.clamp(-self.clip_value, self.clip_value)
            errors = torch.maximum(errors, self._distance(old + clipped, target))
            fraction = self._average((clipped != change).to(value.dtype), steps)
        return errors, fraction, value.detach(), target

    def _critic_terms(
        self, name: str, steps: TensorDictBase, errors: Tensor, fraction: Tensor | None
    ) -> dict[str, Tensor]:
        errors = errors.squeeze(-1) if errors.ndim > steps.ndim else errors
        figures = {} if fraction is None else {"value_clip_fraction": fraction}
        return {name: self._reduce(errors, steps), **figures}

    def _entropy(self, head: Any) -> Tensor:
        return entropy(head, self.samples_mc_entropy)

    def _entropy_terms(self, policy: Any, steps: TensorDictBase) -> dict[str, Any]:
        if not self.entropy_bonus:
            return {}
        each = {key: joint(policy, [self._entropy(head)]) for key, head in heads(policy).items()}
        whole = joint(policy, each.values())
        if self._head_coeffs:
            bonus = joint(
                policy, [getattr(self, self._head_coeffs[k]) * x for k, x in each.items()]
            )
        else:
            bonus = self.entropy_coeff * whole
        terms: dict[str, Any] = {"entropy": self._average(whole, steps)}
        terms["loss_entropy"] = -self._reduce(bonus.to(whole.dtype), steps)
        if len(each) > 1:
            means = {_entropy_key(key): self._average(x, steps) for key, x in each.items()}
            terms["composite_entropy"] = TensorDict(means)
        return terms

    def _outputs(self, terms: dict[str, Tensor], tensordict: TensorDictBase) -> TensorDictBase:
        """Packs the terms with no batch shape, so that the figures stay under any reduction."""
        return unbatched(terms)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if self._head_coeffs:
            state.pop(f"{prefix}entropy_coeff", None)  # TorchRL saves one that it does not use
        super()._load_from_state_dict(state, prefix, *args)


def _entropy_key(action: NestedKey) -> NestedKey:
    *group, name = key_path(action)
    return (*group, f"{name}_entropy") if group else f"{name}_entropy"
