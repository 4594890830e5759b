"""Atari games, as the papers play them."""

from typing import Any

from torchrl_modules_ref._core.checks import check_positive_int
from torchrl_modules_ref._core.extras import import_extra
from torchrl_modules_ref.data.tensor_specs.base import Device
from torchrl_modules_ref.envs.common import TransformedEnv
from torchrl_modules_ref.envs.compose import Compose
from torchrl_modules_ref.envs.libs.gym import GymWrapper, is_atari
from torchrl_modules_ref.envs.transforms.elementwise import SignTransform
from torchrl_modules_ref.envs.transforms.keys import RenameTransform
from torchrl_modules_ref.envs.transforms.returns import RewardSum

__doctest_requires__ = {"atari_env": ["gymnasium", "ale_py", "cv2"]}


def atari_env(
    name: str,
    *,
    frames: int = 4,
    frame_skip: int = 4,
    noop_max: int = 30,
    screen_size: int = 84,
    clip_rewards: bool = True,
    device: Device | None = None,
    **options: Any,
) -> TransformedEnv:
    """Makes an Atari game with the preprocessing of DQN, for which it needs the extra ``atari``.

    As in `Mnih et al., 2015 <https://doi.org/10.1038/nature14236>`__, a game begins with a random
    number of idle frames, and each action is repeated. A frame is the brighter of the last two
    screens, since objects flicker, in gray and shrunk. Gymnasium's wrappers do this work.

    An episode is a whole game. To end returns where a life ends, append an
    :class:`EndOfLifeTransform`. :class:`~torchrl_modules_ref.data.LazyFrameStorage` keeps the steps
    in an eighth of their memory.

    Args:
        name: The registered name. ``"ALE/Pong-v5"`` repeats the last action at random, on a quarter
            of the screens, and ``"PongNoFrameskip-v4"`` never does.
        frames: How many frames an observation stacks.
        frame_skip: How many screens an action lasts. It replaces the skip of the name.
        noop_max: The most idle screens at the start.
        screen_size: The height and the width of a frame.
        clip_rewards: Whether to keep only the sign of each reward.
        device: The device of the tensordicts.
        **options: Arguments of ``gymnasium.make``, such as ``full_action_space``.

    Keys:
        Reads ``"action"``, an index. Writes ``"pixels"`` (``uint8``, ``[frames, size, size]``, oldest
        first), and the game's own score so far as ``"episode_reward"``.

    Examples:
        >>> from torchrl_modules_ref.envs import atari_env
        >>> steps = atari_env("ALE/Pong-v5").rollout(2)
        >>> steps["pixels"].shape, steps["pixels"].dtype
        (torch.Size([2, 4, 84, 84]), torch.uint8)
        >>> steps["next", "pixels"][:, :3].equal(steps["pixels"][:, 1:])
        True
    """
    gymnasium, *_ = (import_extra(x, "atari", "atari_env") for x in ("gymnasium", "ale_py", "cv2"))
    if not is_atari(gymnasium, name):
        raise ValueError(f"Gymnasium has no Atari game {name!r}. Give a name like 'ALE/Pong-v5'.")
    if "frameskip" in options:
        raise TypeError("atari_env skips the frames itself. Pass frame_skip, and not frameskip.")
    game = gymnasium.wrappers.AtariPreprocessing(
        gymnasium.make(name, frameskip=1, **options),
        noop_max=noop_max,
        frame_skip=check_positive_int("frame_skip", frame_skip),
        screen_size=check_positive_int("screen_size", screen_size),
    )
    game = gymnasium.wrappers.FrameStackObservation(game, check_positive_int("frames", frames))
    transforms = Compose(RenameTransform(["observation"], ["pixels"]), RewardSum())
    if clip_rewards:
        transforms.append(SignTransform(["reward"]))
    base = GymWrapper(game, categorical_action_encoding=True, device=device)
    return TransformedEnv(base, transforms)
