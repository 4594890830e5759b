"""Networks, policies, critics and exploration."""

from torchrl_modules_ref.modules.exploration.epsilon_greedy import EGreedyModule
from torchrl_modules_ref.modules.networks.mlp import MLP
from torchrl_modules_ref.modules.policies.q_value import QValueActor, QValueModule
from torchrl_modules_ref.modules.policies.value_operator import ValueOperator

__all__ = ["MLP", "EGreedyModule", "QValueActor", "QValueModule", "ValueOperator"]
