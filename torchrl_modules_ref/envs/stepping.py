"""Resetting and stepping an environment."""

from contextlib import AbstractContextManager, ExitStack
from typing import Any, ClassVar, Self

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase

from torchrl_modules_ref._core.checks import require
from torchrl_modules_ref._core.compat.devices import device_among
from torchrl_modules_ref._core.compat.entries import choose, entries, moved, put, wrap
from torchrl_modules_ref.data.specs.base import Device, Shape, as_device
from torchrl_modules_ref.envs.layout import Layout
from torchrl_modules_ref.envs.mdp import NOTHING, advance
from torchrl_modules_ref.envs.seeding import drawing_from, generators, next_seed
from torchrl_modules_ref.envs.spec_access import OUTPUTS, HasSpecs
from torchrl_modules_ref.envs.starts import Starts, is_step

# The resets under way, by environment, since one may call set_seed.
_RESETTING: dict[int, ExitStack] = {}


def is_ours(thing: object) -> bool:
    """Whether an object's class is one of this package's, whose habits we know."""
    return type(thing).__module__.startswith("torchrl_modules_ref.")


class Stepping(HasSpecs):
    """The part of ``EnvBase`` that rollouts and checks are built on: one reset or step at a time."""

    # Whether a tensordict must have the environment's batch size. A stateless one takes any.
    batch_locked: bool = True
    _shows: ClassVar[str | None] = None  # the attribute whose own attributes this object offers too
    # Until set_seed makes these, torch's generator serves. They are two, so that the same actions
    # give the same episodes, whether they are drawn or played back.
    _episode_rng: torch.Generator | None = None
    _action_rng: torch.Generator | None = None
    _draws = True  # whether a step may draw from torch's generator, which takes time to prepare for
    _starts = Starts()
    _last_start: tuple[object, bool] = (None, False)  # a fingerprint, and its set_state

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
        self._draws = not self._ours

    def reset(
        self,
        tensordict: TensorDictBase | None = None,
        *,
        set_state: bool | None = None,
        **kwargs: Any,
    ) -> TensorDictBase:
        """Starts new episodes, and returns their first observations.

        Args:
            tensordict: Inputs of the reset, into which the result is written. Where it has a
                ``"_reset"`` mask, only those rows start anew, and the others keep their entries.
            set_state: Whether to start from the state in ``tensordict``. By default a state that
                you have put together is kept. That of a finished step is not, nor one beside a
                mask. A step whose episode goes on could mean either, and is refused.
            **kwargs: Arguments of the environment's own ``_reset``.
        """
        layout = self._layout()
        if set_state:
            if tensordict is None:
                raise ValueError("set_state=True needs a tensordict that holds the state.")
            if self._starts == Starts() and self._reads_only_inputs():
                raise ValueError(f"{type(self).__name__} cannot start from a given state.")
            kwargs["set_state"] = True
        masks, given = {}, tensordict
        if tensordict is not None:
            self._check_batch(tensordict)
            masks = {
                k: m for _, k, _ in layout.resets if (m := tensordict.get(k, None)) is not None
            }
            if len(masks) == len(layout.resets) and not any(m.any() for m in masks.values()):
                return tensordict.exclude(*masks, inplace=True)  # a simulator may know of no mask
            if set_state is None and not masks:
                set_state = self._wants_state(tensordict)
            if not set_state and self._starts.state:
                given = tensordict.exclude(*self._starts.state)
        fresh = self._first(given, kwargs)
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
        if not masks and self._starts.state:
            self._last_start = self._starts.fingerprint(tensordict), bool(set_state)
        return self._masking(tensordict)

    def step(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Takes the action in ``tensordict``, writes what follows under ``"next"``, and returns it.

        Where it has a ``"_step"`` mask, the other rows keep their entries and get no reward.
        """
        self._check_batch(tensordict)
        given = entries(tensordict)
        if "_step" in given:
            unrewarded = advance(tensordict, None, self._layout().not_carried)
            if given["_step"].any():
                later = self._next(tensordict)
            else:  # a simulator may know of no mask
                extra = tensordict.shape[: tensordict.ndim - len(self._batch_size)]
                later = self.fake_tensordict()["next"].expand(*extra, *self._batch_size)
            later = choose(given["_step"], later, unrewarded)
        else:
            later = self._next(tensordict)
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
        with self._drawing_actions():
            return self._rand_action(tensordict)

    def _rand_action(self, tensordict: TensorDictBase | None) -> TensorDictBase:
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

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        """Seeds the environment and its random actions, and returns a seed for the next one.

        What the environment and its transforms then draw from torch comes from a stream of their
        own. The rest of the program keeps its stream, which ``torch.manual_seed`` seeds.

        Args:
            seed: The seed.
            static_seed: Whether to return the same seed, and give it to every member of a batch.
        """
        if seed is None:
            self._set_seed(None)
            return None
        setup, self._episode_rng, self._action_rng = generators(seed, len(self._batch_size))
        with drawing_from(setup, on_gpu=True):  # a subclass may call torch.manual_seed
            self._set_seed(seed)
        if (reset := _RESETTING.get(id(self))) is not None:  # the rest of it follows the seed
            reset.enter_context(self._drawing())
        return seed if static_seed else next_seed(seed)

    def fake_tensordict(self) -> TensorDictBase:
        """Returns a step of zeros, with the keys, shapes and dtypes of a real one."""
        step, later = (TensorDict(batch_size=self.batch_size, device=self.device) for _ in range(2))
        for part in ("action", "state", "observation", "done"):
            step.update(self._part(part).zero())
        for part in OUTPUTS:
            later.update(self._part(part).zero())
        return step.set("next", later)

    def close(self, *, raise_if_closed: bool = False) -> None:
        """Frees what the environment holds. Closing twice is an error only if you ask for one."""
        if not self.is_closed:
            self.is_closed = True
            self._close()
        elif raise_if_closed:
            raise RuntimeError(f"This {type(self).__name__} is closed already.")

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Moves the environment, with its specs, to a device."""
        device = device_among(*args, **kwargs)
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
        """Seeds the environment's own generators. Its draws from torch's are seeded already."""
        return None

    def _wants_state(self, tensordict: TensorDictBase) -> bool:
        starts, layout, name = self._starts, self._layout(), type(self).__name__
        if not is_step(tensordict, layout):
            if self._reads_only_inputs():
                starts.refuse_unread(tensordict, self.observation_keys, name)
        elif starts.fingerprint(tensordict) == self._last_start[0]:
            return self._last_start[1]  # the same call again means the same
        return starts.are_wanted(tensordict, layout, name)

    def _seeded(self) -> "Stepping":
        """Returns the environment that holds the generators."""
        return self

    def _drawing(self) -> AbstractContextManager[None]:
        return drawing_from(self._seeded()._episode_rng, self._layout().on_gpu)

    def _drawing_actions(self) -> AbstractContextManager[None]:
        return drawing_from(self._seeded()._action_rng, self._layout().on_gpu)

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
        with ExitStack() as scope:
            scope.enter_context(self._drawing())
            _RESETTING[id(self)] = scope
            scope.callback(_RESETTING.pop, id(self), None)
            out = self._reset(tensordict, **kwargs)
        return self._completed(out, tensordict, layout, "_reset")

    def _next(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Returns what ``_step`` gives, completed. Rows that do not step hold anything."""
        layout = self._layout()
        layout.check_actions(tensordict, self)
        if not self._draws:
            return self._completed(self._step(tensordict), tensordict, layout, "_step")
        with self._drawing():
            return self._completed(self._step(tensordict), tensordict, layout, "_step")

    def _completed(
        self, out: TensorDictBase, given: TensorDictBase | None, layout: Layout, method: str
    ) -> TensorDictBase:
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
