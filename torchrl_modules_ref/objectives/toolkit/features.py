"""The parts of a network that lie outside it: an actor's trunk, and the owners of methods."""

import inspect
from collections.abc import Sequence

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import nn

from torchrl_modules_ref._core.compat.entries import put, shallow
from torchrl_modules_ref._core.compat.tensordict_nn import parts_of
from torchrl_modules_ref._core.keys import Key, flat_keys, key_path
from torchrl_modules_ref._core.twins.base import outside_modules
from torchrl_modules_ref.modules import SafeSequential
from torchrl_modules_ref.objectives.toolkit.likelihoods import samplers
from torchrl_modules_ref.objectives.toolkit.running import inputs_of, memories, outputs_of


class Features(TensorDictModuleBase):
    """Runs an actor's first modules, and writes only some of their outputs."""

    def __init__(self, links: Sequence[nn.Module], keys: Sequence[Key]) -> None:
        super().__init__()
        self.links = SafeSequential(*links)
        self.in_keys = list(self.links.in_keys)
        self.out_keys = [*keys, *(later for _, later in memories(self.links))]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        outputs = self.links(shallow(tensordict))
        for key in self.out_keys:
            put(tensordict, key, outputs.get(key))
        return tensordict


def _links(network: nn.Module) -> list[nn.Module]:
    if not isinstance(network, TensorDictSequential):
        return [network]
    return [link for part in parts_of(network) for link in _links(part)]


def with_features(head: nn.Module, actor: nn.Module, one_action: bool) -> nn.Module:
    """Puts the actor's trunk before a critic that reads its features.

    The batch may hold them too, but as the weights of another time made them, and with no gradient.
    """
    links, drawing = _links(actor), samplers(actor)
    actions = [key for module in drawing for key in (*module.in_keys, *module.out_keys)]
    known = bool(drawing) or (one_action and any("action" in key_path(k) for k in inputs_of(head)))
    found: dict[Key, int] = {}
    for key in inputs_of(head):
        writers = [i for i, link in enumerate(links) if key in outputs_of(link)]
        if not writers or key in (*inputs_of(actor), *actions) or "action" in key_path(key):
            continue
        # Where the action is not known, it is what the actor writes and does not read again.
        if known or any(key in inputs_of(link) for link in links[writers[-1] + 1 :]):
            found[key] = writers[-1]
    if not found:
        return head
    return SafeSequential(Features(links[: max(found.values()) + 1], list(found)), head)


def feature_keys(network: nn.Module) -> list[Key]:
    """Lists the entries that :func:`with_features` has arranged to compute."""
    return flat_keys(*(x.out_keys for x in network.modules() if isinstance(x, Features)))


def method_owners(network: nn.Module) -> list[nn.Module]:
    """Lists the modules whose methods the network wraps, as in ``TensorDictModule(model.encode)``."""
    wrapped = (x.module for x in network.modules() if isinstance(x, TensorDictModule))
    owners = {id(x.__self__) for x in wrapped if inspect.ismethod(x)}
    return [module for module in outside_modules([network]) if id(module) in owners]
