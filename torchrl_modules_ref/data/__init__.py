"""Specs, which describe data, replay buffers, which store it, and hashing."""

from torchrl_modules_ref.data.hashing.codes import BinaryToDecimal, RandomProjectionHash
from torchrl_modules_ref.data.hashing.digests import reproducible_hash_parts
from torchrl_modules_ref.data.hashing.map import TensorDictMap
from torchrl_modules_ref.data.hashing.query import HashToInt, QueryModule
from torchrl_modules_ref.data.hashing.siphash import SipHash
from torchrl_modules_ref.data.replay.buffer import ReplayBuffer
from torchrl_modules_ref.data.replay.columns import LazyTensorStorage, TensorStorage
from torchrl_modules_ref.data.replay.memmap import LazyMemmapStorage
from torchrl_modules_ref.data.replay.multi_step import MultiStep
from torchrl_modules_ref.data.replay.prioritized import PrioritizedSampler
from torchrl_modules_ref.data.replay.prioritized_slices import PrioritizedSliceSampler
from torchrl_modules_ref.data.replay.samplers import RandomSampler, SamplerWithoutReplacement
from torchrl_modules_ref.data.replay.slices import SliceSampler, SliceSamplerWithoutReplacement
from torchrl_modules_ref.data.replay.storage import ListStorage
from torchrl_modules_ref.data.replay.tensordict_buffer import (
    PrioritizedReplayBuffer,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from torchrl_modules_ref.data.replay.writer import RoundRobinWriter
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
    "LazyMemmapStorage",
    "LazyTensorStorage",
    "ListStorage",
    "MultiCategorical",
    "MultiOneHot",
    "MultiStep",
    "NonTensor",
    "OneHot",
    "PrioritizedReplayBuffer",
    "PrioritizedSampler",
    "PrioritizedSliceSampler",
    "QueryModule",
    "RandomProjectionHash",
    "RandomSampler",
    "ReplayBuffer",
    "RoundRobinWriter",
    "SamplerWithoutReplacement",
    "SipHash",
    "SliceSampler",
    "SliceSamplerWithoutReplacement",
    "TensorDictMap",
    "TensorDictPrioritizedReplayBuffer",
    "TensorDictReplayBuffer",
    "TensorSpec",
    "TensorStorage",
    "Unbounded",
    "reproducible_hash_parts",
]
