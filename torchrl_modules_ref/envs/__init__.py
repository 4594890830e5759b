"""Environments and transforms."""

from torchrl_modules_ref._core.modes import ExplorationType, exploration_type, set_exploration_type
from torchrl_modules_ref.envs.base import EnvBase
from torchrl_modules_ref.envs.batched.creator import EnvCreator
from torchrl_modules_ref.envs.batched.parallel import ParallelEnv
from torchrl_modules_ref.envs.batched.serial import SerialEnv
from torchrl_modules_ref.envs.checking import check_env_specs, make_composite_from_td
from torchrl_modules_ref.envs.mdp import step_mdp
from torchrl_modules_ref.envs.simulators.chess import ChessEnv
from torchrl_modules_ref.envs.simulators.dm_control import DMControlEnv
from torchrl_modules_ref.envs.simulators.gym import GymEnv, GymWrapper
from torchrl_modules_ref.envs.simulators.model_based import ModelBasedEnvBase
from torchrl_modules_ref.envs.simulators.pendulum import PendulumEnv
from torchrl_modules_ref.envs.transforms import (
    ActionMask,
    CatFrames,
    CatTensors,
    ClipTransform,
    Compose,
    DoubleToFloat,
    ExcludeTransform,
    FlattenObservation,
    FrameSkipTransform,
    GrayScale,
    Hash,
    InitTracker,
    NoopResetEnv,
    ObservationNorm,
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
    TensorDictPrimer,
    ToTensorImage,
    Transform,
    TransformedEnv,
    UnaryTransform,
    UnsqueezeTransform,
    VecNorm,
)

__all__ = [
    "ActionMask",
    "CatFrames",
    "CatTensors",
    "ChessEnv",
    "ClipTransform",
    "Compose",
    "DMControlEnv",
    "DoubleToFloat",
    "EnvBase",
    "EnvCreator",
    "ExcludeTransform",
    "ExplorationType",
    "FlattenObservation",
    "FrameSkipTransform",
    "GrayScale",
    "GymEnv",
    "GymWrapper",
    "Hash",
    "InitTracker",
    "ModelBasedEnvBase",
    "NoopResetEnv",
    "ObservationNorm",
    "ParallelEnv",
    "PendulumEnv",
    "RenameTransform",
    "Resize",
    "Reward2GoTransform",
    "RewardClipping",
    "RewardScaling",
    "RewardSum",
    "SelectTransform",
    "SerialEnv",
    "SignTransform",
    "SqueezeTransform",
    "Stack",
    "StepCounter",
    "TensorDictPrimer",
    "ToTensorImage",
    "Transform",
    "TransformedEnv",
    "UnaryTransform",
    "UnsqueezeTransform",
    "VecNorm",
    "check_env_specs",
    "exploration_type",
    "make_composite_from_td",
    "set_exploration_type",
    "step_mdp",
]
