"""Specs, which describe data."""

from torchrl_modules_ref.data.specs.base import TensorSpec
from torchrl_modules_ref.data.specs.composite import Composite
from torchrl_modules_ref.data.specs.discrete import Categorical, OneHot
from torchrl_modules_ref.data.specs.numeric import Bounded, Unbounded

__all__ = ["Bounded", "Categorical", "Composite", "OneHot", "TensorSpec", "Unbounded"]
