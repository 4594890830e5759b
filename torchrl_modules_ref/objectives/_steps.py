"""What the built-in losses do with their networks and a batch of steps."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor

from torchrl_modules_ref._core.checks import check_choice, require
from torchrl_modules_ref._core.coefficients import ModuleWithCoefficients
from torchrl_modules_ref._core.compat.entries import look_up, put, shallow, unbatched
from torchrl_modules_ref._core.compat.tracing import is_traced
from torchrl_modules_ref._core.keys import next_key
from torchrl_modules_ref.objectives._evaluation import HeldOut, Inert, evaluate, next_states
from torchrl_modules_ref.objectives._gradients import only_to
from torchrl_modules_ref.objectives._reduction import (
    DISTANCES,
    REDUCTIONS,
    distance_loss,
    per_sample,
    reduce,
)

PADDING_MASKS = (("collector", "mask"), "shifted_valid")


class StepMethods(ModuleWithCoefficients):
    """The private half of :class:`LossModule`."""

    loss_mask_key: NestedKey | None = "auto"
    reduction = "mean"
    use_prioritized_weights: bool | str = "auto"
    scalar_output_mode: str | None = None

    # For constructors.

    def _configure(
        self,
        reduction: str | None,
        use_prioritized_weights: bool | str = False,
        loss_function: str = "l2",
        scalar_output_mode: str | None = None,
    ) -> None:
        check_choice("reduction", reduction or "mean", REDUCTIONS)
        check_choice("use_prioritized_weights", use_prioritized_weights, (True, False, "auto"))
        check_choice("loss_function", loss_function, DISTANCES)
        check_choice("scalar_output_mode", scalar_output_mode, (None, "exclude", "non_tensor"))
        self.reduction, self.use_prioritized_weights = reduction or "mean", use_prioritized_weights
        self.loss_function, self.scalar_output_mode = loss_function, scalar_output_mode

    def _add_network(
        self,
        name: str,
        network: Any,
        delayed: bool = False,
        separate: bool = False,
        count: int | None = None,
    ) -> None:
        """Registers a network. If ``separate``, its loss leaves the actor's weights alone."""
        for member in network if isinstance(network, list | tuple) else [network]:
            if not self.is_tdmodule_compatible(member):
                raise TypeError(
                    f"{name} must be a tensordict module, got {type(member).__name__}. Wrap it in an "
                    "Actor or a ValueOperator."
                )
        if isinstance(network, list | tuple) and count not in (None, len(network)):
            raise ValueError(f"{name} lists {len(network)} networks, but num_qvalue_nets={count}.")
        borrowed = list(self.actor_network.parameters()) if separate else None
        self.convert_to_functional(network, name, count, delayed, borrowed)

    def _declare_outputs(self, keys: Sequence[str], scalars: Sequence[str] = ()) -> None:
        """Sets ``out_keys``. ``scalars`` are those that stay single numbers without a reduction."""
        self._scalars = list(scalars)
        dropped = self.reduction == "none" and self.scalar_output_mode != "non_tensor"
        self.out_keys = [key for key in keys if not (dropped and key in scalars)]

    def _device(self) -> torch.device | None:
        weight = next(self.parameters(), None)
        return None if weight is None else weight.device

    def _step_keys(self) -> list[NestedKey]:
        """The ``in_keys`` of a loss that runs its networks on both ends of a step."""
        keys = self.tensor_keys
        actions = keys.action if isinstance(keys.action, list) else [keys.action]
        inputs = [key for key in self._inputs() if key not in actions]
        later = [*inputs, keys.reward, keys.done, keys.terminated]
        return list(dict.fromkeys([*inputs, *actions, *map(next_key, later)]))

    def _inputs(self) -> list[NestedKey]:
        networks = [self._modules[name] for names in self._members.values() for name in names]
        return list(dict.fromkeys(key for net in networks for key in getattr(net, "in_keys", ())))

    # For the terms.

    def _next_states(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Returns what to give networks together with ``at_next=True``."""
        return next_states(tensordict, self._inputs(), self.tensor_keys, self)

    def _values(
        self,
        name: str,
        data: TensorDictBase,
        key: NestedKey,
        *,
        target: bool = False,
        at_next: bool = False,
        held_out: bool = False,
        only: Any = slice(None),
    ) -> Tensor:
        """Returns the output at ``key`` of each member of a network, stacked along a new dimension.

        A ``target``'s has no gradient. One that is ``held_out`` has a gradient only for its inputs.
        Otherwise the gradient reaches the weights too, but for those that the actor has to itself.
        """
        names = self._members[name][only]
        members = [self._target(n) if target else self._modules[n] for n in names]
        borrowed, sources = self._borrowed[name], None
        if not target and (held_out or borrowed) and torch.is_grad_enabled():
            if is_traced():
                members = [HeldOut(member, None if held_out else borrowed) for member in members]
            else:
                data, sources = _with_sources(data, members, None if held_out else borrowed)
                members = list(map(Inert, members)) if held_out else members
        with torch.no_grad() if target or sources == [] else contextlib.nullcontext():
            outputs = [evaluate(member, data, self, at_next=at_next) for member in members]
            values = [require(output, key, self) for output in outputs]
            stacked = values[0][None] if len(values) == 1 else torch.stack(values)
        return (
            stacked.detach()
            if target
            else stacked
            if sources is None
            else only_to(stacked, sources)
        )

    def _td_target(self, tensordict: TensorDictBase, next_value: Tensor) -> Tensor:
        """Returns the estimator's target, shaped like the reward and without a gradient."""
        with torch.no_grad():
            return self.value_estimator.value_estimate(tensordict, next_value=next_value)

    def _distance(self, prediction: Tensor, target: Tensor) -> Tensor:
        return distance_loss(prediction, target, self.loss_function)

    def _reduce(self, losses: Tensor, tensordict: TensorDictBase) -> Tensor:
        """Applies ``reduction``, with the padding mask and the priority weights of the batch."""
        key, weight = getattr(self.tensor_keys, "priority_weight", "priority_weight"), None
        if self.use_prioritized_weights is True:
            require(
                tensordict, key, self, "Sample with priorities, or leave the weights on 'auto'."
            )
        if self.use_prioritized_weights and (entry := look_up(tensordict, key)) is not None:
            weight = per_sample(key, entry, losses)
        return reduce(losses, self.reduction, self._mask(losses, tensordict), weight)

    def _average(self, figures: Tensor, tensordict: TensorDictBase) -> Tensor:
        """Returns a figure for the logs: the plain mean over the steps that are not padding."""
        return reduce(figures.detach(), "mean", self._mask(figures, tensordict), None)

    def _mask(self, samples: Tensor, tensordict: TensorDictBase) -> Tensor | None:
        mask, automatic = None, self.loss_mask_key == "auto"
        for key in PADDING_MASKS if automatic else filter(None, [self.loss_mask_key]):
            if not automatic:
                require(tensordict, key, self, "Add the mask, or change loss_mask_key.")
            if (entry := look_up(tensordict, key)) is not None:
                entry = per_sample(key, entry.bool(), samples)
                mask = entry if mask is None else mask & entry
        return mask

    def _outputs(self, terms: dict[str, Tensor], tensordict: TensorDictBase) -> TensorDictBase:
        """Packs the terms. Without a reduction, the result has the batch's shape."""
        if self.reduction != "none":
            return unbatched(terms)
        out = TensorDict(
            {k: x for k, x in terms.items() if k not in self._scalars}, tensordict.shape
        )
        for key in self._scalars if self.scalar_output_mode == "non_tensor" else ():
            out.set_non_tensor(key, terms[key])
        return out


def _with_sources(
    data: TensorDictBase, members: Sequence[Any], borrowed: Sequence[str] | None
) -> tuple[TensorDictBase, list[Tensor]]:
    """Lists what may get a gradient: the inputs and, given ``borrowed``, the other weights."""
    sources: list[Tensor] = []
    for key in dict.fromkeys(key for member in members for key in member.in_keys):
        if isinstance(x := look_up(data, key), Tensor) and x.requires_grad:
            data = data if sources else shallow(data)
            sources.append(x.view_as(x))  # as views, the sources do not depend on each other
            put(data, key, sources[-1])
    if borrowed is not None:
        others = {id(members[0].get_parameter(name)) for name in borrowed}
        weights = {id(p): p for member in members for p in member.parameters() if p.requires_grad}
        sources += [p for i, p in weights.items() if i not in others]
    return data, sources
