"""Puts another function in the place of one of `functional`, as the losses see it."""

import sys

from torchrl_modules_ref import functional


def replace_for_losses(monkeypatch, name, substitute):
    original = getattr(functional, name)
    users = [
        m for path, m in sys.modules.items() if path.startswith("torchrl_modules_ref.objectives")
    ]
    for module in [functional, *users]:
        if vars(module).get(name) is original:
            monkeypatch.setattr(module, name, substitute)
