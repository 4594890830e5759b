"""How a loss holds its networks: the names of their copies, and the tensordicts of their tensors."""

from collections.abc import Iterator

from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from torchrl_modules_ref._core.compat.live_params import EnsembleParams, LiveParams
from torchrl_modules_ref._core.compat.modules import own_tensors
from torchrl_modules_ref._core.twins.base import Twin
from torchrl_modules_ref._core.twins.kinds import Target
from torchrl_modules_ref.objectives.toolkit import Network
from torchrl_modules_ref.objectives.toolkit.features import method_owners


def target_of(network: Network) -> Target | None:
    twin = network.target.twin
    return twin if isinstance(twin, Target) else None


def children(name: str, network: Network) -> Iterator[tuple[str, nn.Module]]:
    """Yields the modules that hold a network's tensors, under their names in the state dict."""
    names = [name, *(f"{name}_{i}" for i in range(1, len(network.given)))]
    yield from zip(names, network.given, strict=True)
    outside = [owner for member in network.given for owner in method_owners(member)]
    if outside:
        yield f"{name}_outside", nn.ModuleList(dict.fromkeys(outside))
    if (target := target_of(network)) is not None:
        heads = [target.copy_of(member) for member in network.given]
        yield from zip((f"target_{name}" for name in names), heads, strict=True)
        if outside := _beyond(target, heads):
            yield f"target_{name}_outside", nn.ModuleList(outside)


def _beyond(twin: Twin, modules: list[nn.Module]) -> list[nn.Module]:
    """Lists the layers of a twin that have tensors, and are in none of the modules."""
    inside = {layer for module in modules for layer in module.modules()}
    return [pair.copy for pair in twin.pairs if pair.copy not in inside and own_tensors(pair.copy)]


def params(network: Network, of_target: bool) -> TensorDictBase:
    """Returns a network's live tensors. Those that its loss does not train are detached."""
    view, target = network.target if of_target else network, target_of(network)
    _ = view.modules
    borrowed = network.borrowed.ids()

    def shown(x: Tensor) -> Tensor:
        return x.detach() if (target is None if of_target else id(x) in borrowed) else x

    modules = map(target.copy_of, network.given) if of_target and target else network.given
    members = [LiveParams.of(TensorDict.from_module(module), shown) for module in modules]
    return EnsembleParams(*members) if network.is_ensemble else members[0]


def replace(name: str, network: Network, index: int, module: nn.Module) -> None:
    """Lets a module that was assigned to a loss take a member's place."""
    plain = not (network.is_ensemble or network.features or network.borrowed or target_of(network))
    if plain:
        vars(network).update(vars(Network(module, network.role)))
    elif network.features or set(module.parameters()) != set(network.given[index].parameters()):
        raise AttributeError(
            f"{name} has a target, further members or a shared trunk, which would stay those of the "
            "old network. Load the new weights into it, or build a new loss."
        )
    else:  # a wrapper, such as torch.compile's
        network.members[index] = network.given[index] = module
