"""Makes a Gymnasium vector env wait for its resets, whatever its autoreset mode."""

from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate


class ManualReset:
    """A step returns each episode's true last observation, and a reset takes a mask of rows."""

    def __init__(self, env: Any) -> None:
        self.env = env
        mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
        self.mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self.ended = np.zeros(env.num_envs, bool)
        self.latest: Any = None
        # The other kinds simulate the whole batch at once, and may not know of masks.
        self.suspect = not isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        if self.suspect and self.mode != AutoresetMode.SAME_STEP and env.num_envs > 1:
            self.reset(None)
            self.reset(np.arange(env.num_envs) == 0)

    def step(self, action: Any) -> tuple[Any, ...]:
        if self.mode == AutoresetMode.DISABLED and self.ended.any():
            self.reset(self.ended)  # these rows are waiting for the others, and must not fail
        self.latest, reward, terminated, truncated, info = self.env.step(action)
        observation, self.ended = self.latest, terminated | truncated
        if self.mode == AutoresetMode.SAME_STEP and self.ended.any():
            final = info["final_obs"]
            rows = [final[i] if self.ended[i] else x for i, x in enumerate(self._rows(observation))]
            space = self.env.single_observation_space
            blank: Any = create_empty_array(space, len(rows))
            observation = concatenate(space, rows, blank)
        return observation, reward, terminated, truncated, info

    def reset(self, mask: np.ndarray | None, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        wanted = np.ones_like(self.ended) if mask is None else mask
        needed = wanted
        if self.mode == AutoresetMode.SAME_STEP and mask is not None and not kwargs:
            needed = wanted & ~self.ended  # those rows have begun their next episodes already
        if needed.all() or self.latest is None:
            self.latest, _ = self.env.reset(**kwargs)
        elif needed.any():
            before = [np.copy(x) for x in self._rows(self.latest)] if self.suspect else []
            options = {**(kwargs.pop("options", None) or {}), "reset_mask": needed.copy()}
            self.latest, _ = self.env.reset(options=options, **kwargs)
            after = self._rows(self.latest) if before else []
            for old, new, reset in zip(before, after, needed, strict=False):
                if not reset and not data_equivalence(old, np.copy(new)):
                    raise ValueError(
                        f"{type(self.env.unwrapped).__name__} cannot reset some of its episodes and "
                        "leave the others. Make it with vectorization_mode='sync' or 'async'."
                    )
        self.ended = self.ended & ~wanted
        return self.latest, {}

    def _rows(self, observation: Any) -> list[Any]:
        return list(iterate(self.env.observation_space, observation))
