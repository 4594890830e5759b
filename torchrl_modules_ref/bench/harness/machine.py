"""What a timing belongs to: the hardware, the versions and the commit."""

import os
import platform
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from torchrl_modules_ref.bench.harness.privacy import anonymous, public_version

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
    return {name: public_version(x) for name, x in found.items()}


def describe_machine(device: torch.device | str = "cpu") -> str:
    """Names the hardware and the versions that a timing belongs to.

    Args:
        device: The device that was timed.

    Examples:
        >>> import torch
        >>> from torchrl_modules_ref.bench import describe_machine
        >>> f"torch {torch.__version__.partition('+')[0]}" in describe_machine()
        True
    """
    found, installed = hardware(torch.device(device)), versions()
    names = (name for name in ("Python", "torch", "TorchRL") if name.lower() in installed)
    stack = (f"{name} {installed[name.lower()]}" for name in names)
    return ", ".join([anonymous(found.get("gpu", found["cpu"])), *stack])
