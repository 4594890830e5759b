"""Gymnasium environments."""

import importlib.util
import operator
from collections.abc import Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_modules_ref._core.compat.entries import entries, wrap
from torchrl_modules_ref._core.extras import import_extra
from torchrl_modules_ref._core.keys import key_path
from torchrl_modules_ref._core.provenance import home_of
from torchrl_modules_ref.data import Composite, Unbounded
from torchrl_modules_ref.data.tensor_specs.base import Device
from torchrl_modules_ref.envs.arrays import Arrays
from torchrl_modules_ref.envs.attributes import Fixed, of_class
from torchrl_modules_ref.envs.gym_like import RESERVED, GymLikeEnv
from torchrl_modules_ref.envs.info.fields import Info
from torchrl_modules_ref.envs.libs.gym_backends import (
    OLD_GYM,
    Backend,
    gym_backend,
    set_gym_backend,
)
from torchrl_modules_ref.envs.libs.in_workers import batch_if_asked, check_alone

__doctest_requires__ = {("GymWrapper", "GymEnv"): ["gymnasium"]}


class GymWrapper(GymLikeEnv):
    """A Gymnasium environment, or vector environment, that reads and writes tensordicts.

    ``set_seed(s)`` calls the simulator's ``reset(seed=s)``, so the next episode is the second of
    that seed. Each row of a vector environment gives the steps of a single one, in any autoreset
    mode. Other attributes are the simulator's. :doc:`/guides/environments` lists the spec of each
    space, the vector environments that are refused, and the methods to override. To get ``info``
    into the steps, call :meth:`~GymLikeEnv.set_info_dict_reader`.

    Args:
        env: The Gymnasium environment.
        categorical_action_encoding: Whether discrete spaces are indices, or else one-hot vectors.
        from_pixels: Whether to observe the rendered image. It needs ``render_mode="rgb_array"``.
        pixels_only: Whether the image replaces the other observations.
        frame_skip: How many of ``env``'s steps to take with each action. The rewards are summed.
        device: The device of the tensordicts.
        missing_obs_value: Without effect, since no last observation of an episode is missing.
        native_autoreset: Without effect: a vector environment resets as its own mode says.
        **kwargs: Other arguments of :class:`GymLikeEnv`.

    Keys:
        Reads ``"action"``. Writes ``"observation"``, or ``"pixels"`` for an RGB image, or the fields
        of a ``Dict`` space; and ``"reward"``, ``"done"``, ``"terminated"`` and ``"truncated"``.
        Fields whose names are taken stand under ``"action"`` or ``"observation"``.

    Examples:
        Two steps down and one to the right, on a frozen lake four squares wide:

        >>> import gymnasium
        >>> from torchrl_modules_ref.envs import GymWrapper
        >>> lake = gymnasium.make("FrozenLake-v1", is_slippery=False)
        >>> env = GymWrapper(lake, categorical_action_encoding=True)
        >>> env.rollout(3, actions=[1, 1, 2])["next", "observation"]
        tensor([4, 8, 9])
    """

    libname, git_url = "gym", "https://github.com/Farama-Foundation/Gymnasium"
    from_pixels = Fixed(False, "Whether an image is observed, rendered or as the simulator's own.")
    pixels_only = Fixed(False, "Whether a rendered image replaces the other observations.")
    # These stay so in a subclass that makes all the specs itself.
    _rows: Any = None
    _observations: Any = None
    _actions: Any = None
    _action_fields: Sequence[str] = ()

    def __init__(
        self,
        env: Any = None,
        categorical_action_encoding: bool = False,
        *,
        from_pixels: bool = False,
        pixels_only: bool = False,
        frame_skip: int = 1,
        device: Device | None = None,
        missing_obs_value: object = None,
        native_autoreset: bool = False,
        **kwargs: Any,
    ) -> None:
        import_extra("gymnasium", "gym", type(self).__name__)
        self._categorical = categorical_action_encoding
        kwargs |= {"from_pixels": from_pixels, "pixels_only": pixels_only}
        kwargs |= {} if env is None else {"env": env}
        super().__init__(frame_skip=frame_skip, device=device, **kwargs)

    @of_class
    @staticmethod
    def available_envs() -> list[str]:
        """The names that :class:`GymEnv` takes, with the Atari games if those are installed."""
        if not importlib.util.find_spec("gymnasium"):
            return []
        if importlib.util.find_spec("ale_py"):
            importlib.import_module("ale_py")  # it registers the games
        return sorted(gym_backend().registry)

    @property
    def lib(self) -> ModuleType:
        """The module ``gymnasium``."""
        return gym_backend()

    @staticmethod
    def get_library_name(env: Any) -> str:
        """Returns ``"gymnasium"`` or ``"gym"``: the package that an environment is written for."""
        homes = [home_of(kind).partition(".")[0] for kind in type(env).__mro__]
        if name := next((home for home in homes if home in ("gymnasium", "gym")), None):
            return name
        raise TypeError(f"env must be a Gymnasium environment, got {env!r}. GymEnv takes names.")

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
        from torchrl_modules_ref.envs.libs.gym_wrappers import layers_of

        for layer in layers_of(vars(self).get("_env")):  # a wrapper shows nothing of what it holds
            if hasattr(layer, name):
                return getattr(layer, name)
        raise AttributeError(f"Neither {type(self).__name__} nor its simulator has {name!r}.")

    def _build_env(
        self, env: Any = None, from_pixels: bool = False, pixels_only: bool = False
    ) -> Any:
        self.from_pixels, self.pixels_only = bool(from_pixels), bool(pixels_only)
        return env

    def _make_specs(self, env: Any, batch_size: object = None) -> None:
        from torchrl_modules_ref.envs.libs.gym_spaces import codec
        from torchrl_modules_ref.envs.libs.gym_vector import Rows

        if self.get_library_name(env) == "gym":
            raise TypeError(f"env must be a Gymnasium environment, got {env!r}. {OLD_GYM}")
        vector = isinstance(env, self.lib.vector.VectorEnv)
        if not vector and not isinstance(env, self.lib.Env):
            raise TypeError(f"env must be a Gymnasium environment, got {env!r}.")
        batch = torch.Size([env.num_envs] if vector else [])
        if self._given_batch not in ((), batch):
            raise ValueError(
                f"This simulator has the batch size {list(batch)}, not {list(self._given_batch)}. "
                "Leave out batch_size. For a batch, pass num_envs to GymEnv, or use a SerialEnv."
            )
        self.batch_size = batch
        self._make_codecs()
        self._look_for_draws()

        state, actions = self._observations.spec, self._actions.spec
        from_pixels, pixels_only = self.from_pixels, self.pixels_only
        is_image = state.dtype == torch.uint8 and state.shape[vector:][2:] == (3,)
        has_image = "pixels" in self._fields("observation")
        self._renders = from_pixels and not is_image and (pixels_only or not has_image)
        if self._renders and env.render_mode != "rgb_array":
            raise ValueError("from_pixels=True needs an env made with render_mode='rgb_array'.")
        self.from_pixels = from_pixels or is_image or has_image
        self._rows = Rows(env, self._renders) if vector else None
        self._keeps_state = not (self._renders and pixels_only)

        # Fields stand at the root of a step, unless one would meet another entry there.
        seen, acted = self._fields("observation"), self._fields("action")
        clash = seen and acted and self._keeps_state and _overlap(state, actions)
        taken = {*RESERVED, "observation", "pixels"}
        self._action_fields = acted if not clash and taken.isdisjoint(acted) else []
        taken = {*RESERVED, *([] if self._action_fields else ["action"])}
        at_root = seen and taken.isdisjoint(seen)
        self._key = None if at_root else "pixels" if is_image else "observation"

        spec = Composite(state if self._key is None else {self._key: state}, shape=batch)
        if self._renders:
            env.reset()
            spec = spec if self._keeps_state else Composite(shape=batch)
            spec["pixels"] = Unbounded(self._image().shape, dtype=torch.uint8)
        self.observation_spec = spec
        rewards = None if vector else getattr(env.unwrapped, "reward_space", None)  # several goals
        size = (1,) if rewards is None else codec(rewards, batch, True).spec.shape
        self.reward_spec = Unbounded((*batch, *size), dtype=torch.float32)
        self.full_action_spec = (
            actions if self._action_fields else Composite(action=actions, shape=batch)
        )

    def read_action(self, action: Tensor | TensorDictBase) -> Any:
        """Returns an action as the simulator takes it. It is called for each frame."""
        return super().read_action(action) if self._actions is None else self._actions.write(action)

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
        if "_keeps_state" in state:  # our _make_specs has run
            self._make_codecs()

    def _init_env(self) -> None:
        if self._rows is None and isinstance(self._env, self.lib.vector.VectorEnv):
            raise TypeError("For a vector env, an override of _make_specs must call the base's.")

    def _space(self, name: str) -> Any:
        return getattr(self._env, f"single_{name}_space" if self._batch_size else f"{name}_space")

    def _fields(self, name: str) -> list[str]:
        parts = getattr(self._space(name), "spaces", None)
        return list(map(str, parts)) if isinstance(parts, dict) else []

    def _make_codecs(self) -> None:
        from torchrl_modules_ref.envs.libs.gym_spaces import codec

        self._observations, self._actions = (
            codec(self._space(name), self._batch_size, self._categorical)
            for name in ("observation", "action")
        )

    def _image(self) -> np.ndarray:
        return np.array(self._env.render(), np.uint8, order="C")

    def _observed(self, raw: Any) -> Arrays:
        if self._observations is None:
            return super()._observed(raw)
        if not self._keeps_state:
            return {"pixels": self._image()}
        state = self._observations.read(raw)
        observed = state if self._key is None else {self._key: state}
        if self._renders:
            observed["pixels"] = self._image()
        return observed

    def _look_for_draws(self) -> None:
        from torchrl_modules_ref.envs.libs.gym_wrappers import runs_only_stock_code

        self._may_draw |= not runs_only_stock_code(self._env)

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self._look_for_draws()
            self._reset(None, seed=operator.index(seed))

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        mask = None if tensordict is None else entries(tensordict).get("_reset")
        if batch := self._batch_size:
            mask = None if mask is None else mask.numpy(force=True).reshape(batch)
            return self._begun(self._rows.reset(mask, **kwargs))
        if mask is not None and not mask:
            return self.observation_spec.zero()  # the caller keeps its own
        return self._begun(self._env.reset(**kwargs))

    def _action_in(self, given: dict[str, Any]) -> Any:
        if self._action_fields:
            return wrap({name: given[name] for name in self._action_fields}, self._batch_size)
        return given["action"]

    def _advance(self, action: Any, mask: Tensor | None) -> tuple[Any, ...]:
        if batch := self._batch_size:
            asked = np.ones(batch, bool) if mask is None else mask.numpy(force=True).reshape(batch)
            return self._rows.step(action, ~asked)
        return self._env.step(action)

    def _prepare_for_info(self) -> list[Info]:
        from torchrl_modules_ref._core.compat.gym_members import statistics_keys

        if self._rows is not None:
            self._rows.follow_info()
        # RecordEpisodeStatistics writes these when an episode ends, which may take long.
        return [{key: {"r": 0.0, "l": 1, "t": 0.0}} for key in statistics_keys(self._env)]

    def _unrecorded(self) -> AbstractContextManager[None]:
        from torchrl_modules_ref.envs.libs.gym_wrappers import keeping_records

        return keeping_records(self._env)

    def _draw_seed(self) -> int:
        generators = self._env.np_random
        return int((generators[0] if isinstance(generators, tuple) else generators).integers(2**31))


