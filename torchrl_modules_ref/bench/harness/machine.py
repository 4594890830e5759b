"""What a timing belongs to: the hardware, the versions and the commit."""

import importlib.util
import os
import platform
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

PACKAGES = ("tensordict", "numba", "numpy", "gymnasium", "dm-control", "ale-py", "torchrl")


def hardware(device: torch.device) -> dict[str, str]:
    processor = platform.processor() or platform.machine()
    if (cpuinfo := Path("/proc/cpuinfo")).exists():
        names = (line for line in cpuinfo.read_text().splitlines() if line.startswith("model name"))
        processor = next(names, f":{processor}").partition(":")[2].strip()
    found = {"cpu": processor, "cores": str(os.cpu_count()), "system": platform.system()}
    return found | ({"gpu": torch.cuda.get_device_name(device)} if device.type == "cuda" else {})


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in PACKAGES:
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            continue
    return found


def describe_machine(device: torch.device | str = "cpu") -> str:
    """Names the hardware and the versions that a timing belongs to.

    Args:
        device: The device that was timed.

    Examples:
        >>> import torch
        >>> from torchrl_modules_ref.bench import describe_machine
        >>> f"torch {torch.__version__}" in describe_machine()
        True
    """
    found = hardware(torch.device(device))
    parts = [found.get("gpu", found["cpu"]), f"Python {platform.python_version()}"]
    parts.append(f"torch {torch.__version__}")
    if importlib.util.find_spec("torchrl") is not None:
        parts.append(f"TorchRL {version('torchrl')}")
    return ", ".join(parts)
