"""Specs, which describe data, replay buffers, which store it, and hashing."""

from torchrl_modules_ref._core.differences.classes import answer_for_differences
from torchrl_modules_ref.data.map.codes import BinaryToDecimal, RandomProjectionHash
from torchrl_modules_ref.data.map.digests import reproducible_hash_parts
from torchrl_modules_ref.data.map.query import HashToInt, QueryModule
from torchrl_modules_ref.data.map.simhash import SimHash
from torchrl_modules_ref.data.map.siphash import SipHash
from torchrl_modules_ref.data.map.tdstorage import TensorDictMap
from torchrl_modules_ref.data.replay_buffers.buffer import ReplayBuffer
from torchrl_modules_ref.data.replay_buffers.multi_step import MultiStep
from torchrl_modules_ref.data.replay_buffers.ring import Storage
from torchrl_modules_ref.data.replay_buffers.sample_units import SampleUnit, SubgoalTriplet
from torchrl_modules_ref.data.replay_buffers.samplers.base import (
    RandomSampler,
    SamplerWithoutReplacement,
)
from torchrl_modules_ref.data.replay_buffers.samplers.prioritized import PrioritizedSampler
from torchrl_modules_ref.data.replay_buffers.samplers.prioritized_slice import (
    PrioritizedSliceSampler,
)
from torchrl_modules_ref.data.replay_buffers.samplers.slice import (
    SliceSampler,
    SliceSamplerWithoutReplacement,
)
from torchrl_modules_ref.data.replay_buffers.storages.columns import (
    LazyTensorStorage,
    TensorStorage,
)
from torchrl_modules_ref.data.replay_buffers.storages.frames import LazyFrameStorage
from torchrl_modules_ref.data.replay_buffers.storages.list import ListStorage
from torchrl_modules_ref.data.replay_buffers.storages.memmap import LazyMemmapStorage
from torchrl_modules_ref.data.replay_buffers.tensordict_buffer import (
    PrioritizedReplayBuffer,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from torchrl_modules_ref.data.replay_buffers.writers.base import Writer
from torchrl_modules_ref.data.replay_buffers.writers.max_value import TensorDictMaxValueWriter
from torchrl_modules_ref.data.replay_buffers.writers.round_robin import (
    RoundRobinWriter,
    TensorDictRoundRobinWriter,
)
from torchrl_modules_ref.data.tensor_specs import DEVICE_TYPING
from torchrl_modules_ref.data.tensor_specs.base import TensorSpec
from torchrl_modules_ref.data.tensor_specs.by_domain import (
    BoundedContinuous,
    UnboundedContinuous,
    UnboundedDiscrete,
)
from torchrl_modules_ref.data.tensor_specs.composite import Composite
from torchrl_modules_ref.data.tensor_specs.discrete import Categorical, OneHot
from torchrl_modules_ref.data.tensor_specs.multi import Binary, MultiCategorical, MultiOneHot
from torchrl_modules_ref.data.tensor_specs.non_tensor import NonTensor
from torchrl_modules_ref.data.tensor_specs.numeric import Bounded, Unbounded

__all__ = [
    "DEVICE_TYPING",
    "Binary",
    "BinaryToDecimal",
    "Bounded",
    "BoundedContinuous",
    "Categorical",
    "Composite",
    "HashToInt",
    "LazyFrameStorage",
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
    "SampleUnit",
    "SamplerWithoutReplacement",
    "SimHash",
    "SipHash",
    "SliceSampler",
    "SliceSamplerWithoutReplacement",
    "Storage",
    "SubgoalTriplet",
    "TensorDictMap",
    "TensorDictMaxValueWriter",
    "TensorDictPrioritizedReplayBuffer",
    "TensorDictReplayBuffer",
    "TensorDictRoundRobinWriter",
    "TensorSpec",
    "TensorStorage",
    "Unbounded",
    "UnboundedContinuous",
    "UnboundedDiscrete",
    "Writer",
    "reproducible_hash_parts",
]

answer_for_differences(__name__)
