"""The base class of the losses."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchrl_modules_ref._core.checks import check_layout_version, check_positive_int
from torchrl_modules_ref._core.keys import Keys, renamed
from torchrl_modules_ref._core.modes import ExplorationType
from torchrl_modules_ref.objectives._calls import hooked
from torchrl_modules_ref.objectives._copies import (
    EnsembleParams,
    fill_lazy,
    fresh_copy,
    frozen_copies,
)
from torchrl_modules_ref.objectives._steps import StepMethods
from torchrl_modules_ref.objectives._trunks import shared_trunks
from torchrl_modules_ref.objectives.value.base import ValueEstimatorBase
from torchrl_modules_ref.objectives.value.choice import (
    ESTIMATORS,
    ValueEstimators,
    default_value_kwargs,
)


class LossModule(StepMethods):
    """The base class of the losses: a tensordict goes in, and a tensordict of losses comes out.

    A subclass's ``forward``, and its public methods named ``*_loss`` or ``loss_*``, run with
    exploration off and recurrent mode on, in the calling thread only. Each definition is wrapped
    once, when its class is made. :doc:`/guides/losses` shows how to write a subclass.

    Attributes:
        default_keys: The keys that :meth:`set_keys` can change, as the fields of a dataclass.
        tensor_keys: The keys in use.
        deterministic_sampling_mode: The exploration type in force during a call.
        loss_mask_key: The key of a mask that is false for padding. ``"auto"`` uses
            ``("collector", "mask")`` and ``"shifted_valid"`` where present, and ``None`` no mask.

    Examples:
        The target is a frozen copy, so it stays at 3 when the network moves to 5.

        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.envs import exploration_type
        >>> from torchrl_modules_ref.objectives import LossModule
        >>> class Drift(LossModule):
        ...     def __init__(self, network):
        ...         super().__init__()
        ...         self.convert_to_functional(network, "net", create_target_params=True)
        ...
        ...     def forward(self, data):
        ...         print(exploration_type())
        ...         return TensorDict(loss=(self.net(data["x"]) - self.target_net(data["x"])) ** 2)
        >>> network = torch.nn.Linear(1, 1, bias=False)
        >>> network.weight.data = torch.tensor([[3.0]])
        >>> loss = Drift(network)
        >>> network.weight.data += 2
        >>> loss(TensorDict(x=torch.ones(1)))["loss"].item()
        deterministic
        4.0

        A state dict has both.

        >>> resumed = Drift(torch.nn.Linear(1, 1, bias=False))
        >>> _ = resumed.load_state_dict(loss.state_dict())
        >>> resumed.net_params["weight"].item(), resumed.target_net_params["weight"]
        (5.0, tensor([[3.]]))
    """

    default_keys: ClassVar[Any] = Keys()
    default_value_estimator: ClassVar[ValueEstimators] = ValueEstimators.TD0
    SUPPORTED_VALUE_ESTIMATORS: ClassVar[tuple[ValueEstimators, ...]] = tuple(ESTIMATORS)
    deterministic_sampling_mode = ExplorationType.DETERMINISTIC
    _estimated_network = "value_network"  # the critic that the estimator gets
    _version = 1  # of the state dict's layout

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "_AcceptedKeys" in vars(cls) and "default_keys" not in vars(cls):
            cls.default_keys = vars(cls)["_AcceptedKeys"]
        # A mixin that is not a loss brings definitions that nobody has wrapped yet.
        mixins = [base for base in cls.__bases__ if not issubclass(base, LossModule)]
        for name in {*vars(cls), *(name for mixin in mixins for name in dir(mixin))}:
            is_part = name.startswith("loss_") or (name.endswith("_loss") and name[0] != "_")
            if name == "forward" or is_part:
                method = inspect.getattr_static(cls, name)
                if inspect.isfunction(method) and not hasattr(method, "_hooked"):
                    setattr(cls, name, hooked(method))

    def __init__(self) -> None:
        super().__init__()
        self.tensor_keys = self._default_keys()
        # For each network: the attributes that hold its members, and the keys of its shared weights.
        self._members: dict[str, list[str]] = {}
        self._ensembles: set[str] = set()
        self._borrowed: dict[str, list[str]] = {}
        self._trunks: list[nn.Module] = []
        self._targets_are_new = True

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Computes the loss's terms. Those to minimise have names that start with ``"loss"``."""
        raise NotImplementedError(f"{type(self).__name__} must implement forward().")

    def set_keys(self, **kwargs: NestedKey | None) -> None:
        """Changes the keys that the loss and its value estimator read and write.

        Args:
            **kwargs: A key for each role in ``default_keys``. ``None`` restores the default.
        """
        self.tensor_keys = renamed(self.tensor_keys, self._default_keys(), kwargs, self)
        self._forward_value_estimator_keys()

    @property
    def value_estimator(self) -> Any:
        """The estimator of the value targets. The default one is made on first use."""
        if self._modules.get("_value_estimator") is None:
            self.make_value_estimator(self.default_value_estimator)
        return self._modules["_value_estimator"]

    def make_value_estimator(
        self, value_type: ValueEstimators | ValueEstimatorBase | None = None, **hyperparams: Any
    ) -> Self:
        """Chooses how value targets are computed, and with which γ and λ.

        Args:
            value_type: A kind of estimator, or a ready one. Defaults to the loss's usual kind.
            **hyperparams: Arguments of the estimator, over those of :func:`default_value_kwargs`.
        """
        value_type = self.default_value_estimator if value_type is None else value_type
        if isinstance(value_type, ValueEstimatorBase):
            if hyperparams:
                raise TypeError(f"A ready estimator takes no arguments, got {list(hyperparams)}.")
            estimator = value_type
        elif value_type in self.SUPPORTED_VALUE_ESTIMATORS:
            defaults: dict[str, Any] = default_value_kwargs(value_type) | {
                "value_network": self._modules.get(self._estimated_network),
                "device": self._device(),
            }
            estimator = ESTIMATORS[value_type](**defaults | hyperparams)
        else:
            supported = ", ".join(map(str, self.SUPPORTED_VALUE_ESTIMATORS))
            raise NotImplementedError(f"{type(self).__name__} takes {supported}, not {value_type}.")
        self._value_estimator, self.value_type = estimator, value_type
        self._forward_value_estimator_keys()
        return self

    def convert_to_functional(
        self,
        module: nn.Module | Sequence[nn.Module],
        module_name: str,
        expand_dim: int | None = None,
        create_target_params: bool = False,
        compare_against: Iterable[Tensor] | None = None,
    ) -> None:
        """Registers a network, and with it a target and an ensemble if asked.

        The network itself becomes ``self.<name>``, and its frozen copy ``self.target_<name>``.
        ``self.<name>_params`` and ``self.target_<name>_params`` are tensordicts of their live
        tensors. Without a target, the latter holds the network's own weights, detached.

        Args:
            module: The network, or a list with the members of an ensemble.
            module_name: The name of its attribute.
            expand_dim: The size of an ensemble. The first member is ``module``, and the others are
                re-initialised copies, which share what it shares with the networks registered before.
                The tensordicts then have this batch size.
            create_target_params: Whether to keep a target, for a :class:`TargetNetUpdater`.
            compare_against: Parameters that belong to another network, such as a shared trunk.
                The members share them, and ``self.<name>_params`` holds them detached.
        """
        if module_name in self._members:
            raise ValueError(f"{module_name!r} is registered already. Choose another module_name.")
        members: list[Any] = list(module) if isinstance(module, list | tuple) else [module]
        if not members or not all(isinstance(member, nn.Module) for member in members):
            raise TypeError(
                f"{module_name} must be an nn.Module or a list of them, got {module!r}."
            )
        shared = {id(p) for p in (() if compare_against is None else compare_against)}
        if isinstance(module, list | tuple):
            if expand_dim not in (None, len(members)):
                raise ValueError(
                    f"expand_dim={expand_dim}, but {len(members)} networks were given."
                )
        elif expand_dim is not None:
            size = check_positive_int("expand_dim", expand_dim)
            kept = shared | {id(p) for p in self.parameters()}
            members += [fresh_copy(members[0], kept) for _ in range(size - 1)]
        if expand_dim is not None or isinstance(module, list | tuple):
            self._ensembles.add(module_name)

        names = [module_name, *(f"{module_name}_{i}" for i in range(1, len(members)))]
        self._members[module_name] = names
        weights = members[0].named_parameters(remove_duplicate=False)
        self._borrowed[module_name] = [k for k, p in weights if id(p) in shared]
        for name, member in zip(names, members, strict=True):
            setattr(self, name, member)
        if create_target_params:
            for name, target in zip(names, frozen_copies(members), strict=True):
                self.add_module(f"target_{name}", target)
        self._trunks = shared_trunks(list(self.children()))

    def register_coeff_buffer(
        self,
        name: str,
        value: float | Tensor,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Registers a coefficient that is saved with the loss, and can be scheduled.

        Assigning a number to the attribute fills the buffer, so compiled code sees the new value.

        Args:
            name: The name of its attribute.
            value: Its first value.
            device: Where to keep it.
            dtype: Its dtype, which casting the loss does not change. Defaults to float64. Use
                float32 if ``forward`` changes it: ``torch.compile`` drops writes to a float64 scalar.
        """
        self._register_coefficient(name, value, device, dtype)

    def __getattr__(self, name: str) -> Any:
        if name.endswith("_params"):
            networks, stem = self.__dict__.get("_members", ()), name.removesuffix("_params")
            if stem in networks:
                return self._params(stem, target=False)
            if stem.removeprefix("target_") in networks:
                return self._params(stem.removeprefix("target_"), target=True)
        return super().__getattr__(name)

    def _params(self, network: str, target: bool) -> TensorDictBase:
        members = []
        for name in self._members[network]:
            params = TensorDict.from_module(self._target(name) if target else self._modules[name])
            if target and f"target_{name}" in self._modules:
                fill_lazy(getattr(self, name), self._target(name))
            elif target:
                params = params.detach()
            else:
                for key in (tuple(name.split(".")) for name in self._borrowed[network]):
                    params.set(key, params.get(key).detach())
            members.append(params)
        return EnsembleParams(*members) if network in self._ensembles else members[0]

    def _target(self, name: str) -> Any:
        """Returns the target of a network, in the same training mode, or else the network."""
        network: Any = self._modules[name]
        target = self._modules.get(f"target_{name}")
        if target is None:
            return network
        return target if target.training == network.training else target.train(network.training)

    def _target_pairs(self) -> list[tuple[Any, Any]]:
        return [
            (self._modules[name], self._modules[f"target_{name}"])
            for names in self._members.values()
            for name in names
            if f"target_{name}" in self._modules
        ]

    def _default_keys(self) -> Keys:
        defaults = self.default_keys
        return Keys(**vars(defaults() if isinstance(defaults, type) else defaults))

    def _forward_value_estimator_keys(self, **kwargs: Any) -> None:
        estimator: Any = self._modules.get("_value_estimator")
        if estimator is not None:
            roles = vars(estimator.tensor_keys)
            estimator.set_keys(**{r: k for r, k in vars(self.tensor_keys).items() if r in roles})

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        for source, target in self._target_pairs():
            fill_lazy(source, target)
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        roots = tuple(f"{prefix}{network}_params." for network in self._members)
        if not any(key.startswith(roots) for key in state):  # TorchRL's versions are its own
            check_layout_version(self, metadata)
        # TorchRL keeps weights under "<name>_params", with an ensemble's members stacked.
        for network, names in self._members.items():
            for role in ("", "target_"):
                theirs = f"{prefix}{role}{network}_params."
                for key in [key for key in state if key.startswith(theirs)]:
                    value = state.pop(key)
                    parts = value.unbind() if network in self._ensembles else [value]
                    for i, part in enumerate(parts):
                        name = names[i] if i < len(names) else f"{network}_{i}"
                        state[f"{prefix}{role}{name}.{key.removeprefix(theirs)}"] = part
        self._check_shared_weights(state, prefix)
        for name in self._coefficients:  # TorchRL saves only some of them
            state.setdefault(prefix + name, self._buffers[name])
        # The default estimator is made on first use, so either side may lack it.
        saved = f"{prefix}_value_estimator."
        if any(key.startswith(saved) for key in state):
            _ = self.value_estimator
        elif (estimator := self._modules.get("_value_estimator")) is not None:
            state.update(estimator.state_dict(prefix=saved))
        if any(key.startswith(f"{prefix}target_") for key in state):
            self._targets_are_new = False
        super()._load_from_state_dict(state, prefix, metadata, *args)

    def _check_shared_weights(self, state: dict[str, Any], prefix: str) -> None:
        first: dict[int, str] = {}
        for name, weight in self.named_parameters(remove_duplicate=False):
            if (saved := state.get(prefix + name)) is None or is_lazy(saved) or saved.is_meta:
                continue
            other = first.setdefault(id(weight), name)
            twin = state[prefix + other]
            if other != name and not torch.equal(saved.nan_to_num(), twin.nan_to_num()):
                raise RuntimeError(
                    f"{other!r} and {name!r} are one shared weight here, but differ in the state "
                    "dict. TorchRL gives each critic of an ensemble its own copy of a shared trunk. "
                    "To load such a state, build the critic on a copy of the trunk."
                )
