"""A handle on a network or an ensemble: live, frozen, or its target."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from torchrl_modules_ref._core.checks import check_positive_int, check_same_shape
from torchrl_modules_ref._core.compat.modules import swapped
from torchrl_modules_ref._core.compat.tensordict_nn import has_global_hooks
from torchrl_modules_ref._core.compat.tracing import is_traced
from torchrl_modules_ref._core.keys import Key, flat_keys, key_path
from torchrl_modules_ref._core.twins.base import Twin, outside_modules
from torchrl_modules_ref._core.twins.kinds import Frozen, Member, Target, Weights
from torchrl_modules_ref.objectives.toolkit.candidates import Encoded, links_of
from torchrl_modules_ref.objectives.toolkit.encoding import Encoding, encoder_of
from torchrl_modules_ref.objectives.toolkit.features import (
    feature_keys,
    method_owners,
    with_features,
)
from torchrl_modules_ref.objectives.toolkit.likelihoods import samplers
from torchrl_modules_ref.objectives.toolkit.running import (
    Probabilistic,
    distribution,
    inputs_of,
    memories,
    output,
    outputs_of,
    run,
)
from torchrl_modules_ref.objectives.toolkit.states import Action, States
from torchrl_modules_ref.objectives.toolkit.step import Step
from torchrl_modules_ref.objectives.toolkit.stored import has_gradients
from torchrl_modules_ref.objectives.toolkit.subsets import differ_only_in_weights, picked

# One network, the members of an ensemble, or a function that builds a member.
Networks: TypeAlias = nn.Module | Sequence[nn.Module] | Callable[[], nn.Module]
Result = TypeVar("Result")


class _EncodedStep(Step):
    members: list[nn.Module]
    encodings: list[Encoding]

    def __init__(self, step: Step, members: list[nn.Module], encodings: list[Encoding]) -> None:
        vars(self).update(vars(step), members=members, encodings=encodings)


class NetworkView:
    """A :class:`Network` on some weights: its ``frozen`` and its ``target`` are these.

    Each method takes a :class:`Step`, or ``step.next``, and changes nothing in it. An ensemble's
    results have a first dimension for its members.

    Args:
        network: The network.
        twin: The copies that run in place of its members, if any.
        learns: Whether to keep a graph for gradients.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.modules import ValueOperator
        >>> from torchrl_modules_ref.objectives.toolkit import Network, NetworkView, States
        >>> critics = [ValueOperator(f, ["observation", "action"]) for f in (torch.add, torch.mul)]
        >>> view = Network(critics, "state_action_value").frozen
        >>> states = States(TensorDict(observation=[3.0], action=[2.0]))
        >>> isinstance(view, NetworkView), view(states), view(states, torch.tensor([5.0]))
        (True, tensor([5., 6.]), tensor([ 8., 15.]))
    """

    def __init__(self, network: "Network", twin: Twin | None, learns: bool = True) -> None:
        # Not the network itself, whose memory a cycle would keep from being freed at once.
        self.members: list[nn.Module] = network.members
        self.further: list[Member] = network.further
        self.role: str | None = network.role
        self.is_ensemble: bool = network.is_ensemble
        self.features: list[Key] = network.features
        self.twin, self.learns = twin, learns

    def __call__(
        self, states: States, action: Action | None = None, only: Sequence[int] | None = None
    ) -> Tensor:
        """Returns the output for each sample, without its last dimension of 1.

        Args:
            states: The states.
            action: An action to use in place of the stored one.
            only: The members to run. Defaults to all.
        """
        return self._squeezed(self.read(states, action, only), states)

    def read(
        self, states: States, action: Action | None = None, only: Sequence[int] | None = None
    ) -> Tensor:
        """Returns the output as it is, such as an action, or a value for each action.

        Args:
            states: The states.
            action: An action to use in place of the stored one.
            only: The members to run. Defaults to all.
        """
        given, key = self._given(states, action), self.key(states)

        def read(index: int, member: nn.Module, twin: Twin | None) -> Tensor:
            if not encodings:
                return output(member, run(member, member, given, twin), key, given)
            outputs = encodings[index].finish(member, given, twin, isinstance(self, Network))
            return output(member, outputs, key, given)

        encodings = self._encodings(states, action)
        return self._stacked(self._each(read, given, only, refreshed=bool(encodings)))

    def outputs(self, states: States) -> States:
        """Returns the states with all that the network, or the first member, writes."""
        (data,) = self._each(lambda _, member, twin: run(member, member, states, twin), states, [0])
        return States(data, states.keys, states.reader, states.before)

    def policy(self, states: States) -> Distribution:
        """Returns a probabilistic actor's distribution."""
        return self._each(lambda _, actor, twin: distribution(actor, states, twin), states, [0])[0]

    def stored_policy(self, states: States) -> Distribution:
        """Returns the distribution whose parameters the actor stored when it acted."""
        actor, fix = self.members[0], "Keep the parameters that the actor wrote when it acted."
        stored = {key: states.read(key, fix).detach() for key in self.distribution_keys}
        return cast(Probabilistic, actor).build_dist_from_params(states.data.empty().update(stored))

    @property
    def distribution_keys(self) -> list[Key]:
        """The keys of a probabilistic actor's parameters, such as ``"loc"``. Others have none."""
        return flat_keys(*(list(module.in_keys) for module in samplers(self.members[0])))

    def at(self, states: States, actions: Sequence[Key]) -> Callable[[Action | None], Tensor]:
        """Returns Q(s, ·), for critics that are to value many actions in each state.

        Called with ``None``, the result values the stored action. Called with candidates, which have
        a first dimension more, it returns ``[members, candidates, *batch]``. The modules of a
        sequence that come before the first to read the action run only once, here.

        Args:
            states: The states.
            actions: The keys of the action.
        """
        key = self.key(states)
        encoded = self._each(lambda _, member, twin: Encoded(member, states, actions, twin), states)

        def values(candidates: Action | None = None) -> Tensor:
            parts = None if candidates is None else states.parts_of(candidates)
            each = self._each(lambda i, _, twin: encoded[i].values(parts, key, twin), states)
            return self._squeezed(self._stacked(each), states)

        return values

    def sample(self, states: States, action: Action, count: int) -> Tensor:
        """Returns the values of ``count`` members that are drawn at random, and runs only those.

        Compiled code and CUDA graphs run all, and then choose, unless the members differ only in
        their parameters.
        """
        like = next(iter(states.parts_of(action).values()))
        # A choice made in Python would be the same at every replay of a graph.
        in_graph = is_traced() or (like.is_cuda and torch.cuda.is_current_stream_capturing())
        drawn = torch.randperm(len(self.members), device=like.device if in_graph else "cpu")[:count]
        if not in_graph:
            return self(states, action, drawn.tolist())
        modules = self.modules
        if self.learns or self.twin is None or not differ_only_in_weights(self.twin, self.further):
            return self(states, action)[drawn]
        values = []
        for weights in picked(modules, drawn):
            with swapped(weights):
                values.append(self(states, action, [0])[0])
        return torch.stack(values)

    @property
    def modules(self) -> list[nn.Module]:
        """The modules that run, one for each member."""
        for member in self.further:
            member.refresh()
        return self.members if self.twin is None else self.twin.refresh()

    def key(self, states: States) -> Key:
        """Returns the key of the output."""
        if self.role is None:
            raise TypeError("This network was given no output. Call its outputs(), or name one.")
        return getattr(states.keys, self.role) if hasattr(states.keys, self.role) else self.role

    def _each(
        self,
        function: Callable[[int, nn.Module, Twin | None], Result],
        states: States,
        only: Sequence[int] | None = None,
        refreshed: bool = False,
    ) -> list[Result]:
        twin = self.twin
        modules = (twin.refresh() if twin else self.members) if refreshed else self.modules
        chosen = range(len(modules)) if only is None else only
        if isinstance(twin, Target):
            for index in chosen:
                twin.initialise(twin.sources[index], states.data)
        with torch.set_grad_enabled(self.learns and torch.is_grad_enabled()), self._in_trace():
            return [function(i, modules[i], twin or self._member(i)) for i in chosen]

    def _encodings(self, states: States, action: Action | None) -> list[Encoding]:
        if not isinstance(states, _EncodedStep) or states.members is not self.members:
            return []
        parts = () if action is None else states.parts_of(action)
        fits = not isinstance(self.twin, Target) and all(k in states.action_keys for k in parts)
        return (
            states.encodings if fits and all(x.holds_for(states) for x in states.encodings) else []
        )

    def _in_trace(self) -> contextlib.AbstractContextManager[None]:
        traced = is_traced() and isinstance(self.twin, Frozen)
        return swapped(self.twin.renewed()) if traced else contextlib.nullcontext()  # type: ignore[union-attr]

    def _member(self, index: int) -> Member | None:
        return self.further[index - 1] if index and self.further else None

    def _given(self, states: States, action: Action | None) -> States:
        if action is None:
            return states
        parts = states.parts_of(action)
        if any(key in self.features for key in parts):
            raise ValueError(
                f"The actor goes on from {self.features}, so a critic takes that for a feature and not "
                "for the action. Name the action 'action', or have the actor end with it."
            )
        return states.with_entries(parts)

    def _stacked(self, values: list[Tensor]) -> Tensor:
        values = values if self.learns else [x.detach() for x in values]
        if not self.is_ensemble:
            return values[0]
        return values[0][None] if len(values) == 1 else torch.stack(values)

    def _squeezed(self, values: Tensor, states: States) -> Tensor:
        if values.shape[-1:] != (1,) or values.ndim <= states.data.ndim + self.is_ensemble:
            one = values[0] if self.is_ensemble else values
            batch = one.shape[: max(one.ndim - 1, states.data.ndim)]
            check_same_shape(self.key(states), one, "one value for each sample", (*batch, 1))
        return values.squeeze(-1)


