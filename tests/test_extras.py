"""With no extra installed, the package imports, and each optional feature names its extra."""

import subprocess
import sys
import tomllib
from pathlib import Path

OPTIONAL = (
    "ale_py chess dm_control docutils gymnasium matplotlib ray scipy sphinx torchrl transformers"
    " av minari onnx onnxruntime onnxscript tensorboard wandb"
)
FEATURES = {
    "envs.GymEnv('CartPole-v1')": "gym",
    "envs.GymWrapper(object())": "gym",
    "envs.atari_env('ALE/Pong-v5')": "atari",
    "envs.ChessEnv()": "chess",
    "envs.DMControlEnv('cheetah', 'run')": "dm-control",
    "envs.Tokenizer(['x'], ['y'], tokenizer='a-name')": "transformers",
    "distributed.RayCollector(envs.PendulumEnv, frames_per_batch=1)": "ray",
    "datasets.MinariExperienceReplay('a-v0', 1, download=False)": "minari",
    "modules.export_onnx_policy(None, 'a', None)": "onnx",
    "record.TensorboardLogger('a')": "tensorboard",
    "record.WandbLogger('a', offline=True)": "wandb",
    "record.frames.to_mp4(None, 30)": "video",
    "bench.plot_rows([], '')": "gallery",
}
SCRIPT = f"""
import sys
from importlib.machinery import PathFinder
find, hidden = PathFinder.find_spec, {OPTIONAL!r}.split()
PathFinder.find_spec = lambda name, *rest: None if name in hidden else find(name, *rest)
from torchrl_modules_ref import bench, envs, modules, record
from torchrl_modules_ref.data import datasets
from torchrl_modules_ref.collectors import distributed
from torchrl_modules_ref.verify import command, discovery
list(discovery.modules())
for feature in sys.argv[1:]:
    try:
        eval(feature)
    except ModuleNotFoundError as error:
        print(str(error).split()[-1])
"""


def test_each_feature_names_its_extra():
    out = subprocess.check_output([sys.executable, "-c", SCRIPT, *FEATURES], text=True)
    assert out.split() == [f'".[{extra}]"' for extra in FEATURES.values()]


def test_the_tutorial_lists_every_extra():
    root = Path(__file__).parents[1]
    project = tomllib.loads((root / "pyproject.toml").read_text("utf-8"))["project"]
    table = (
        (root / "docs" / "tutorial.md").read_text("utf-8").split("| Extra |")[1].split("\n\n")[0]
    )
    listed = {name for row in table.splitlines() for name in row.split("|")[1].split("`")[1::2]}
    assert listed == project["optional-dependencies"].keys()
