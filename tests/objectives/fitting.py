"""A training loop for the tests in which a loss learns from one fixed batch."""

import torch

from tests.objectives.cases import total
from torchrl_modules_ref.objectives import SoftUpdate


def fit(loss, steps, count, lr):
    optimizer = torch.optim.Adam(loss.parameters(), lr, betas=(0.7, 0.99))
    updater = SoftUpdate(loss, tau=0.5)
    for done in range(count):
        optimizer.param_groups[0]["lr"] = lr * min(1, 3 * (1 - done / count))
        optimizer.zero_grad()
        total(loss(steps)).backward()
        optimizer.step()
        updater.step()
