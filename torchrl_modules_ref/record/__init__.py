"""Loggers, video and checkpoints."""

from torchrl_modules_ref._core.differences.classes import answer_for_differences
from torchrl_modules_ref.record.checkpointer import Checkpointer
from torchrl_modules_ref.record.loggers import CSVLogger, TensorboardLogger, WandbLogger
from torchrl_modules_ref.record.recorder import PixelRenderTransform, VideoRecorder

__all__ = [
    "CSVLogger",
    "Checkpointer",
    "PixelRenderTransform",
    "TensorboardLogger",
    "VideoRecorder",
    "WandbLogger",
]

answer_for_differences(__name__)
