"""Single steps of a GRU and an LSTM."""

from torch import Tensor, nn

from torchrl_modules_ref._core.compat.tracing import is_traced
from torchrl_modules_ref.modules.recurrent.unrolling import State, Weights, step


def check_width(reader: nn.RNNBase | nn.RNNCellBase, x: Tensor) -> None:
    if x.shape[-1:] != (reader.input_size,):
        raise ValueError(
            f"{type(reader).__name__} has input_size={reader.input_size}, but its input has shape "
            f"{list(x.shape)}. Make the last dimension and input_size agree."
        )


def _advance(cell: nn.RNNCellBase, x: Tensor, state: State) -> State:
    check_width(cell, x)
    shape = [*x.shape[:-1], cell.hidden_size]
    if any(list(part.shape) != shape for part in state):
        raise ValueError(f"The state must have shape {shape}, got {[[*s.shape] for s in state]}.")
    weights = Weights(cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh)
    return step(weights, x, state, fused=x.ndim == 2 and not is_traced())


class GRUCell(nn.GRUCell):
    r"""A :class:`torch.nn.GRUCell` that takes any batch shape, and works under ``vmap``.

    .. math::

        r &= \sigma(W_{ir} x + b_{ir} + W_{hr} h + b_{hr}) \\
        z &= \sigma(W_{iz} x + b_{iz} + W_{hz} h + b_{hz}) \\
        n &= \tanh(W_{in} x + b_{in} + r \, (W_{hn} h + b_{hn})) \\
        h' &= (1 - z) \, n + z \, h

    Args:
        input_size: The width of the input.
        hidden_size: The width of the state.
        bias: Whether to add the biases.
        device: Where to keep the weights.
        dtype: The weights' dtype.

    Examples:
        With all weights at 1, both gates are σ(1 + 2).

        >>> import torch
        >>> from torchrl_modules_ref.modules import GRUCell
        >>> cell = GRUCell(1, 1, bias=False).requires_grad_(False)
        >>> _ = cell.weight_ih.fill_(1), cell.weight_hh.fill_(1)
        >>> gate = torch.tensor([3.0]).sigmoid()
        >>> cell(torch.tensor([1.0]), torch.tensor([2.0]))
        tensor([1.9523])
        >>> (1 - gate) * (1 + gate * 2).tanh() + gate * 2
        tensor([1.9523])
    """

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        """Returns the next state. ``hx`` defaults to zeros."""
        if hx is None:
            hx = input.new_zeros(*input.shape[:-1], self.hidden_size)
        return self.gru_cell(input, hx)

    def gru_cell(self, x: Tensor, hx: Tensor) -> Tensor:
        """Returns the state that follows ``hx``."""
        return _advance(self, x, (hx,))[0]


class LSTMCell(nn.LSTMCell):
    r"""A :class:`torch.nn.LSTMCell` that takes any batch shape, and works under ``vmap``.

    .. math::

        (i, f, g, o) &= W_i x + b_i + W_h h + b_h \\
        c' &= \sigma(f) \, c + \sigma(i) \tanh g \\
        h' &= \sigma(o) \tanh c'

    Args:
        input_size: The width of the input.
        hidden_size: The width of each part of the state.
        bias: Whether to add the biases.
        device: Where to keep the weights.
        dtype: The weights' dtype.

    Examples:
        With all weights at 1, each of :math:`i, f, g, o` is 0.25 + 0.75.

        >>> import torch
        >>> from torchrl_modules_ref.modules import LSTMCell
        >>> cell = LSTMCell(1, 1, bias=False).requires_grad_(False)
        >>> _ = cell.weight_ih.fill_(1), cell.weight_hh.fill_(1)
        >>> one = torch.ones(1)
        >>> cell(0.25 * one, (0.75 * one, 2 * one))
        (tensor([0.7057]), tensor([2.0189]))
        >>> c = one.sigmoid() * 2 + one.sigmoid() * one.tanh()
        >>> one.sigmoid() * c.tanh(), c
        (tensor([0.7057]), tensor([2.0189]))
    """

    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns the next ``(h, c)``. ``hx`` defaults to zeros."""
        if hx is None:
            zeros = input.new_zeros(*input.shape[:-1], self.hidden_size)
            hx = zeros, zeros
        return self.lstm_cell(input, *hx)

    def lstm_cell(self, x: Tensor, hx: Tensor, cx: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the state that follows ``(hx, cx)``."""
        h, c = _advance(self, x, (hx, cx))
        return h, c
