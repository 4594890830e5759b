"""Gymnasium environments."""

import importlib.util
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from torchrl_modules_ref._core.checks import check_positive_int
from torchrl_modules_ref._core.compat.entries import entries
from torchrl_modules_ref._core.extras import import_extra
from torchrl_modules_ref.data import Composite, Unbounded
from torchrl_modules_ref.data.specs.base import Device
from torchrl_modules_ref.envs.simulators.arrays import (
    ArrayEnv,
    Arrays,
    column,
    flags,
    flags_spec,
    from_arrays,
)

__doctest_requires__ = {("GymWrapper", "GymEnv"): ["gymnasium"]}


class GymWrapper(ArrayEnv):
    """A Gymnasium environment, or vector environment, that reads and writes tensordicts.

    ``set_seed(s)`` calls the simulator's ``reset(seed=s)``, so the next episode is the second of
    that seed. A vector environment may be in any autoreset mode: ``"next"`` always has the true
    last observation. Other attributes are the simulator's. :doc:`/guides/environments` lists the
    spec of each space.

    Args:
        env: The Gymnasium environment.
        categorical_action_encoding: Whether discrete spaces are indices, or else one-hot vectors.
        from_pixels: Whether to observe the rendered image. It needs ``render_mode="rgb_array"``.
        pixels_only: Whether the image replaces the other observations.
        frame_skip: How many times to repeat each action. The rewards are summed.
        device: The device of the tensordicts.

    Keys:
        Reads ``"action"``. Writes ``"observation"``, or ``"pixels"`` for an RGB image, or the fields
        of a ``Dict`` space; and ``"reward"``, ``"done"``, ``"terminated"`` and ``"truncated"``.

    Examples:
        Two steps down and one to the right, on a frozen lake four squares wide:

        >>> import gymnasium
        >>> from torchrl_modules_ref.envs import GymWrapper
        >>> lake = gymnasium.make("FrozenLake-v1", is_slippery=False)
        >>> env = GymWrapper(lake, categorical_action_encoding=True)
        >>> env.rollout(3, actions=[1, 1, 2])["next", "observation"]
        tensor([4, 8, 9])
    """

    def __init__(
        self,
        env: Any = None,
        categorical_action_encoding: bool = False,
        *,
        from_pixels: bool = False,
        pixels_only: bool = False,
        frame_skip: int = 1,
        device: Device | None = None,
    ) -> None:
        gymnasium = import_extra("gymnasium", "gym", type(self).__name__)
        from torchrl_modules_ref.envs.simulators.gym_vector import ManualReset

        vector = isinstance(env, gymnasium.vector.VectorEnv)
        if not vector and not isinstance(env, gymnasium.Env):
            raise TypeError(
                f"env must be a Gymnasium environment, got {env!r}. GymEnv takes names."
            )
        super().__init__(device=device, batch_size=[env.num_envs] if vector else [])
        self.frame_skip = self._repeats = check_positive_int("frame_skip", frame_skip)
        if vector and frame_skip > 1:
            raise ValueError("A vector env cannot skip frames. Append a FrameSkipTransform.")
        self._env, self._simulator = env, ManualReset(env) if vector else env
        self._categorical = categorical_action_encoding
        self._draws |= not _is_stock(env, gymnasium)
        self._strayed = np.zeros(
            self.batch_size, bool
        )  # rows that were told to wait, and could not
        self._make_codecs()

        spec = self._observations.spec
        is_image = spec.dtype == torch.uint8 and spec.shape[vector:][2:] == (3,)
        self._key = (
            None if self._is_dict("observation") else "pixels" if is_image else "observation"
        )
        self._renders = from_pixels and not is_image
        self._keeps_state = not (self._renders and pixels_only)
        spec = Composite(spec if self._key is None else {self._key: spec}, shape=self.batch_size)
        if self._renders:
            if env.render_mode != "rgb_array":
                raise ValueError("from_pixels=True needs an env made with render_mode='rgb_array'.")
            env.reset()
            spec = spec if self._keeps_state else Composite(shape=self.batch_size)
            spec["pixels"] = Unbounded(self._image().shape, dtype=torch.uint8)
        self.observation_spec, self.done_spec = spec, flags_spec(self.batch_size)
        self.reward_spec = Unbounded((*self.batch_size, 1), dtype=torch.float32)
        self._dict_actions = self._is_dict("action")
        spec = self._actions.spec
        self.full_action_spec = spec if self._dict_actions else Composite(action=spec)

    def get_action_meanings(self) -> list[str]:
        """Returns the names of the actions, if the simulator has any, as Atari games do."""
        try:
            if self._batch_size:
                return self._env.unwrapped.call("get_action_meanings")[0]
            return self._env.get_wrapper_attr("get_action_meanings")()
        except AttributeError:
            return []

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_observations", "_actions")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._make_codecs()

    def _space(self, name: str) -> Any:
        return getattr(self._env, f"single_{name}_space" if self._batch_size else f"{name}_space")

    def _is_dict(self, name: str) -> bool:
        return isinstance(getattr(self._space(name), "spaces", None), dict)

    def _make_codecs(self) -> None:
        from torchrl_modules_ref.envs.simulators.gym_spaces import codec

        self._observations, self._actions = (
            codec(self._space(name), self._batch_size, self._categorical)
            for name in ("observation", "action")
        )

    def _image(self) -> np.ndarray:
        return np.array(self._env.render(), np.uint8, order="C")

    def _observed(self, raw: Any, signals: Arrays) -> Arrays:
        if self._keeps_state:
            state = self._observations.read(raw)
            signals = (state if self._key is None else {self._key: state}) | signals
        if self._renders:
            signals["pixels"] = self._image()
        return signals

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self._reset(None, seed=seed)

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        batch = self._batch_size
        mask = None if tensordict is None else entries(tensordict).get("_reset")
        if batch:
            mask = None if mask is None else mask.numpy(force=True).reshape(batch)
            raw, _ = self._simulator.reset(mask, **kwargs)
            self._strayed &= False if mask is None else ~mask
        elif mask is not None and not mask:
            raw = self._space("observation").sample()  # the caller keeps its own
        else:
            raw, _ = self._simulator.reset(**kwargs)
        never = np.zeros(batch, bool)
        return from_arrays(self._observed(raw, flags(never, never, batch)), batch)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        if batch := self._batch_size:
            mask = entries(tensordict).get("_step")
            asked = np.True_ if mask is None else mask.numpy(force=True).reshape(batch)
            if (self._strayed & asked).any():
                raise ValueError(
                    "A vector env steps all its rows, also those that a '_step' mask left out. "
                    "Reset those before they go on, or use a SerialEnv."
                )
            self._strayed |= ~asked
        return from_arrays(self._step_arrays(entries(tensordict)), batch)

    def _step_arrays(self, actions: dict[str, Any]) -> Arrays:
        given = actions if self._dict_actions else actions["action"]
        action, batch, total = self._actions.write(given), self._batch_size, 0.0
        for _ in range(self._repeats):
            raw, reward, terminated, truncated, _ = self._simulator.step(action)
            total += reward
            if batch or terminated or truncated:
                break
        signals = flags(terminated, truncated, batch)
        signals["reward"] = column(total, np.float32, batch)
        return self._observed(raw, signals)


