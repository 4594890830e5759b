"""Dresses the plain networks and batches as a user would for our losses."""

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import distributions, nn

from tests.objectives.naive.plain import ACTION, BATCH, CHOICES, HIGH, LOW, WIDTH, Gaussian
from torchrl_modules_ref import data, modules

UNIT = data.Bounded(-1, 1, (ACTION,))


class FromGroup(nn.Module):
    """Takes the action out of a nested tensordict."""

    def __init__(self, critic):
        super().__init__()
        self.critic = critic

    def forward(self, state, group):
        return self.critic(state, group["action"])


class Wrapper:
    def __init__(self, recipe, model):
        self.recipe, self.model, self.trunks = recipe, model, {}
        self.observation, self.action, self.hidden = map(
            self.key, ["observation", "action", "hidden"]
        )
        self.spec = data.Bounded(LOW, HIGH, (ACTION,), dtype=torch.float64)
        self.shared = {"separate_losses": recipe.separate_losses}

    def key(self, name):
        return name if self.recipe.keys == "flat" else ("agents", name)

    def module(self, net, out_keys, reads_action=False, is_critic=False):
        sharing, grouped = self.recipe.sharing, reads_action and self.recipe.keys == "group"
        part, source = (net, self.observation) if sharing == "separate" else (net.head, self.hidden)
        in_keys = [source, "agents" if grouped else self.action][: 1 + reads_action]
        head = TensorDictModule(FromGroup(part) if grouped else part, in_keys, out_keys)
        if sharing == "separate" or (sharing == "head" and is_critic):
            return head
        encode = net.trunk.forward if sharing == "method" else net.trunk
        trunk = TensorDictModule(encode, [self.observation], [self.hidden])
        return TensorDictSequential(self.trunks.setdefault(net.trunk, trunk), head)

    def probabilistic(self, names, kind, spec):
        keys = {name: self.key(name) for name in names}
        network = self.module(self.model.actor, list(keys.values()))
        return modules.ProbabilisticActor(
            network, keys, [self.action], spec=spec, distribution_class=kind
        )

    def gaussian(self):
        kind, spec = (modules.TanhNormal, UNIT) if self.recipe.random else (Gaussian, self.spec)
        return self.probabilistic(["loc", "scale"], kind, spec)

    def categorical(self):
        return self.probabilistic(["logits"], distributions.Categorical, data.Categorical(CHOICES))

    def deterministic(self):
        return self.module(self.model.actor, [self.action])

    def greedy(self, net):
        keys = [self.action, self.key("action_value"), self.key("chosen_action_value")]
        choice = modules.QValueModule("categorical", keys[1], out_keys=keys)
        return modules.SafeSequential(self.module(net, keys[1:2]), choice)

    def critic(self, net, key="state_action_value", reads_action=True):
        return self.module(net, [key], reads_action, is_critic=True)

    def critics(self, *how):
        members = [self.critic(net, *how) for net in self.model.critics]
        return members if self.recipe.listed else members[0]

    def value(self):
        return self.critic(self.model.value, "state_value", False)

    def steps(self, b):
        later = {"reward": b.r, "done": b.done, "terminated": b.terminated}
        columns = {("next", name): x for name, x in later.items()}
        columns |= {"advantage": b.advantage, "value_target": b.value_target}
        columns |= {"state_value": b.old_value}
        entries = {key: x.unsqueeze(-1) for key, x in columns.items()}
        entries |= {self.observation: b.s, ("next", self.observation): b.s2, self.action: b.a}
        entries |= {self.key("loc"): b.old_loc, self.key("scale"): b.old_scale}
        entries |= {self.key("action_log_prob"): b.old_log_prob}
        if self.recipe.sharing != "separate":  # as a collector stores them, from older weights
            stale = torch.randn(2, *BATCH, WIDTH)
            entries |= {self.hidden: stale[0], ("next", self.hidden): stale[1]}
        extras = {
            "mask": {("collector", "mask"): b.mask},
            "weight": {"priority_weight": b.weight},
            "n_step": {"steps_to_next_obs": b.steps},
        }
        for trait, extra in extras.items():
            entries |= extra if getattr(self.recipe, trait) else {}
        return TensorDict(entries, BATCH).clone()
