"""Reference implementations of TorchRL's modules, losses and Hash transform.

The public names live in the sub-packages, at the paths that TorchRL uses.
"""

__version__ = "0.1.0"