class Network(NetworkView):
    """A network or an ensemble as a loss uses it: live, ``frozen``, or as its ``target``.

    :meth:`LossModule.add_network <torchrl_modules_ref.objectives.LossModule.add_network>` makes one, and
    registers its tensors with the loss. :class:`NetworkView` has the methods that run it.

    Args:
        module: A tensordict module, a list with the members of an ensemble, or a function that builds
            a member.
        output: The role of its output among the loss's keys, or else the key itself. ``None`` is
            for an actor whose action is whatever it writes.
        count: The size of an ensemble. Given one module, the further members are that module on newly
            drawn weights. They keep the values of frozen parameters.
        target: Whether to keep target weights.
        actor: The actor beside a critic. A critic that reads the actor's features computes them anew,
            with the actor's trunk.
        shared: Parameters that all the members have in common.
        borrowed: Shared parameters that the live network's gradient does not reach.
        frozen_eval: Whether ``frozen`` runs in evaluation mode.

    Attributes:
        frozen: The network on its own weights, detached. Only its inputs get a gradient.
        target: The network on the target weights, or on its own if it has none. Nothing gets a
            gradient.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.modules import ValueOperator
        >>> from torchrl_modules_ref.objectives.toolkit import Network, States
        >>> layer = torch.nn.Linear(1, 1, bias=False)
        >>> layer.weight.data = torch.tensor([[3.0]])
        >>> critic = Network(ValueOperator(layer, ["action"]), "state_action_value", target=True)
        >>> layer.weight.data += 2
        >>> states = States(TensorDict(action=[2.0]))
        >>> critic(states).requires_grad, critic.frozen(states), critic.target(states)
        (True, tensor(10.), tensor(6.))
    """

    def __init__(
        self,
        module: Networks,
        output: str | None = "action",
        *,
        count: int | None = None,
        target: bool = False,
        actor: "Network | None" = None,
        shared: Iterable[Tensor] = (),
        borrowed: Iterable[Tensor] = (),
        frozen_eval: bool = False,
    ) -> None:
        count = None if count is None else check_positive_int("The size of an ensemble", count)
        self.given = _listed(module, count)
        self.is_ensemble = count is not None or not isinstance(module, nn.Module)
        self.members = list(self.given)
        if actor is not None:
            one_action = actor.role is not None
            self.members = [with_features(x, actor.members[0], one_action) for x in self.given]
        self.role, self.features, borrowed = output, feature_keys(self.members[0]), list(borrowed)
        self.further = _further(
            self.members[0], [*shared, *borrowed], (count or 0) - len(self.given)
        )
        self.members += [member.modules[0] for member in self.further]
        self.given += [member.copy_of(self.given[0]) for member in self.further]
        self.borrowed = Weights(self.members, borrowed)
        super().__init__(self, Frozen(self.members, self.borrowed) if self.borrowed else None)
        self.frozen = NetworkView(self, Frozen(self.members, evaluates=frozen_eval))
        self.target = NetworkView(self, Target(self.members) if target else None, learns=False)

    def encode(self, step: Step) -> Step:
        """Returns the step with the critics' features, so that ``frozen`` need not compute them again.

        No result changes. An encoder is the first modules of a sequence, up to one that reads the
        action. It counts only as far as it is made of plain linear, convolutional, pooling and
        activation layers and of norms without statistics, with no hooks. All else runs in every call.
        """
        if is_traced() or has_global_hooks() or torch.is_inference_mode_enabled():
            return step
        if len(links_of(self.members[0])) == 1 or has_gradients(step.data):
            return step
        done: dict[tuple[nn.Module, ...], Encoding] = {}  # the members may share a trunk

        def encode(index: int, member: nn.Module, twin: Twin | None) -> Encoding:
            encoder = tuple(encoder_of(member, step.action_keys))
            return done.get(encoder) or done.setdefault(encoder, Encoding(encoder, step, twin))

        return _EncodedStep(step, self.members, self._each(encode, step))

    @property
    def in_keys(self) -> list[Key]:
        """The keys that the members read."""
        return flat_keys(*map(inputs_of, self.members[: 1 if self.further else None]))

    @property
    def out_keys(self) -> list[Key]:
        """The keys that the first member writes."""
        return outputs_of(self.members[0])

    @property
    def memory_keys(self) -> list[Key]:
        """The keys of its recurrent states."""
        return flat_keys([key for member in self.members for key, _ in memories(member)])

    def reads(self, key: Key) -> bool:
        """Whether an entry is among ``in_keys``, or inside a nested tensordict that is."""
        return any(key_path(key)[: len(path)] == path for path in map(key_path, self.in_keys))

    def parameters(self) -> list[nn.Parameter]:
        """Lists the weights of the first member, with those of the modules whose methods it wraps."""
        return _weights(self.members[0])


