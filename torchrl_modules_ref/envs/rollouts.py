"""The loop behind ``EnvBase.rollout``."""

import inspect
from collections.abc import Callable, Iterable, Iterator

import torch
from tensordict import LazyStackedTensorDict, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import nn

from torchrl_modules_ref._core.checks import check_positive_int
from torchrl_modules_ref._core.compat.entries import put, stack
from torchrl_modules_ref._core.keys import key_path, next_key
from torchrl_modules_ref.data.specs.base import Device
from torchrl_modules_ref.envs.stepping import Stepping

# What users give: a function of a tensordict, or a network of the observations.
PolicyLike = Callable[..., object]
Policy = Callable[[TensorDictBase], object]
# What a policy returns when it has no more actions to play.
EXHAUSTED = object()
# How many numbers of random actions to draw ahead.
DRAWN_AT_ONCE = 128


def as_policy(env: Stepping, policy: PolicyLike | None, trust: bool, cast: bool) -> Policy:
    """Returns a function that writes the action into a tensordict."""
    if policy is None:
        return _at_random(env)
    if not callable(policy):
        raise TypeError(f"policy must be callable, got {type(policy).__name__}.")
    if not (trust or hasattr(policy, "out_keys")):
        policy = _on_observations(env, policy)
    weight = next(policy.parameters(), None) if isinstance(policy, nn.Module) else None
    return policy if not cast or weight is None else on_device(env, policy, weight.device)


def on_device(env: Stepping, policy: Policy, device: torch.device) -> Policy:
    """Returns a policy that moves each step to a device and back."""
    home = env.device or env.full_done_spec.values(True, True)[0].device

    def on_its_device(tensordict: TensorDictBase) -> TensorDictBase:
        moved = tensordict.to(device)
        moved = returned(policy(moved), moved).to(home)
        return moved if env.device else moved.clear_device_()

    return on_its_device


def _at_random(env: Stepping) -> Policy:
    """Like ``env.rand_action``. A draw of many actions costs little more than a draw of one."""
    actions = env._layout().actions
    if env._action_masks() or not env.batch_locked or len(actions) != 1:
        return env.rand_action
    ((key, spec),) = actions
    if not isinstance(key, str) or spec.dtype is None:
        return env.rand_action
    most = max(DRAWN_AT_ONCE // max(spec.shape.numel(), 1), 1)
    drawn: list[torch.Tensor] = []

    def act(tensordict: TensorDictBase) -> TensorDictBase:
        # An environment may change the spec, or its mask, between steps.
        if getattr(spec, "mask", None) is not None or env._layout().actions is not actions:
            return env.rand_action(tensordict)
        if not drawn:
            with env._drawing_actions():
                drawn.extend(spec.rand((most,)).unbind(0))
        put(tensordict, key, drawn.pop())
        return tensordict

    return act


def _on_observations(env: Stepping, network: PolicyLike) -> Policy:
    """Wraps a policy that takes observations. Its arguments' names tell if it takes a tensordict."""
    arguments = inspect.signature(
        network.forward if isinstance(network, nn.Module) else network
    ).parameters
    names, keys = (
        [name for name, p in arguments.items() if p.default is p.empty],
        env.observation_keys,
    )
    if not isinstance(network, nn.Module):
        if not names or not set(names) <= {"obs", *keys}:
            return network
    elif len(names) == 1 and (
        names[0] in ("td", "tensordict") or "TensorDict" in str(arguments[names[0]].annotation)
    ):
        return network
    if not set(names) <= set(keys):
        if len(names) != 1 or not (len(keys) == 1 or "observation" in keys):
            raise TypeError(
                f"Cannot tell which of the observations {keys} go to the policy's arguments {names}. "
                "Wrap it in a TensorDictModule, or pass trust_policy=True if it takes a tensordict."
            )
        names = ["observation"] if "observation" in keys else keys
    return TensorDictModule(network, names, env.action_keys)


def playing(env: Stepping, actions: Iterable[object]) -> Policy:
    """Returns a policy that plays given actions in turn."""
    remaining = iter(actions)

    def play(tensordict: TensorDictBase) -> object:
        action = next(remaining, EXHAUSTED)
        if isinstance(action, TensorDictBase):
            return tensordict.update(action)
        return action if action is EXHAUSTED else tensordict.set(env.action_key, action)

    return play


def returned(acted: object, given: TensorDictBase) -> TensorDictBase:
    """Returns what a policy gave back, or its input if it wrote into that and gave nothing."""
    if acted is None or acted is given:
        return given
    if not isinstance(acted, TensorDictBase):
        raise TypeError(f"The policy must return its tensordict, got {type(acted).__name__}.")
    return acted


def run_steps(
    env: Stepping,
    start: TensorDictBase,
    policy: Policy,
    max_steps: int,
    stop: str,
    callback: Callable[..., object] | None,
) -> Iterator[TensorDictBase]:
    """Yields finished steps, until ``stop`` says that ``"any"`` or ``"all"`` episodes are over."""
    tensordict, waiting = start, None
    for remaining in reversed(range(check_positive_int("max_steps", max_steps))):
        acted = policy(tensordict)
        if acted is EXHAUSTED:
            return
        tensordict = returned(acted, tensordict)
        if waiting is None:
            step = env.step(tensordict)
        else:
            step = env.step(tensordict.set("_step", ~waiting)).del_("_step")
        yield step
        if not remaining:
            return
        tensordict = env.step_mdp(step)
        if stop == "never":
            tensordict = env.maybe_reset(tensordict)
        elif masks := env._layout().ended(tensordict):
            over = [mask.reshape(*step.shape, -1).all(-1) for mask in masks.values()]
            waiting = torch.stack(over).all(0)
            if stop == "any" or waiting.all():
                return
        if callback is not None:
            callback(env, tensordict)


def gather(
    env: Stepping,
    steps: Iterable[TensorDictBase],
    device: Device | None,
    contiguous: bool,
    set_truncated: bool,
    out: TensorDictBase | None,
) -> TensorDictBase:
    """Stacks steps along time."""
    truncations = [key for key in env.done_keys if key_path(key)[-1] == "truncated"]
    if set_truncated and not truncations:
        raise ValueError("set_truncated=True needs a 'truncated' flag. Append a StepCounter.")
    kept = [step if device is None else step.to(device) for step in steps]
    if not kept:
        raise ValueError("actions is empty, so there is no step to return.")
    last = kept[-1]
    for key in truncations if set_truncated else ():
        for flag in (key, (*key_path(key)[:-1], "done")):
            last.set(next_key(flag), torch.ones_like(last.get(next_key(flag))))
    result = stack(kept, last.ndim)
    if contiguous and any(isinstance(x, LazyStackedTensorDict) for x in (result, result["next"])):
        raise ValueError("The steps differ in their keys or shapes. Pass return_contiguous=False.")
    if out is not None:
        result = out.update(result, inplace=True)
    result.names = [*[None] * last.ndim, "time"]
    return result
