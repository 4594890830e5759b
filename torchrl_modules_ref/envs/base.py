"""The base class of the environments."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase

from torchrl_modules_ref._core.checks import require
from torchrl_modules_ref._core.compat.entries import choose, entries, moved, put, wrap
from torchrl_modules_ref.data.specs.base import Device, Shape, as_device
from torchrl_modules_ref.envs.layout import Layout
from torchrl_modules_ref.envs.mdp import NOTHING, advance
from torchrl_modules_ref.envs.rollouts import as_policy, gather, playing, run_steps
from torchrl_modules_ref.envs.spec_access import OUTPUTS, HasSpecs


def is_ours(thing: object) -> bool:
    """Whether an object's class is one of this package's, whose habits we know."""
    return type(thing).__module__.startswith("torchrl_modules_ref.")


def next_seed(seed: int) -> int:
    """Returns the seed for the next environment of a batch, which is also TorchRL's."""
    return int.from_bytes(np.random.default_rng(seed).bytes(8)) % (2**32 - 1)


class EnvBase(HasSpecs):
    """The base class of the environments, which read and write tensordicts.

    A subclass assigns its specs, and implements ``_reset(tensordict)``, ``_step(tensordict)`` and
    ``_set_seed(seed)``. :doc:`/guides/environments` explains the keys and the specs.

    Args:
        device: The device of the tensordicts. ``None`` lets each entry keep its own.
        batch_size: The shape of the batch of episodes that run side by side.
        run_type_checks: Whether to check each step's outputs against the specs.
        allow_done_after_reset: Whether an episode may be over as it starts.
        spec_locked: Whether to refuse in-place changes to the specs once they are in use.

    Keys:
        :meth:`reset` writes the observations and the flags ``"done"`` and ``"terminated"``
        (``[*batch, 1]``). :meth:`step` reads ``"action"``, and writes those and ``"reward"``
        (``[*batch, 1]``) under ``"next"``.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.data import Bounded, Unbounded
        >>> from torchrl_modules_ref.envs import EnvBase
        >>> class Walk(EnvBase):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.observation_spec, self.action_spec = Unbounded(1), Bounded(-1, 1, 1)
        ...
        ...     def _reset(self, tensordict):
        ...         return TensorDict(observation=torch.zeros(1))
        ...
        ...     def _step(self, tensordict):
        ...         x = tensordict["observation"] + tensordict["action"]
        ...         return TensorDict(observation=x, reward=-x, terminated=x >= 3)
        >>> steps = Walk().rollout(10, lambda data: data.set("action", torch.ones(1)))
        >>> steps["next", "reward"].tolist(), steps["next", "done"].tolist()
        ([[-1.0], [-2.0], [-3.0]], [[False], [False], [True]])
    """

    # Whether a tensordict must have the environment's batch size. A stateless one takes any.
    batch_locked: Any = True
    _shows: ClassVar[str | None] = None  # the attribute whose own attributes this object offers too

    def __init__(
        self,
        *,
        device: Device | None = None,
        batch_size: Shape | None = None,
        run_type_checks: bool = False,
        allow_done_after_reset: bool = False,
        spec_locked: bool = True,
    ) -> None:
        super().__init__(device, batch_size, spec_locked)
        self.run_type_checks, self._allow_done_after_reset = run_type_checks, allow_done_after_reset
        self.is_closed = False
        self._ours = is_ours(self)

    def reset(
        self, tensordict: TensorDictBase | None = None, *, set_state: bool = False, **kwargs: Any
    ) -> TensorDictBase:
        """Starts new episodes, and returns their first observations.

        Args:
            tensordict: Inputs of the reset, into which the result is written. Where it has a
                ``"_reset"`` mask, only those rows start anew, and the others keep their entries.
            set_state: Whether to start from the state in ``tensordict``, if the environment can.
            **kwargs: Arguments of the environment's own ``_reset``.
        """
        layout = self._layout()
        if set_state:
            if tensordict is None:
                raise ValueError("set_state=True needs a tensordict that holds the state.")
            kwargs["set_state"] = True
        masks = {}
        if tensordict is not None:
            self._check_batch(tensordict)
            masks = {
                k: m for _, k, _ in layout.resets if (m := tensordict.get(k, None)) is not None
            }
        fresh = self._first(tensordict, kwargs)
        partial = not all(mask.all() for mask in masks.values())
        if not self._allow_done_after_reset:
            for key, ended in layout.ended(fresh).items():
                if (ended & masks[key].view_as(ended) if key in masks else ended).any():
                    raise RuntimeError(
                        f"{type(self).__name__} was done right after a reset. If that is meant, "
                        "pass allow_done_after_reset=True."
                    )
        if tensordict is None:
            return self._masking(fresh)
        if partial:
            fresh = layout.keep_unreset(fresh, tensordict, masks)
        for key in masks:
            tensordict.del_(key)
        for name, value in entries(advance(tensordict, fresh, NOTHING)).items():
            if name in entries(fresh):
                put(tensordict, name, value)
        return self._masking(tensordict)

    def step(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Takes the action in ``tensordict``, writes what follows under ``"next"``, and returns it.

        Where it has a ``"_step"`` mask, the other rows keep their entries and get no reward.
        """
        self._check_batch(tensordict)
        later, given = self._next(tensordict), entries(tensordict)
        if "_step" in given:
            unrewarded = advance(tensordict, None, self._layout().not_carried)
            later = choose(given["_step"], later, unrewarded)
        if "next" in given:  # a recurrent policy has left its state there
            later = advance(given["next"], later, NOTHING)
        put(tensordict, "next", self._masking(later))
        return tensordict

    def step_mdp(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        """Returns the start of the next step: the entries of ``"next"``, and all but the rewards."""
        later = require(next_tensordict, "next", self, "Call step() first.")
        return advance(next_tensordict, later, self._layout().not_carried)

    def any_done(self, tensordict: TensorDictBase) -> bool:
        """Whether the flags at the root of ``tensordict`` end any episode."""
        return bool(self._layout().ended(tensordict))

    def maybe_reset(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Resets the rows whose flags say that they are done, if there are any."""
        masks = self._layout().ended(tensordict)
        if not masks:
            return tensordict
        tensordict = advance(tensordict, None, NOTHING)
        for key, mask in masks.items():
            put(tensordict, key, mask)
        return self.reset(tensordict)

    def step_and_maybe_reset(
        self, tensordict: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        """Steps, and returns the finished step and the start of the next one, reset where needed."""
        tensordict = self.step(tensordict)
        return tensordict, self.maybe_reset(self.step_mdp(tensordict))

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Writes a random action into ``tensordict``, or into a new one. Masks are obeyed."""
        layout, masks = self._layout(), self._action_masks()
        if tensordict is None:
            tensordict = wrap({}, self._batch_size, self._device)
        self._check_batch(tensordict)
        extra = tensordict.batch_size[: tensordict.ndim - layout.batch_dims] or None
        for key, spec in layout.actions:
            if key in masks and (mask := tensordict.get(masks[key], None)) is not None:
                put(tensordict, key, spec._rand_masked(mask).view(spec._batched(extra)))
            elif type(key) is str:
                put(tensordict, key, spec.rand(extra))
            else:  # a group of agents has a batch size of its own
                if tensordict.get(key[:-1], None) is None:
                    tensordict.set(key[:-1], self.full_action_spec[key[:-1]].zero(extra).empty())
                tensordict.set(key, spec.rand(extra))
        return tensordict

    def rand_step(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Takes a random action."""
        return self.step(self.rand_action(tensordict))

    def rollout(
        self,
        max_steps: int,
        policy: Callable[..., Any] | None = None,
        callback: Callable[[Self, TensorDictBase], object] | None = None,
        *,
        actions: Iterable[Any] | None = None,
        auto_reset: bool = True,
        auto_cast_to_device: bool = False,
        break_when_any_done: bool | None = None,
        break_when_all_done: bool | None = None,
        return_contiguous: bool = False,
        tensordict: TensorDictBase | None = None,
        set_truncated: bool = False,
        out: TensorDictBase | None = None,
        trust_policy: bool = False,
        storing_device: Device | None = None,
        set_state: bool = False,
    ) -> TensorDictBase:
        """Runs a policy, and returns the steps stacked along a last dimension named ``"time"``.

        Args:
            max_steps: The most steps to take.
            policy: A function of a tensordict that writes the action, or a plain network from the
                observations to the action. A function gets the observations if its arguments are
                named after them. Defaults to random actions.
            callback: Called between steps, with the environment and the start of the next step.
            actions: Actions to play in turn, in place of a policy.
            auto_reset: Whether to reset first. If not, the rollout starts from ``tensordict``.
            auto_cast_to_device: Whether to move each step to the policy's device and back.
            break_when_any_done: Whether to stop when any episode ends, which is the default. If
                neither this nor the next is set, finished episodes are reset.
            break_when_all_done: Whether to stop when every episode has ended. Finished rows wait.
            return_contiguous: Whether to refuse steps whose keys or shapes differ. Otherwise those
                are stacked lazily.
            tensordict: The input of the reset, or the first step. It is left as it was.
            set_truncated: Whether to mark the last step as truncated and done.
            out: A tensordict to copy the result into.
            trust_policy: Whether to hand a plain module the tensordict, not the observations.
            storing_device: Where to keep the steps.
            set_state: Passed to :meth:`reset`.
        """
        if break_when_any_done and break_when_all_done:
            raise ValueError("Set at most one of break_when_any_done and break_when_all_done.")
        if actions is not None and policy is not None:
            raise ValueError("Give a policy or actions, not both.")
        if actions is None:
            act = as_policy(self, policy, trust_policy, auto_cast_to_device)
        else:
            act = playing(self, actions)
        start = None if tensordict is None else tensordict.copy()
        if auto_reset:
            start = self.reset(start, set_state=set_state)
        elif start is None:
            raise ValueError("auto_reset=False needs a tensordict to start from.")
        else:
            start = self.maybe_reset(start)
        stop = "all" if break_when_all_done else "never" if break_when_any_done is False else "any"
        steps = run_steps(self, start, act, max_steps, stop, callback)
        return gather(self, steps, storing_device, return_contiguous, set_truncated, out)

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        """Seeds the environment and torch, and returns a seed for the next environment.

        Args:
            seed: The seed.
            static_seed: Whether to return the same seed, and give it to every member of a batch.
        """
        if seed is not None:
            torch.manual_seed(seed)
        self._set_seed(seed)
        return seed if seed is None or static_seed else next_seed(seed)

    def fake_tensordict(self) -> TensorDictBase:
        """Returns a step of zeros, with the keys, shapes and dtypes of a real one."""
        step, later = (TensorDict(batch_size=self.batch_size, device=self.device) for _ in range(2))
        for part in ("action", "state", "observation", "done"):
            step.update(self._part(part).zero())
        for part in OUTPUTS:
            later.update(self._part(part).zero())
        return step.set("next", later)

    def append_transform(self, transform: Any) -> "EnvBase":
        """Returns the environment with a transform, or a function of a tensordict, after it."""
        from torchrl_modules_ref.envs.transforms.env import TransformedEnv

        return TransformedEnv(self, transform)

    def check_env_specs(self, *args: Any, **kwargs: Any) -> None:
        """Calls :func:`check_env_specs` on this environment."""
        from torchrl_modules_ref.envs.checking import check_env_specs

        check_env_specs(self, *args, **kwargs)

    def close(self, *, raise_if_closed: bool = False) -> None:
        """Frees what the environment holds. Closing twice is an error only if you ask for one."""
        if not self.is_closed:
            self.is_closed = True
            self._close()
        elif raise_if_closed:
            raise RuntimeError(f"This {type(self).__name__} is closed already.")

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Moves the environment, with its specs, to a device."""
        device = torch._C._nn._parse_to(*args, **kwargs)[0]
        if device is not None:
            self._device = as_device(device)
            self._inputs, self._outputs = self._inputs.to(device), self._outputs.to(device)
            self._plan = None
        return super().to(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if self._shows is None or name.startswith("_") or name == self._shows:
                raise
        return getattr(getattr(self, self._shows), name)

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        raise NotImplementedError(f"{type(self).__name__} must implement _reset(tensordict).")

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        raise NotImplementedError(f"{type(self).__name__} must implement _step(tensordict).")

    def _set_seed(self, seed: int | None) -> object:
        """Seeds the environment's own generators. torch's is seeded already."""
        return None

    def _close(self) -> None:
        pass

    def _action_masks(self) -> dict[NestedKey, NestedKey]:
        """Maps an action's key to the key of the mask that says which actions are allowed."""
        return NOTHING

    def _masking(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Gives the action specs the masks that have just been observed."""
        for action, key in self._action_masks().items():
            mask = tensordict.get(key, None)
            if mask is not None and tensordict.batch_size == self._batch_size:
                self.full_action_spec[action].update_mask(mask)
        return tensordict

    def _reads_only_inputs(self) -> bool:
        """Whether a step is sure to read nothing but the entries of ``input_spec``."""
        return self._ours

    def _first(self, tensordict: TensorDictBase | None, kwargs: dict[str, Any]) -> TensorDictBase:
        """Returns what ``_reset`` gives, completed. Rows that are not reset hold anything."""
        layout = self._layout()
        return self._completed(self._reset(tensordict, **kwargs), tensordict, layout, "_reset")

    def _next(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Returns what ``_step`` gives, completed. Rows that do not step hold anything."""
        layout = self._layout()
        layout.check_actions(tensordict, self)
        return self._completed(self._step(tensordict), tensordict, layout, "_step")

    def _completed(self, out: Any, given: Any, layout: Layout, method: str) -> TensorDictBase:
        if not self._ours:
            if not isinstance(out, TensorDictBase):
                raise TypeError(f"{method}() must return a tensordict, got {type(out).__name__}.")
            # The environment may go on to change its tensors in place.
            out = out.exclude("next", "_step", *self.reset_keys).clone()
            batch = self._batch_size if given is None else given.batch_size
            if out.ndim < len(batch):
                out.batch_size = batch
            layout.shape_signals(out)
        if self._device is not None and out.device != self._device:
            out = moved(out, self._device)
        layout.complete_flags(out)
        if self.run_type_checks:
            for part in OUTPUTS:
                if part != "reward" or method == "_step":
                    self._part(part).assert_is_in(out)
        return out

    def _check_batch(self, tensordict: TensorDictBase) -> None:
        if tensordict.batch_size != self._batch_size and self.batch_locked:
            raise ValueError(
                f"{type(self).__name__} has batch size {list(self._batch_size)}, but the tensordict "
                f"has {list(tensordict.batch_size)}. Give it the same batch_size."
            )
