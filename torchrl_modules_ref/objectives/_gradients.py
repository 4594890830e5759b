"""Limits where a result's gradient goes, without touching the network that computed it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def only_to(result: Tensor, sources: Sequence[Tensor], reusable: bool = False) -> Tensor:
    """Returns ``result``, with a gradient that reaches ``sources`` and nothing else.

    No source may depend on another. Several losses may each go back through a ``reusable`` result.
    """
    if not (sources and result.requires_grad):
        return result.detach()
    return _OnlyTo.apply((result, reusable), *sources)  # in a tuple, autograd does not see it


class _OnlyTo(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: tuple[Tensor, bool], *sources: Tensor) -> Tensor:
        (ctx.result, ctx.reusable), ctx.sources = hidden, sources
        return ctx.result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return None, *torch.autograd.grad(
            ctx.result,
            ctx.sources,
            gradient,
            retain_graph=ctx.reusable or torch._C._autograd._get_current_graph_task_keep_graph(),
            create_graph=torch.is_grad_enabled(),
            allow_unused=True,
        )
