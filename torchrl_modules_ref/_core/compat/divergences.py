"""torch's table of formulas for the KL divergence."""

import warnings

import torch
from torch.distributions import Distribution, kl


@torch.compiler.assume_constant_result
def find_divergences() -> bool:
    """Fills torch's cache of formulas while compiling, because its search cannot be traced."""
    kinds = [Distribution]
    with warnings.catch_warnings(action="ignore"):  # of ambiguities in classes that are not in use
        for kind in kinds:
            kinds += kind.__subclasses__()
            kl._KL_MEMOIZE.setdefault((kind, kind), kl._dispatch_kl(kind, kind))
    return True
