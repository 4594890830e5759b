"""Transforms: modules that rewrite the entries of an environment's steps, or of stored ones."""

from torchrl_modules_ref.envs.common import TransformedEnv
from torchrl_modules_ref.envs.compose import Compose
from torchrl_modules_ref.envs.custom_transforms import ObservationTransform
from torchrl_modules_ref.envs.transform import Transform
from torchrl_modules_ref.envs.transforms.action_chunks import ActionChunkTransform
from torchrl_modules_ref.envs.transforms.casting import DoubleToFloat, DTypeCastTransform
from torchrl_modules_ref.envs.transforms.count_bonus import CountBonus
from torchrl_modules_ref.envs.transforms.discretizer import ActionDiscretizer
from torchrl_modules_ref.envs.transforms.elementwise import (
    ClipTransform,
    RewardClipping,
    RewardScaling,
    SignTransform,
)
from torchrl_modules_ref.envs.transforms.episodes import InitTracker, StepCounter
from torchrl_modules_ref.envs.transforms.finite import FiniteTensorDictCheck
from torchrl_modules_ref.envs.transforms.frames import CatFrames
from torchrl_modules_ref.envs.transforms.gym_transforms import EndOfLifeTransform
from torchrl_modules_ref.envs.transforms.hash import Hash
from torchrl_modules_ref.envs.transforms.images import CenterCrop, GrayScale, Resize, ToTensorImage
from torchrl_modules_ref.envs.transforms.joining import CatTensors, Stack
from torchrl_modules_ref.envs.transforms.keys import (
    ExcludeTransform,
    RenameTransform,
    SelectTransform,
)
from torchrl_modules_ref.envs.transforms.masking import ActionMask
from torchrl_modules_ref.envs.transforms.mean_action_selector import MeanActionSelector
from torchrl_modules_ref.envs.transforms.normalization import ObservationNorm
from torchrl_modules_ref.envs.transforms.placing import BatchSizeTransform, DeviceCastTransform
from torchrl_modules_ref.envs.transforms.priming import TensorDictPrimer
from torchrl_modules_ref.envs.transforms.rb_transforms import MultiStepTransform
from torchrl_modules_ref.envs.transforms.returns import RewardSum, TargetReturn
from torchrl_modules_ref.envs.transforms.reward_norm import RewardNorm
from torchrl_modules_ref.envs.transforms.reward_to_go import Reward2GoTransform
from torchrl_modules_ref.envs.transforms.rnd import RNDTransform, RunningMeanStd
from torchrl_modules_ref.envs.transforms.sequences import BurnInTransform, RandomCropTensorDict
from torchrl_modules_ref.envs.transforms.shapes import (
    FlattenObservation,
    PermuteTransform,
    SqueezeTransform,
    UnsqueezeTransform,
)
from torchrl_modules_ref.envs.transforms.skipping import FrameSkipTransform, NoopResetEnv
from torchrl_modules_ref.envs.transforms.tokenizer import Tokenizer
from torchrl_modules_ref.envs.transforms.trajectories import TrajCounter
from torchrl_modules_ref.envs.transforms.unary import ReduceTransform, UnaryTransform
from torchrl_modules_ref.envs.transforms.vecnorm import VecNorm, VecNormV2

__all__ = [
    "ActionChunkTransform",
    "ActionDiscretizer",
    "ActionMask",
    "BatchSizeTransform",
    "BurnInTransform",
    "CatFrames",
    "CatTensors",
    "CenterCrop",
    "ClipTransform",
    "Compose",
    "CountBonus",
    "DTypeCastTransform",
    "DeviceCastTransform",
    "DoubleToFloat",
    "EndOfLifeTransform",
    "ExcludeTransform",
    "FiniteTensorDictCheck",
    "FlattenObservation",
    "FrameSkipTransform",
    "GrayScale",
    "Hash",
    "InitTracker",
    "MeanActionSelector",
    "MultiStepTransform",
    "NoopResetEnv",
    "ObservationNorm",
    "ObservationTransform",
    "PermuteTransform",
    "RNDTransform",
    "RandomCropTensorDict",
    "ReduceTransform",
    "RenameTransform",
    "Resize",
    "Reward2GoTransform",
    "RewardClipping",
    "RewardNorm",
    "RewardScaling",
    "RewardSum",
    "RunningMeanStd",
    "SelectTransform",
    "SignTransform",
    "SqueezeTransform",
    "Stack",
    "StepCounter",
    "TargetReturn",
    "TensorDictPrimer",
    "ToTensorImage",
    "Tokenizer",
    "TrajCounter",
    "Transform",
    "TransformedEnv",
    "UnaryTransform",
    "UnsqueezeTransform",
    "VecNorm",
    "VecNormV2",
]
