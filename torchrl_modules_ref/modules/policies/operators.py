"""A policy and a critic in one module, with or without a shared trunk."""

from typing import Protocol

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from torchrl_modules_ref.modules.policies.probabilistic import ProbabilisticActor, sequence_of
from torchrl_modules_ref.modules.policies.safe import SafeModule, SafeSequential
from torchrl_modules_ref.modules.policies.value_operator import ValueOperator


class _Heads(SafeSequential):
    def get_policy_head(self) -> TensorDictModuleBase:
        """Returns the policy without any trunk."""
        return self.module[-2]

    def get_value_head(self) -> TensorDictModuleBase:
        """Returns the critic without any trunk."""
        return self.module[-1]


class ActorCriticWrapper(_Heads):
    """A policy and a critic that share nothing, called one after the other.

    .. code-block:: text

        observation ─┬─ policy ── action
                     └─ critic ── state_value

    Args:
        policy_operator: The policy.
        value_operator: The critic.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.modules import Actor, ActorCriticWrapper, ValueOperator
        >>> both = ActorCriticWrapper(Actor(torch.neg), ValueOperator(torch.square))
        >>> data = both(TensorDict(observation=[3.0]))
        >>> data["action"], data["state_value"]
        (tensor([-3.]), tensor([9.]))
    """

    def __init__(
        self, policy_operator: TensorDictModuleBase, value_operator: TensorDictModuleBase
    ) -> None:
        super().__init__(policy_operator, value_operator)

    def get_policy_operator(self) -> TensorDictModuleBase:
        """Returns the policy."""
        return self.get_policy_head()

    def get_value_operator(self) -> TensorDictModuleBase:
        """Returns the critic."""
        return self.get_value_head()


class ActorValueOperator(_Heads):
    """A policy and a state-value critic on one trunk.

    .. code-block:: text

        observation ── trunk ── hidden ─┬─ policy head ── action
                                        └─ value head ─── state_value

    Args:
        common_operator: The trunk.
        policy_operator: The policy's head.
        value_operator: The critic's head.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.modules import Actor, ActorValueOperator, SafeModule, ValueOperator
        >>> both = ActorValueOperator(
        ...     SafeModule(torch.sqrt, ["observation"], ["hidden"]),
        ...     Actor(torch.neg, ["hidden"]),
        ...     ValueOperator(torch.reciprocal, ["hidden"]),
        ... )
        >>> data = TensorDict(observation=[4.0])
        >>> both.get_policy_operator()(data)["action"], both.get_value_operator()(data)["state_value"]
        (tensor([-2.]), tensor([0.5000]))
    """

    def __init__(
        self,
        common_operator: TensorDictModuleBase,
        policy_operator: TensorDictModuleBase,
        value_operator: TensorDictModuleBase,
    ) -> None:
        super().__init__(common_operator, policy_operator, value_operator)

    def get_policy_operator(self) -> TensorDictModuleBase:
        """Returns the trunk and the policy's head, which share their weights with this module."""
        return sequence_of(self.module[0], self.get_policy_head())

    def get_value_operator(self) -> TensorDictModuleBase:
        """Returns the trunk and the critic's head, which share their weights with this module."""
        return SafeSequential(self.module[0], self.get_value_head())


