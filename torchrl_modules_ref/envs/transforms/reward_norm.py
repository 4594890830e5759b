"""Rewards in units of the return's spread."""

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from torchrl_modules_ref._core.checks import check_unit_interval
from torchrl_modules_ref._core.compat.entries import look_up, put, store
from torchrl_modules_ref._core.keys import as_key, key_path, next_key
from torchrl_modules_ref._core.sharing.state import Labels
from torchrl_modules_ref.data import Composite, Unbounded
from torchrl_modules_ref.envs.compose import Compose
from torchrl_modules_ref.envs.layout import in_group
from torchrl_modules_ref.envs.transform import KeyList, Masks, Transform
from torchrl_modules_ref.envs.transforms.elementwise import ClipTransform
from torchrl_modules_ref.envs.transforms.pooled_statistics import Moments
from torchrl_modules_ref.envs.transforms.running_norm import RunningNorm

__doctest_requires__ = {"RewardNorm": ["gymnasium"]}


class RewardNorm(RunningNorm):
    r"""Divides rewards by the spread of their discounted sum, so that values stay near 1 in any task.

    This is the reward scaling of PPO's implementations (`Engstrom et al., 2020
    <https://arxiv.org/abs/2005.12729>`__). The sum :math:`G` starts again with each episode, and
    :math:`\sigma_t` is its standard deviation over all steps so far:

    .. math::
        G_t = \gamma G_{t-1} + r_t \qquad
        r'_t = \operatorname{clip}\big(r_t / \max(\sigma_t, \varepsilon),\ -c,\ c\big)

    .. reference::
        :call: steps["next", "scaled"][:, 0]

        from torchrl_modules_ref.envs import PendulumEnv, StepCounter
        gamma, c, eps = 0.9, 3.0, 1e-4
        norm = RewardNorm(gamma, out_keys=["scaled"], clip=c, eps=eps)
        env = PendulumEnv().append_transform(StepCounter(4)).append_transform(norm)
        steps = env.rollout(10, break_when_any_done=False)
        G, seen, expected = 0.0, [], []
        for r, done in zip(steps["next", "reward"], steps["next", "done"]):
            seen.append(G := gamma * G + r.item())
            sigma = max(torch.tensor(seen).std(correction=0).item(), eps)
            expected.append(min(max(r.item() / sigma, -c), c))
            G = 0.0 if done else G

    The statistics are shared, pooled, frozen and saved as those of :class:`VecNorm` are. Stored steps
    are divided by the present :math:`\sigma`, and add nothing to it. To report true returns, put a
    :class:`RewardSum` before this transform.

    Args:
        gamma: The discount, which should be the loss's.
        in_keys: The rewards. Defaults to ``["reward"]``.
        out_keys: Where to write each result. Defaults to ``in_keys``.
        clip: :math:`c`. It matters in the first steps, when the sums have hardly any spread.
        eps: :math:`\varepsilon`.

    Keys:
        Writes :math:`G` as ``"discounted_reward"``, beside the reward and in its shape.

    Examples:
        CartPole pays 1 for each step. Undiscounted, the first two sums are 1 and 2, whose deviation
        is 0.5.

        >>> from torchrl_modules_ref.envs import GymEnv, RewardNorm
        >>> env = GymEnv("CartPole-v1").append_transform(RewardNorm(gamma=1.0))
        >>> env.rollout(2)["next", "reward"].flatten()
        tensor([10.,  2.])
    """

    _fixed = ("gamma",)

    def __init__(
        self,
        gamma: float,
        in_keys: KeyList = None,
        out_keys: KeyList = None,
        *,
        clip: float = 10.0,
        eps: float = 1e-8,
    ) -> None:
        super().__init__(["reward"] if in_keys is None else in_keys, out_keys, 1.0, eps)
        check_unit_interval("gamma", gamma)
        if not clip > 0:
            raise ValueError(f"clip must be positive, got {clip}.")
        self.gamma, self.clip = gamma, clip
        self._is_built = True

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Scales the rewards of stored steps, which may be at their key or under ``"next"``."""
        is_step = self.in_keys[0] not in tensordict and next_key(self.in_keys[0]) in tensordict
        self._call(tensordict.get("next") if is_step else tensordict)
        return tensordict

    def to_observation_norm(self) -> Transform:
        """Returns fixed transforms that do what this one does now."""
        clip = ClipTransform(self.out_keys, low=-self.clip, high=self.clip)
        return Compose(super().to_observation_norm(), clip)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        """Adds the discounted sums."""
        return observation_spec.update(self._sum_specs)

    def transform_state_spec(self, state_spec: Composite) -> Composite:
        """Adds the discounted sums, because a step reads them."""
        return state_spec.update(self._sum_specs)

    @property
    def _least_variance(self) -> float:
        return self.eps**2

    def _shared_state(self) -> Labels:
        return {name: x and (x, self.gamma) for name, x in super()._shared_state().items()}

    def _bind(self, inputs: Composite, outputs: Composite, masks: Masks) -> None:
        super()._bind(inputs, outputs, masks)
        self._sum_specs = {
            _sum_key(key): Unbounded(spec.shape, spec.device, torch.result_type(spec.zero(), 1.0))
            for key, spec in zip(self.in_keys, self._specs_at(outputs, self.in_keys), strict=True)
        }

    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        extra = tensordict_reset.shape[: tensordict_reset.ndim - self._batch_dims]
        for key, spec in self._sum_specs.items():
            put(tensordict_reset, key, spec.zero(extra))
        return tensordict_reset

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        env = self._host_env()
        learns = (self if env is None else env).training and not self.frozen
        mask, updated = look_up(tensordict, "_step"), {}
        for key in self.in_keys:
            before = self._needed_entry(tensordict, _sum_key(key))
            total = self.gamma * before + self._needed_entry(next_tensordict, key)
            put(next_tensordict, _sum_key(key), total)
            if learns:
                _, updated[key] = self._standardised(key, total, tensordict.ndim, mask, learns)
        if updated:
            self._sums.value = self._sums.value | updated
        return self._call(next_tensordict)

    def _call(self, tensordict: TensorDictBase) -> TensorDictBase:
        for key, out_key in zip(self.in_keys, self.out_keys, strict=True):
            reward = self._needed_entry(tensordict, key)
            sigma = self._statistics(key)[1].to(reward.device, torch.result_type(reward, 1.0))
            store(tensordict, out_key, (reward / sigma).clamp(-self.clip, self.clip))
        return tensordict

    def _is_reward(self, key: NestedKey) -> bool:
        return False  # the sums' spread is about their mean

    def _statistics(self, key: NestedKey, moments: Moments | None = None) -> tuple[Tensor, Tensor]:
        if key not in self._sums.value and key_path(key)[0] == "next":  # as a buffer names it
            key = as_key(key_path(key)[1:])
        mean, sigma = super()._statistics(key, moments)
        return torch.zeros_like(mean), sigma


def _sum_key(reward_key: NestedKey) -> NestedKey:
    *group, name = key_path(reward_key)
    return in_group(tuple(group), f"discounted_{name}")
