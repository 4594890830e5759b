"""What we have of TorchRL's ``modules.models.models``."""

# Written by `python -m tools.import_paths`.

from torchrl_modules_ref._core.differences.absent import explain_absent
from torchrl_modules_ref.modules.networks.conv import Conv3dNet, ConvNet
from torchrl_modules_ref.modules.networks.mlp import MLP
from torchrl_modules_ref.modules.networks.presets import (
    DdpgCnnActor,
    DdpgCnnQNet,
    DdpgMlpActor,
    DdpgMlpQNet,
    DuelingCnnDQNet,
    DuelingMlpDQNet,
)
from torchrl_modules_ref.modules.transformers.actors import DTActor, OnlineDTActor

__all__ = [
    "MLP",
    "Conv3dNet",
    "ConvNet",
    "DTActor",
    "DdpgCnnActor",
    "DdpgCnnQNet",
    "DdpgMlpActor",
    "DdpgMlpQNet",
    "DuelingCnnDQNet",
    "DuelingMlpDQNet",
    "OnlineDTActor",
]

explain_absent(__name__)