class ActorCriticOperator(ActorValueOperator):
    """A policy on a trunk, and a critic of its action on the same trunk.

    .. code-block:: text

        observation ── trunk ── hidden ─┬─ policy head ── action ─┐
                                        └─────────────────────────┴─ critic ── state_action_value

    Args:
        common_operator: The trunk.
        policy_operator: The policy's head.
        value_operator: The critic's head, which reads the action.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.modules import Actor, ActorCriticOperator, SafeModule, ValueOperator
        >>> both = ActorCriticOperator(
        ...     SafeModule(torch.sqrt, ["observation"], ["hidden"]),
        ...     Actor(torch.neg, ["hidden"]),
        ...     ValueOperator(torch.mul, ["hidden", "action"]),
        ... )
        >>> both(TensorDict(observation=[9.0]))["state_action_value"]
        tensor([-9.])
    """

    def __init__(
        self,
        common_operator: TensorDictModuleBase,
        policy_operator: TensorDictModuleBase,
        value_operator: TensorDictModuleBase,
    ) -> None:
        if value_operator.out_keys[0] == "state_value":
            raise ValueError(
                "The critic writes 'state_value'. Have it read the action and write "
                "'state_action_value', or use ActorValueOperator."
            )
        super().__init__(common_operator, policy_operator, value_operator)

    def get_critic_operator(self) -> TensorDictModuleBase:
        """Returns the whole module, which values the policy's own action."""
        return self

    def get_value_operator(self) -> TensorDictModuleBase:
        """Refuses, because this critic values actions and not states."""
        raise RuntimeError(
            "This critic values actions. Use get_critic_operator() or get_value_head()."
        )


class _LanguageModel(Protocol):
    @property
    def base_model(self) -> nn.Module: ...

    def get_output_embeddings(self) -> nn.Linear | None: ...


class LMHeadActorValueOperator(ActorValueOperator):
    """A causal language model as a policy over the next token, with a new linear value head.

    Both heads read the hidden state of the last token that is not padding, on either side.

    Args:
        base_model: A Hugging Face causal language model. Its weights are shared, not copied.

    Keys:
        Reads ``"input_ids"`` and ``"attention_mask"``, ``[*batch, length]``. Writes ``"x"``
        (``[*batch, width]``), ``"logits"``, ``"action"`` and ``"action_log_prob"`` (``[*batch]``), and
        ``"state_value"`` (``[*batch, 1]``).

    Examples:
        A model with a head of zeros gives each of its 4 tokens the same chance.

        >>> import torch
        >>> from tensordict import TensorDict
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> from torchrl_modules_ref.modules import LMHeadActorValueOperator
        >>> sizes = {"vocab_size": 4, "n_embd": 8, "n_layer": 1, "n_head": 1}
        >>> model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
        >>> _ = torch.nn.init.zeros_(model.lm_head.weight)
        >>> data = TensorDict(input_ids=[[1, 2, 3]], attention_mask=[[1, 1, 1]], batch_size=[1])
        >>> data = LMHeadActorValueOperator(model)(data)
        >>> data["action_log_prob"].exp().tolist(), data["state_value"].shape
        ([0.25], torch.Size([1, 1]))
    """

    def __init__(self, base_model: _LanguageModel) -> None:
        head = getattr(base_model, "get_output_embeddings", lambda: None)()
        if head is None:
            raise TypeError(
                "base_model must be a language model with a head, such as GPT2LMHeadModel."
            )
        like = {"device": head.weight.device, "dtype": head.weight.dtype}
        super().__init__(
            SafeModule(_LastToken(base_model.base_model), ["input_ids", "attention_mask"], ["x"]),
            ProbabilisticActor(
                SafeModule(head, ["x"], ["logits"]),
                ["logits"],
                distribution_class=torch.distributions.Categorical,
                return_log_prob=True,
            ),
            ValueOperator(nn.Linear(head.in_features, 1, bias=False, **like), ["x"]),
        )


class _LastToken(nn.Module):
    def __init__(self, transformer: nn.Module) -> None:
        super().__init__()
        self.transformer = transformer

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        batch, length = ids.shape[:-1], ids.shape[-1]
        mask = mask.reshape(-1, length).long()
        positions = (mask.cumsum(-1) - 1).clamp(min=0)
        hidden = self.transformer(
            ids.reshape(-1, length), attention_mask=mask, position_ids=positions, use_cache=False
        )[0]
        last = positions.add(mask).argmax(-1)
        return hidden.take_along_dim(last[:, None, None], 1).reshape(*batch, -1)


__doctest_requires__ = {"LMHeadActorValueOperator": ["transformers"]}
