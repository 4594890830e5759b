"""Checks that any loss keeps the promises that ours keep."""

from torchrl_modules_ref.objectives.checking.check import check_loss as check_loss
from torchrl_modules_ref.objectives.checking.report import LossReport as LossReport
