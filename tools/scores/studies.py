"""The full runs: which script, with what options and seeds, and what it is compared with."""

from typing import NamedTuple


class Reference(NamedTuple):
    label: str
    score: float
    deviation: float = 0


class Study(NamedTuple):
    script: str
    task: str  # studies of one page and one task share a plot
    label: str
    seeds: int
    goal: float | None = None  # the least that the median of the seeds may be
    reference: Reference | None = None
    options: tuple[str, ...] = ()
    measure: str = "return"
    unit: str = "environment steps"
    baseline: tuple[str, str] | None = None  # a label, and which of the script's figures it has
    filmed: bool = True
    page: str | None = None  # the gallery's page that shows it, if that is not its script's

    @property
    def shown_on(self):
        return self.page or self.script


def zoo(score):
    return Reference("RL Baselines3 Zoo", score)


def mujoco(task, score, deviation):
    reference, options = Reference("CleanRL", score, deviation), (f"--env={task}",)
    return Study("ppo_mujoco", task, "PPO", 3, score - deviation, reference, options)


def team(label):
    how = {"options": (f"--algorithm={label.lower()}",), "measure": "all arrive, %"}
    return Study("mappo_navigation", "navigation", label, 3, 90, filmed=label == "MAPPO", **how)


def offline(label, algorithm):
    how = {"options": (f"--algorithm={algorithm}",), "unit": "updates", "filmed": label == "IQL"}
    how["baseline"] = "the dataset", "Mean return, behaviour"
    return Study("offline_minari", "Pendulum-v1, offline", label, 3, **how)


SMALL = {
    "ppo_cartpole": Study("ppo_cartpole", "CartPole-v1", "PPO", 5, 475, zoo(500)),
    "dqn_cartpole": Study("dqn_cartpole", "CartPole-v1", "DQN", 5, 475, zoo(500)),
    "sac_pendulum": Study("sac_pendulum", "Pendulum-v1", "SAC", 5, -157 - 15, zoo(-157)),
    "td3_pendulum": Study("td3_pendulum", "Pendulum-v1", "TD3", 5, -152 - 15, zoo(-152)),
}
RESEARCH = {
    "ppo_hopper_v4": mujoco("Hopper-v4", 2383, 272),
    "ppo_halfcheetah": mujoco("HalfCheetah-v4", 1443, 46),
    "sac_halfcheetah": Study("sac_halfcheetah", "HalfCheetah-v4", "SAC", 2),
    "sb3_sac_halfcheetah": Study(
        "sb3_sac_halfcheetah",
        "HalfCheetah-v4",
        "SB3's SAC",
        2,
        filmed=False,
        page="sac_halfcheetah",
    ),
    "rainbow_acrobot": Study("rainbow_acrobot", "Acrobot-v1", "Rainbow", 3, -77 * 1.1, zoo(-77)),
    "ppo_pong": Study("ppo_pong", "Pong", "PPO", 1, -10),
    "dqn_pong": Study("dqn_pong", "Pong", "DQN", 1),
    "ppo_text": Study(
        "ppo_text",
        "distilgpt2",
        "PPO",
        1,
        measure="reward",
        unit="replies",
        baseline=("untrained", "Reward, untrained"),
        filmed=False,
    ),
    "mappo": team("MAPPO"),
    "ippo": team("IPPO"),
    "iql": offline("IQL", "iql"),
    "td3_bc": offline("TD3+BC", "td3_bc"),
    "cloning": offline("Cloning", "bc"),
}
WORLDS = {
    "dreamer_v3_cartpole": Study("dreamer_v3_cartpole", "CartPole-v1", "DreamerV3", 3, 450),
    "td_mpc2_pendulum": Study("td_mpc2_pendulum", "Pendulum-v1", "TD-MPC2", 3, -200),
    "pilco_swing_up": Study(
        "pilco_swing_up", "a swing-up", "PILCO", 3, 90, measure="successes, %", filmed=False
    ),
    "dreamer_pendulum": Study("dreamer_pendulum", "Pendulum-v1", "Dreamer", 1, -400, filmed=False),
}
STUDIES = SMALL | RESEARCH | WORLDS