def _overlap(first: Any, second: Any) -> bool:
    """Whether two composite specs have an entry at the same key, or one inside an entry."""
    paths = [[key_path(key) for key in spec.keys(True, True)] for spec in (first, second)]
    return any(a[: len(b)] == b[: len(a)] for a in paths[0] for b in paths[1])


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
        num_envs: The size of a vector environment. ``None`` or 0 makes a single one.
        num_workers: With more than 1, the result is a :class:`ParallelEnv` of that many.
        backend: ``"gymnasium"``, which is the only one.
        device: The device of the tensordicts.
        **kwargs: Other arguments of :class:`GymWrapper`, and those of ``gymnasium.make`` or
            ``gymnasium.make_vec``.

    Examples:
        >>> from torchrl_modules_ref.envs import GymEnv
        >>> env = GymEnv("CartPole-v1", max_episode_steps=3)
        >>> env.action_spec
        OneHot(n=2, shape=(2,), dtype=torch.int64)
        >>> steps = env.rollout(100)
        >>> steps["observation"].shape, steps["next", "truncated"][-1]
        (torch.Size([3, 4]), tensor([True]))
    """

    env_name = Fixed("", "The registered name.")

    def __init__(
        self,
        env_name: str,
        *,
        categorical_action_encoding: bool = False,
        from_pixels: bool = False,
        pixels_only: bool = True,
        frame_skip: int = 1,
        num_envs: int | None = None,
        num_workers: int = 1,
        backend: Backend | None = None,
        device: Device | None = None,
        **kwargs: Any,
    ) -> None:
        check_alone(self, num_workers)
        if backend is not None:
            set_gym_backend(backend).set()
        if num_envs:
            kwargs["num_envs"] = num_envs
        super().__init__(
            None,
            categorical_action_encoding,
            env_name=env_name,
            from_pixels=from_pixels,
            pixels_only=pixels_only,
            frame_skip=frame_skip,
            device=device,
            **kwargs,
        )

    __new__ = batch_if_asked(__init__)

    def _build_env(  # type: ignore[override]
        self, env_name: str, from_pixels: bool = False, pixels_only: bool = True, **kwargs: Any
    ) -> Any:
        gymnasium, self.env_name = self.lib, env_name
        if is_atari(gymnasium, env_name) and "frameskip" not in kwargs:
            kwargs["frameskip"], self._own_skip, self._repeats = self._repeats, self._repeats, 1
        if from_pixels and kwargs.get("render_mode") is None:
            kwargs["render_mode"] = "rgb_array"
        try:
            if "num_envs" in kwargs:
                env = gymnasium.make_vec(env_name, **{"vectorization_mode": "sync"} | kwargs)
            else:
                env = gymnasium.make(env_name, **kwargs)
        except gymnasium.error.UnregisteredEnv as error:
            raise ValueError(f"Gymnasium has no environment {env_name!r}. {error}") from None
        return super()._build_env(env, from_pixels, pixels_only)


def is_atari(gymnasium: Any, env_name: str) -> bool:
    """Looks a name up as ``gymnasium.make`` will: it may have a module in front, and no version."""
    module, _, name = env_name.rpartition(":")
    if module:
        importlib.import_module(module)
    registration = gymnasium.envs.registration
    space, game, version = registration.parse_env_id(name)
    if space == "ALE" or (name not in gymnasium.registry and importlib.util.find_spec("ale_py")):
        import_extra("ale_py", "atari", f"GymEnv({env_name!r})")  # it registers the games
    if version is None:
        name = registration.get_env_id(space, game, registration.find_highest_version(space, game))
    return "ale_py" in str(getattr(gymnasium.registry.get(name), "entry_point", ""))