def _is_stock(env: Any, gymnasium: Any) -> bool:
    """Whether all of an environment is Gymnasium's or ALE's, which draw nothing from torch."""
    if type(env).__module__.partition(".")[0] not in ("gymnasium", "ale_py"):
        return False
    wraps = isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper)
    return all(_is_stock(x, gymnasium) for x in ([env.env] if wraps else getattr(env, "envs", ())))


class GymEnv(GymWrapper):
    """A Gymnasium environment, made by name. :class:`GymWrapper` describes its keys and seeding.

    An Atari game needs the ``atari`` extra. As in TorchRL, its own frame skip is ``frame_skip``,
    which is 1 by default, and not the 4 of Gymnasium's registry.

    Args:
        env_name: The registered name.
        categorical_action_encoding: Whether discrete spaces are indices, or else one-hot vectors.
        from_pixels: Whether to observe the rendered image.
        pixels_only: Whether the image replaces the other observations.
        frame_skip: How many times to repeat each action. The rewards are summed.
        num_envs: The size of a vector environment. ``None`` makes a single one.
        device: The device of the tensordicts.
        **kwargs: Arguments of ``gymnasium.make``, or of ``gymnasium.make_vec``.

    Examples:
        >>> from torchrl_modules_ref.envs import GymEnv
        >>> env = GymEnv("CartPole-v1", max_episode_steps=3)
        >>> env.action_spec
        OneHot(n=2, shape=(2,), dtype=torch.int64)
        >>> steps = env.rollout(100)
        >>> steps["next", "reward"].sum(), steps["next", "truncated"][-1], steps["observation"].shape
        (tensor(3.), tensor([True]), torch.Size([3, 4]))
    """

    def __init__(
        self,
        env_name: str,
        *,
        categorical_action_encoding: bool = False,
        from_pixels: bool = False,
        pixels_only: bool = True,
        frame_skip: int = 1,
        num_envs: int | None = None,
        device: Device | None = None,
        **kwargs: Any,
    ) -> None:
        gymnasium = import_extra("gymnasium", "gym", "GymEnv")
        if env_name.startswith("ALE/") or (
            env_name not in gymnasium.registry and importlib.util.find_spec("ale_py")
        ):
            import_extra("ale_py", "atari", f"GymEnv({env_name!r})")  # it registers the games
        atari = "ale_py" in str(getattr(gymnasium.registry.get(env_name), "entry_point", ""))
        native_skip = atari and "frameskip" not in kwargs
        if native_skip:
            kwargs["frameskip"] = check_positive_int("frame_skip", frame_skip)
        if from_pixels:
            kwargs.setdefault("render_mode", "rgb_array")
        try:
            if num_envs is None:
                env = gymnasium.make(env_name, **kwargs)
            else:
                env = gymnasium.make_vec(
                    env_name, num_envs, **{"vectorization_mode": "sync"} | kwargs
                )
        except gymnasium.error.UnregisteredEnv as error:
            raise ValueError(f"Gymnasium has no environment {env_name!r}. {error}") from None
        super().__init__(
            env,
            categorical_action_encoding,
            from_pixels=from_pixels,
            pixels_only=pixels_only,
            frame_skip=1 if native_skip else frame_skip,
            device=device,
        )
        self.env_name, self.frame_skip = env_name, frame_skip
