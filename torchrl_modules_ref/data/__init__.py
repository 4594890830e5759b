"""Specs, which describe data, and hashing."""

from torchrl_modules_ref.data.hashing.codes import BinaryToDecimal, RandomProjectionHash
from torchrl_modules_ref.data.hashing.digests import reproducible_hash_parts
from torchrl_modules_ref.data.hashing.map import TensorDictMap
from torchrl_modules_ref.data.hashing.query import HashToInt, QueryModule
from torchrl_modules_ref.data.hashing.siphash import SipHash
from torchrl_modules_ref.data.specs.base import TensorSpec
from torchrl_modules_ref.data.specs.composite import Composite
from torchrl_modules_ref.data.specs.discrete import Categorical, OneHot
from torchrl_modules_ref.data.specs.multi import Binary, MultiCategorical, MultiOneHot
from torchrl_modules_ref.data.specs.non_tensor import NonTensor
from torchrl_modules_ref.data.specs.numeric import Bounded, Unbounded

__all__ = [
    "Binary",
    "BinaryToDecimal",
    "Bounded",
    "Categorical",
    "Composite",
    "HashToInt",
    "MultiCategorical",
    "MultiOneHot",
    "NonTensor",
    "OneHot",
    "QueryModule",
    "RandomProjectionHash",
    "SipHash",
    "TensorDictMap",
    "TensorSpec",
    "Unbounded",
    "reproducible_hash_parts",
]
