"""DQN, SAC and PPO in plain torch, with no checks and no options: about the least that they can cost."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import NormalParamExtractor
from torch import Tensor, nn
from torch.nn import functional as F

_EXTRACTOR = NormalParamExtractor()


def _layers(network: nn.Module) -> list[nn.Sequential]:
    """Returns a network's trunk and its head."""
    from torchrl_modules_ref.modules import MLP

    return [nn.Sequential(*mlp) for mlp in network.modules() if isinstance(mlp, MLP)]


def _log_prob(x: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
    """The log-density of tanh(x)."""
    normal = -0.5 * ((x - loc) / scale) ** 2 - scale.log() - 0.5 * math.log(2 * math.pi)
    return (normal - 2 * (math.log(2) - x - F.softplus(-2 * x))).sum(-1)


def dqn(loss: Any, data: TensorDictBase, shared: bool) -> Callable[[], Tensor]:
    (network,) = _layers(loss.value_network)
    frozen = copy.deepcopy(network).requires_grad_(False)
    state, action, later = data["observation"], data["action"], data["next", "observation"]
    reward, ended = data["next", "reward"][:, 0], data["next", "terminated"][:, 0]

    def total() -> Tensor:
        target = reward + 0.99 * ~ended * frozen(later).amax(-1)
        return F.mse_loss((network(state) * action).sum(-1), target)

    return total


def sac(loss: Any, data: TensorDictBase, shared: bool) -> Callable[[], Tensor]:
    trunk, head = _layers(loss.actor_network)
    critics = [_layers(loss.qvalue_network), _layers(loss.qvalue_network_1)]
    frozen = copy.deepcopy(critics)
    for critic in frozen:
        nn.Sequential(*critic).requires_grad_(False)
    log_alpha = loss.log_alpha
    state, action, later = data["observation"], data["action"], data["next", "observation"]
    reward, ended = data["next", "reward"][:, 0], data["next", "terminated"][:, 0]

    def values(
        pairs: list[list[nn.Sequential]], x: Tensor, action: Tensor, hidden: Tensor | None
    ) -> Tensor:
        inputs = [first(x) if hidden is None else hidden for first, _ in pairs]
        outputs = [q(torch.cat([h, action], -1)) for (_, q), h in zip(pairs, inputs, strict=True)]
        return torch.cat(outputs, -1)

    def draw(hidden: Tensor) -> tuple[Tensor, Tensor]:
        loc, scale = _EXTRACTOR(head(hidden))
        x = loc + scale * torch.randn_like(loc)
        return x.tanh(), _log_prob(x, loc, scale)

    def total() -> Tensor:
        alpha = log_alpha.detach().exp()
        with torch.no_grad():
            drawn, log_prob = draw(trunk(later))
            q = values(frozen, later, drawn, frozen[0][0](later) if shared else None)
            target = reward + 0.99 * ~ended * (q.amin(-1) - alpha * log_prob)
        hidden = trunk(state)
        q = values(critics, state, action, hidden if shared else None)
        critic_loss = 2 * F.smooth_l1_loss(q, target[:, None].expand_as(q))
        drawn, log_prob = draw(hidden)
        q = values(frozen, state, drawn, hidden.detach() if shared else None).amin(-1)
        return critic_loss + (alpha * log_prob - q - log_alpha * (log_prob.detach() - 4)).mean()

    return total


def ppo(loss: Any, data: TensorDictBase, shared: bool) -> Callable[[], Tensor]:
    (trunk, head), (own_trunk, critic) = _layers(loss.actor_network), _layers(loss.critic_network)
    state, action = data["observation"], data["action"]
    old, advantage, target = (
        data["action_log_prob"],
        data["advantage"][..., 0],
        data["value_target"],
    )

    def total() -> Tensor:
        hidden = trunk(state)
        loc, scale = _EXTRACTOR(head(hidden))
        ratio = (_log_prob(action.atanh(), loc, scale) - old).exp()
        gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        entropy = -_log_prob(loc + scale * torch.randn_like(loc), loc, scale)
        value = critic(hidden if shared else own_trunk(state))
        return F.smooth_l1_loss(value, target) - (gain + 0.01 * entropy).mean()

    return total


# Each takes our loss for its networks, a batch, and whether the networks share their trunk.
FLOORS = {"DQN": dqn, "SAC": sac, "PPO": ppo}
