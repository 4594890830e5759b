import itertools

import torch
from tensordict.nn import TensorDictModule
from torch import nn

from tests.modules.cases import Case, data


def normal(*shapes):
    return lambda: tuple(torch.randn(shape) for shape in shapes)


def custom(p, **layout):
    class Custom(p.MultiAgentNetBase):
        def _build_single_net(self, *, device):
            return nn.Sequential(nn.Linear(3, 4, device=device), nn.LayerNorm(4, device=device))

        def _pre_forward_check(self, inputs):
            return inputs

    Custom.__qualname__ = f"Custom_{p.MLP.__module__.split('.')[0]}"  # where pickle looks for it
    cls = globals().setdefault(Custom.__qualname__, Custom)
    return cls(n_agents=5, agent_dim=0, device="cpu", **layout)


def group_mlp(width=3, **kwargs):
    return lambda p: p.MultiAgentMLP(width, 2, 4, num_cells=[6], **kwargs)


def group_conv(channels=3, **kwargs):
    return lambda p: p.MultiAgentConvNet(4, in_features=channels, num_cells=[2], **kwargs)


def vmapped(*args):
    return lambda p: p.VmapModule(TensorDictModule(nn.Softmax(0), ["x"], ["y"]), *args)


IMAGES, AGENTS, AGENT_IMAGES = (2, 3, 36, 36), normal((5, 4, 3)), normal((2, 4, 3, 7, 7))
SMALL = {"num_cells": 4}
OWN = {"centralized": False, "share_params": False}
NORM = {"norm_class": nn.BatchNorm2d, "norm_kwargs": {"num_features": 4}}
POOL = {"aggregator_class": nn.AdaptiveAvgPool3d, "aggregator_kwargs": {"output_size": 1}}

CASES = {
    "ConvNet": Case(
        lambda p: p.ConvNet(3, None, 4, [(2, 3), 3], [1, 2], 1, **NORM),
        normal((2, 3, 3, 7, 7)),
        exports=True,
    ),
    "ConvNet lazy": Case(lambda p: p.ConvNet(), normal((3, 8, 8))),
    "Conv3dNet": Case(
        lambda p: p.Conv3dNet(3, 1, 4, squeeze_output=True, **POOL), normal((2, 3, 4, 4, 4))
    ),
    "Conv3dNet lazy": Case(lambda p: p.Conv3dNet(depth=1), normal((2, 1, 3, 4, 4, 4))),
    "SqueezeLayer": Case(lambda p: p.SqueezeLayer(), normal((1, 3, 1))),
    "Squeeze2dLayer": Case(lambda p: p.Squeeze2dLayer(), normal((1, 3, 1, 1))),
    "BatchRenorm1d": Case(lambda p: p.BatchRenorm1d(3, warmup_steps=0), normal((5, 3))),
    "BatchRenorm1d warming up": Case(lambda p: p.BatchRenorm1d(3), normal((5, 3, 2))),
    "BatchRenorm1d smooth": Case(
        lambda p: p.BatchRenorm1d(3, momentum=0.3, max_r=1.1, warmup_steps=4, smooth=True),
        normal((5, 3)),
    ),
    "BatchRenorm1d eval": Case(lambda p: p.BatchRenorm1d(3).eval(), normal((5, 3)), exports=True),
    "DdpgCnnActor": Case(lambda p: p.DdpgCnnActor(2), normal(IMAGES), exports=True),
    "DdpgCnnActor pooled": Case(lambda p: p.DdpgCnnActor(2, SMALL, SMALL, True), normal(IMAGES)),
    "DdpgCnnQNet": Case(lambda p: p.DdpgCnnQNet(), normal(IMAGES, (2, 2))),
    "DdpgCnnQNet flat": Case(lambda p: p.DdpgCnnQNet(SMALL, SMALL, False), normal(IMAGES, (2, 2))),
    "DdpgMlpActor": Case(lambda p: p.DdpgMlpActor(2), normal((5, 3)), exports=True),
    "DdpgMlpQNet": Case(lambda p: p.DdpgMlpQNet(), normal((5, 3), (5, 2))),
    "DuelingCnnDQNet": Case(lambda p: p.DuelingCnnDQNet(3), normal(IMAGES), exports=True),
    "DuelingCnnDQNet atoms": Case(
        lambda p: p.DuelingCnnDQNet((5, 3), (5, 1), SMALL, SMALL), normal(IMAGES)
    ),
    "DuelingMlpDQNet": Case(lambda p: p.DuelingMlpDQNet(3), normal((5, 3)), exports=True),
    "ScalePixels": Case(
        lambda p: p.ScalePixels(),
        lambda: (torch.randint(256, (2, 3), dtype=torch.uint8),),
        no_parity="TorchRL lacks it",
    ),
    "VmapModule": Case(vmapped(), data((3, 4), x=2)),
    "VmapModule loop": Case(vmapped(0, True), data((3, 4), x=2)),
    "NoisyLinear": Case(lambda p: p.NoisyLinear(3, 2), normal((5, 3)), exports=True),
    "NoisyLinear training": Case(
        lambda p: p.NoisyLinear(3, 2, use_exploration_type=False).apply(p.reset_noise),
        normal((5, 3)),
    ),
    "NoisyLazyLinear": Case(
        lambda p: p.NoisyLazyLinear(2, False, use_exploration_type=False).apply(p.reset_noise),
        normal((5, 3)),
    ),
    "MLP noisy": Case(lambda p: p.MLP(None, 2, 1, layer_class=p.NoisyLinear), normal((5, 3))),
    "MultiAgentNetBase": Case(lambda p: custom(p, **OWN), AGENTS, exports=True),
    "MultiAgentMLP lazy": Case(group_mlp(None, **OWN), AGENTS),
    "MultiAgentMLP buffers": Case(
        group_mlp(norm_class=nn.BatchNorm1d, norm_kwargs={"num_features": 6}, **OWN), AGENTS
    ),
    "MultiAgentConvNet lazy": Case(
        group_conv(None, centralized=True, share_params=False), AGENT_IMAGES, exports=True
    ),
    "QMixer": Case(
        lambda p: p.QMixer((2, 3), 6, 4, "cpu"), normal((5, 2, 4, 1), (5, 2, 2, 3)), exports=True
    ),
    "VDNMixer": Case(lambda p: p.VDNMixer(4, "cpu"), normal((5, 4, 1))),
}
for centralized, shared, td in itertools.product([False, True], repeat=3):
    layout = {"centralized": centralized, "share_params": shared, "use_td_params": td}
    CASES[f"MultiAgentMLP {centralized=} {shared=} {td=}"] = Case(group_mlp(**layout), AGENTS, td)
    CASES[f"MultiAgentConvNet {centralized=} {shared=} {td=}"] = Case(
        group_conv(**layout), AGENT_IMAGES
    )
