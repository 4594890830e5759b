"""Environments and transforms."""

from torchrl_modules_ref._core.differences.classes import answer_for_differences
from torchrl_modules_ref._core.modes import ExplorationType, exploration_type, set_exploration_type
from torchrl_modules_ref.envs.atari import atari_env
from torchrl_modules_ref.envs.batched_envs.parallel import ParallelEnv
from torchrl_modules_ref.envs.batched_envs.serial import SerialEnv
from torchrl_modules_ref.envs.checking import check_env_specs, make_composite_from_td
from torchrl_modules_ref.envs.common import EnvBase
from torchrl_modules_ref.envs.custom.chess import ChessEnv
from torchrl_modules_ref.envs.custom.pendulum import PendulumEnv
from torchrl_modules_ref.envs.endings import terminated_or_truncated
from torchrl_modules_ref.envs.env_creator import EnvCreator, env_creator
from torchrl_modules_ref.envs.grouping import MarlGroupMapType, check_marl_grouping
from torchrl_modules_ref.envs.gym_like import GymLikeEnv
from torchrl_modules_ref.envs.info.readers import default_info_dict_reader
from torchrl_modules_ref.envs.libs.dm_control import DMControlEnv, DMControlWrapper
from torchrl_modules_ref.envs.libs.gym import GymEnv, GymWrapper
from torchrl_modules_ref.envs.libs.gym_backends import gym_backend, set_gym_backend
from torchrl_modules_ref.envs.libs.pettingzoo import PettingZooEnv, PettingZooWrapper
from torchrl_modules_ref.envs.libs.vmas import VmasEnv, VmasWrapper
from torchrl_modules_ref.envs.mdp import step_mdp
from torchrl_modules_ref.envs.model_based.common import ModelBasedEnvBase
from torchrl_modules_ref.envs.model_based.dreamer import DreamerDecoder, DreamerEnv
from torchrl_modules_ref.envs.model_based.imagined import ImaginedEnv
from torchrl_modules_ref.envs.model_based.world_model_env import WorldModelEnv
from torchrl_modules_ref.envs.transforms import (
    ActionChunkTransform,
    ActionDiscretizer,
    ActionMask,
    BatchSizeTransform,
    BurnInTransform,
    CatFrames,
    CatTensors,
    CenterCrop,
    ClipTransform,
    Compose,
    CountBonus,
    DeviceCastTransform,
    DoubleToFloat,
    DTypeCastTransform,
    EndOfLifeTransform,
    ExcludeTransform,
    FiniteTensorDictCheck,
    FlattenObservation,
    FrameSkipTransform,
    GrayScale,
    Hash,
    InitTracker,
    MultiStepTransform,
    NoopResetEnv,
    ObservationNorm,
    ObservationTransform,
    PermuteTransform,
    RandomCropTensorDict,
    ReduceTransform,
    RenameTransform,
    Resize,
    Reward2GoTransform,
    RewardClipping,
    RewardScaling,
    RewardSum,
    SelectTransform,
    SignTransform,
    SqueezeTransform,
    Stack,
    StepCounter,
    TargetReturn,
    TensorDictPrimer,
    Tokenizer,
    ToTensorImage,
    TrajCounter,
    Transform,
    TransformedEnv,
    UnaryTransform,
    UnsqueezeTransform,
    VecNorm,
    VecNormV2,
)
from torchrl_modules_ref.envs.transforms.mean_action_selector import MeanActionSelector
from torchrl_modules_ref.envs.transforms.reward_norm import RewardNorm

__all__ = [
    "ActionChunkTransform",
    "ActionDiscretizer",
    "ActionMask",
    "BatchSizeTransform",
    "BurnInTransform",
    "CatFrames",
    "CatTensors",
    "CenterCrop",
    "ChessEnv",
    "ClipTransform",
    "Compose",
    "CountBonus",
    "DMControlEnv",
    "DMControlWrapper",
    "DTypeCastTransform",
    "DeviceCastTransform",
    "DoubleToFloat",
    "DreamerDecoder",
    "DreamerEnv",
    "EndOfLifeTransform",
    "EnvBase",
    "EnvCreator",
    "ExcludeTransform",
    "ExplorationType",
    "FiniteTensorDictCheck",
    "FlattenObservation",
    "FrameSkipTransform",
    "GrayScale",
    "GymEnv",
    "GymLikeEnv",
    "GymWrapper",
    "Hash",
    "ImaginedEnv",
    "InitTracker",
    "MarlGroupMapType",
    "MeanActionSelector",
    "ModelBasedEnvBase",
    "MultiStepTransform",
    "NoopResetEnv",
    "ObservationNorm",
    "ObservationTransform",
    "ParallelEnv",
    "PendulumEnv",
    "PermuteTransform",
    "PettingZooEnv",
    "PettingZooWrapper",
    "RandomCropTensorDict",
    "ReduceTransform",
    "RenameTransform",
    "Resize",
    "Reward2GoTransform",
    "RewardClipping",
    "RewardNorm",
    "RewardScaling",
    "RewardSum",
    "SelectTransform",
    "SerialEnv",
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
    "VmasEnv",
    "VmasWrapper",
    "WorldModelEnv",
    "atari_env",
    "check_env_specs",
    "check_marl_grouping",
    "default_info_dict_reader",
    "env_creator",
    "exploration_type",
    "gym_backend",
    "make_composite_from_td",
    "set_exploration_type",
    "set_gym_backend",
    "step_mdp",
    "terminated_or_truncated",
]

answer_for_differences(__name__)
