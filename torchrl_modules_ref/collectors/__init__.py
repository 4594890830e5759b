"""Collectors, which run a policy in environments and yield batches of steps."""

from torchrl_modules_ref.collectors.multi import MultiAsyncCollector, MultiSyncCollector
from torchrl_modules_ref.collectors.single import Collector

__all__ = ["Collector", "MultiAsyncCollector", "MultiSyncCollector"]
