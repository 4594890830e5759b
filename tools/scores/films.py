"""Short animations of trained agents, from the names that their scripts have left."""

import itertools

import torch
from PIL import Image, ImageDraw

from torchrl_modules_ref.envs import SerialEnv, set_exploration_type

SIZE, FRAMES, SEED = 240, 120, 3_000
POLICIES = "player", "planner", "policy", "actor"  # a script's is the first of these that it has


def save_film(names, path):
    policy = next(names[name] for name in POLICIES if name in names)
    make = _team if "group" in names else _simulator
    env, draw, seconds = make(names)
    skip = max(round(0.04 / seconds), 1)
    is_game = "atari_env" in names  # which is scored with its noise
    frames, count = [], itertools.count()

    def act(step):
        if next(count) % skip == 0:
            frames.append(draw())
        return policy(step)

    env.set_seed(SEED)
    with torch.no_grad(), set_exploration_type("random" if is_game else "deterministic"):
        env.rollout(FRAMES * skip * (3 if is_game else 1), act, break_when_any_done=False)
    timing = {"duration": round(1000 * seconds * skip), "loop": 0}
    frames[0].save(
        path, save_all=True, append_images=frames[1:], lossless=is_game, quality=35, **timing
    )


def _simulator(names):
    """Watches the first of the environments in which the script has scored its agent."""
    env = names["test_envs"] if "test_envs" in names else SerialEnv(1, names["make_env"])
    env.reset()
    simulator = env.unwrapped[0]
    simulator.render_mode = "rgb_array"
    is_game = hasattr(simulator, "ale")
    if hasattr(simulator, "mujoco_renderer"):  # whose default camera stays behind
        simulator.mujoco_renderer.camera_id = simulator.model.camera("track").id
        simulator.model.mat_texrepeat[:] /= 6  # larger tiles on the floor make a smaller file

    def draw():
        image = Image.fromarray(simulator.ale.getScreenRGB() if is_game else simulator.render())
        image.thumbnail((SIZE, SIZE), Image.Resampling.LANCZOS)
        return image

    return env, draw, 4 / 60 if is_game else 1 / simulator.metadata["render_fps"]


def _team(names):
    """VMAS draws only in a window, so this draws its robots and their goals."""
    env, scale = names["make_envs"](1), 3 * SIZE / 2.6

    def draw():
        pen = ImageDraw.Draw(image := Image.new("RGB", (3 * SIZE, 3 * SIZE), "white"))
        for agent, colour in zip(env.agents, ("#1f77b4", "#ff7f0e", "#2ca02c"), strict=True):
            goal, place = ((scale * (x.state.pos[0] + 1.3)).tolist() for x in (agent.goal, agent))
            pen.circle(goal, scale * agent.shape.radius, outline=colour, width=6)
            pen.circle(place, scale * agent.shape.radius, fill=colour)
        return image.reduce(3)

    return env, draw, env.world.dt / 2
