"""From one number per sample to a loss: distances, masks, weights and standardisation."""

import torch
from tensordict import NestedKey
from tensordict.utils import expand_as_right
from torch import Tensor
from torch.nn import functional as F

from torchrl_modules_ref._core.checks import check_choice, check_same_shape

DISTANCES = {"l1": F.l1_loss, "l2": F.mse_loss, "smooth_l1": F.smooth_l1_loss}
REDUCTIONS = ("mean", "sum", "none")


def distance_loss(v1: Tensor, v2: Tensor, loss_function: str, strict_shape: bool = True) -> Tensor:
    r"""Computes a distance for each element.

    With :math:`d = v_1 - v_2`:

    .. math::

        \ell_1 = |d|, \qquad \ell_2 = d^2, \qquad
        \text{smooth } \ell_1 = \begin{cases} d^2 / 2 & |d| < 1 \\ |d| - 1/2 & |d| \ge 1 \end{cases}

    Args:
        v1: One tensor.
        v2: The other.
        loss_function: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        strict_shape: Whether to refuse different shapes. If not, they broadcast.

    Examples:
        >>> import torch
        >>> from torchrl_modules_ref.objectives import distance_loss
        >>> prediction, target = torch.tensor([0.5, 4.0]), torch.tensor([1.0, 1.0])
        >>> for name in ["l1", "l2", "smooth_l1"]:
        ...     print(name, distance_loss(prediction, target, name).tolist())
        l1 [0.5, 3.0]
        l2 [0.25, 9.0]
        smooth_l1 [0.125, 2.5]
    """
    check_choice("loss_function", loss_function, DISTANCES)
    if strict_shape:
        check_same_shape("v1", v1, "v2", v2)
    else:
        v1, v2 = torch.broadcast_tensors(v1, v2)
    if v1.dtype != v2.dtype:
        dtype = torch.promote_types(v1.dtype, v2.dtype)
        v1, v2 = v1.to(dtype), v2.to(dtype)
    return DISTANCES[loss_function](v1, v2, reduction="none")


def per_sample(key: NestedKey, entry: Tensor, samples: Tensor) -> Tensor:
    """Lines a mask or a weight up with ``samples`` from the left, never from the right."""
    shape = entry.shape
    while entry.ndim > samples.ndim and entry.shape[-1] == 1:
        entry = entry.squeeze(-1)
    if entry.shape not in (samples.shape[: entry.ndim], (*samples.shape[: entry.ndim - 1], 1)):
        raise ValueError(
            f"{key!r} has shape {list(shape)}, which does not line up with the samples' "
            f"{list(samples.shape)}. It needs one entry for each."
        )
    return expand_as_right(entry, samples)


def reduce(losses: Tensor, reduction: str, mask: Tensor | None, weight: Tensor | None) -> Tensor:
    """Reduces losses. The mean is over the unmasked ones, and is weighted."""
    if weight is not None:
        losses = losses * weight
    if mask is not None:
        losses = torch.where(mask, losses, 0)
        weight = mask if weight is None else torch.where(mask, weight, 0)
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    if weight is None:
        return losses.mean()
    total = weight.sum()
    return losses.sum() / torch.where(total == 0, 1, total)


def standardize(
    x: Tensor, min_std: float, mask: Tensor | None = None, group: Tensor | None = None
) -> Tensor:
    """Gives the unmasked elements of each group mean 0 and sample deviation 1. A lone one is 0."""
    flat = x.flatten().to(torch.promote_types(x.dtype, torch.float32))
    kept = torch.ones_like(flat, dtype=torch.bool) if mask is None else mask.flatten()
    if group is not None:
        # The first place of a label among the sorted labels numbers its group, in a fixed shape.
        labels = group.flatten().contiguous()
        slot = torch.searchsorted(labels.sort().values, labels)

    def total(terms: Tensor) -> Tensor:
        terms = torch.where(kept, terms, 0)
        if group is None:
            return terms.sum()
        return torch.zeros_like(terms).index_add(0, slot, terms)[slot]

    count = total(torch.ones_like(flat))
    centred = torch.where(kept, flat - total(flat) / count.clamp(min=1), 0)
    variance = total(centred.square()) / (count - 1).clamp(min=1)
    return (centred / variance.clamp(min=min_std**2).sqrt()).view(x.shape).to(x.dtype)