def _weights(network: nn.Module) -> list[nn.Parameter]:
    return list(nn.ModuleList([network, *method_owners(network)]).parameters())


def _listed(module: Networks, count: int | None) -> list[nn.Module]:
    if isinstance(module, nn.Module):
        return [module]
    builds = callable(module) and count is not None
    members = [module() for _ in range(count)] if builds else module  # type: ignore[operator,arg-type]
    if not isinstance(members, list | tuple) or not members:
        raise TypeError(f"A network must be an nn.Module or a list of them, got {module!r}.")
    if not all(isinstance(member, nn.Module) for member in members):
        raise TypeError(f"Each member of an ensemble must be an nn.Module, got {members!r}.")
    if count not in (None, len(members)):
        raise ValueError(f"The ensemble is to have {count} members, but {len(members)} were given.")
    return list(members)


def _further(first: nn.Module, shared: list[Tensor], count: int) -> list[Member]:
    if count <= 0:
        return []
    own, common = set(_weights(first)), set(shared)
    # What only a closure holds is not the loss's to train, and so not its to draw anew.
    hidden = [x for module in outside_modules([first]) for x in module.parameters() if x not in own]
    learnt = [x for x in (*own, *hidden) if x.requires_grad]
    if learnt and all(x in common or x not in own for x in learnt):
        raise ValueError(
            "Every weight of this network is shared with another network, or is held only by a "
            "closure, so the members of its ensemble would all be equal. Give it layers of its own, "
            "or pass a list of networks."
        )
    return [Member(first, Weights([first], [*shared, *hidden])) for _ in range(count)]
