"""Specs, which describe data."""

from torchrl_modules_ref.data.specs.base import TensorSpec
from torchrl_modules_ref.data.specs.composite import Composite
from torchrl_modules_ref.data.specs.discrete import Categorical, OneHot
from torchrl_modules_ref.data.specs.multi import Binary, MultiCategorical, MultiOneHot
from torchrl_modules_ref.data.specs.non_tensor import NonTensor
from torchrl_modules_ref.data.specs.numeric import Bounded, Unbounded

__all__ = [
    "Binary",
    "Bounded",
    "Categorical",
    "Composite",
    "MultiCategorical",
    "MultiOneHot",
    "NonTensor",
    "OneHot",
    "TensorSpec",
    "Unbounded",
]
