"""One recurrent layer, run for a step, over sequences in a loop, or with torch's fused kernels.

A state is ``(h,)`` for a GRU and ``(h, c)`` for an LSTM.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

State = Sequence[Tensor]


class Weights(NamedTuple):
    """The weights of one layer, in the order in which torch's kernels take them."""

    input: Tensor
    hidden: Tensor
    input_bias: Tensor | None
    hidden_bias: Tensor | None
    projection: Tensor | None = None


def weights_of(rnn: nn.RNNBase, layer: int) -> Weights:
    return Weights(
        getattr(rnn, f"weight_ih_l{layer}"),
        getattr(rnn, f"weight_hh_l{layer}"),
        getattr(rnn, f"bias_ih_l{layer}") if rnn.bias else None,
        getattr(rnn, f"bias_hh_l{layer}") if rnn.bias else None,
        getattr(rnn, f"weight_hr_l{layer}") if rnn.proj_size else None,
    )


def step(w: Weights, x: Tensor, state: State, fused: bool) -> State:
    """Returns the next state. The fused kernels need exactly one batch dimension."""
    if len(state) == 1:
        return (torch.gru_cell(x, state[0], *w[:4]) if fused else _gru_step(w, x, state[0]),)
    if fused and w.projection is None:
        return torch.lstm_cell(x, tuple(state), *w[:4])
    kept, added, shown = _lstm_gates(w, x, state[0])
    c = kept * state[1] + added
    h = shown.sigmoid() * c.tanh()
    return (h if w.projection is None else linear(h, w.projection)), c


def _gru_step(w: Weights, x: Tensor, h: Tensor) -> Tensor:
    x_reset, x_update, x_new = linear(x, w.input, w.input_bias).chunk(3, -1)
    h_reset, h_update, h_new = linear(h, w.hidden, w.hidden_bias).chunk(3, -1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return new + (x_update + h_update).sigmoid() * (h - new)


def _lstm_gates(w: Weights, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the share of the cell that is kept, what is added, and the output gate's logit."""
    gates = linear(x, w.input, w.input_bias) + linear(h, w.hidden, w.hidden_bias)
    i, f, g, o = gates.chunk(4, -1)
    return f.sigmoid(), i.sigmoid() * g.tanh(), o


def looped(w: Weights, x: Tensor, given: State, starts: Tensor) -> State:
    """Returns the state after each step of ``[rows, time, ...]``, reading no tensor's value.

    Where ``starts`` holds, as it must at time 0, the step begins from ``given``.
    """
    state: State = [part[:, 0] for part in given]
    states = []
    for x_t, start, *fresh in zip(*(y.unbind(1) for y in (x, starts, *given)), strict=True):
        state = [torch.where(start, new, old) for new, old in zip(fresh, state, strict=True)]
        state = step(w, x_t, state, fused=False)
        states.append(state)
    return [torch.stack(parts, 1) for parts in zip(*states, strict=True)]


def segmented(w: Weights, x: Tensor, given: State, starts: Tensor) -> State:
    """Like :func:`looped`, but gives each stretch between two starts a row in a fused kernel."""
    if not starts[:, 1:].any():
        return _unbroken(w, x, [part[:, 0] for part in given])
    shape, x = x.shape[:2], x.flatten(0, 1)
    firsts = starts.flatten().nonzero().squeeze(1)
    lengths = firsts.diff(append=firsts.new_tensor([len(x)]))
    # Padding all stretches to the longest could take memory quadratic in the steps. Within a
    # group, the lengths differ by less than a factor of 4.
    groups = (lengths.max() / lengths).log2().long() // 2
    places = torch.empty(len(x), dtype=torch.long, device=x.device)
    results, filled = [], 0
    for group in groups.unique():
        first, length = firsts[groups == group], lengths[groups == group, None]
        time = torch.arange(int(length.max()), device=x.device)
        steps, real = first[:, None] + torch.minimum(time, length - 1), time < length
        padded = x.index_select(0, steps.flatten()).unflatten(0, steps.shape)
        initial = [part[first // shape[1], first % shape[1]] for part in given]
        results.append([part.flatten(0, 1) for part in _unbroken(w, padded, initial)])
        places[steps[real]] = filled + real.flatten().nonzero().squeeze(1)
        filled += steps.numel()
    return [
        torch.cat(parts).index_select(0, places).unflatten(0, shape)
        for parts in zip(*results, strict=True)
    ]


def _unbroken(w: Weights, x: Tensor, initial: State) -> State:
    """Returns the state after each step of sequences that have no start inside."""
    weights = [weight for weight in w if weight is not None]
    options: Any = (weights, w.input_bias is not None, 1, 0.0, torch.is_grad_enabled(), False, True)
    first = tuple(part[None].contiguous() for part in initial)
    if len(initial) == 1:
        return (torch.gru(x, first[0], *options)[0],)
    h = torch.lstm(x, first, *options)[0]
    # The kernel returns only the last cell. With every h known, the others follow from the gates.
    kept, added, _ = _lstm_gates(w, x, torch.cat([initial[0][:, None], h[:, :-1]], 1))
    cells = [initial[1]]
    for kept_t, added_t in zip(kept.unbind(1), added.unbind(1), strict=True):
        cells.append(added_t.addcmul(kept_t, cells[-1]))
    return h, torch.stack(cells[1:], 1)
