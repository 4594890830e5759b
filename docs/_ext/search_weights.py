"""Records what each page is about, for ``_static/ranking.js``.

Sphinx's index says only whether a page has a word, so a passing mention would rank with a guide.
"""

import json
import math
from collections import Counter
from pathlib import Path

from docutils import nodes
from sphinx import addnodes
from sphinx.search.en import SearchEnglish
from sphinx.util import logging

logger = logging.getLogger(__name__)
ENGLISH = SearchEnglish({})

# What readers call a page's subject, where its title has other words.
KEYWORDS = {
    "tutorial": "tutorial install installation quickstart getting started",
    "coming_from_torchrl": "migrate migration port compatibility absent missing",
    "performance": "speed fast",
    "guides/custom_losses": "custom",
    "guides/devices": "GPU CUDA MPS",
    "guides/environments": "custom env gym gymnasium parallel",
    "guides/multi_agent_environments": "VMAS PettingZoo",
    "guides/logging": "logger CSV TensorBoard wandb record render",
    "guides/replay": "experience prioritized",
    "guides/returns": "GAE",
    "guides/updates": "compile graph",
    "guides/losses/on_policy": "PPO A2C REINFORCE",
    "guides/losses/value_based": "DQN C51",
    "guides/losses/maximum_entropy": "SAC TQC REDQ CrossQ",
    "guides/losses/deterministic": "DDPG TD3",
    "guides/losses/offline": "RL CQL IQL",
    "guides/losses/imitation": "learning behavior behaviour cloning GAIL",
    "guides/losses/multi_agent": "QMIX MARL",
    "gallery/training/dqn_pong": "Atari",
    "gallery/training/ppo_pong": "Atari",
    "gallery/training/ppo_text": "RLHF LLM",
    "gallery/training/resume": "checkpoint save load",
    "gallery/training/recurrent_memory": "RNN recurrent",
}


def weigh(app, tree):
    """Gives each word of a page a weight up to 10, which a word of its title has."""
    name, title = app.env.docname, tree.next_node(nodes.title)
    if name.startswith("api/generated/"):
        description = tree.next_node(addnodes.desc_content)
        summary = description and description.next_node(nodes.paragraph)
        weights = dict.fromkeys(_words([summary] if summary else []), 5)
    else:
        counts = Counter(_words(tree.findall(nodes.paragraph)))
        weights = {word: min(round(math.log2(n)) + 1, 5) for word, n in counts.items() if n > 1}
        weights |= dict.fromkeys(_words(tree.findall(nodes.title)), 6)
        keywords = nodes.Text(KEYWORDS.get(name, ""))
        weights |= dict.fromkeys(_words([title or keywords, keywords]), 10)
        if keywords:
            tree += nodes.meta(name="keywords", content=", ".join(_words([keywords])))
    app.env.metadata[name]["weights"] = weights


def _words(parts):
    return [word for part in parts for word in ENGLISH.split(part.astext().lower())]


def write(app, error):
    if error is None and app.builder.format == "html":
        if missing := set(KEYWORDS) - app.env.found_docs:
            logger.warning("KEYWORDS names pages that do not exist: %s", ", ".join(sorted(missing)))
        pages = {}
        for name, metadata in app.env.metadata.items():
            by_weight = sorted(metadata.get("weights", {}).items(), key=lambda pair: pair[1])
            pages[name] = {ENGLISH.stem(word): weight for word, weight in by_weight}
        text = f"const WEIGHTS = {json.dumps(pages, separators=(',', ':'), sort_keys=True)};"
        Path(app.outdir, "_static", "weights.js").write_text(text, encoding="utf-8")


def add_scripts(app, page, template, context, tree):
    if page == "search":
        app.add_js_file("weights.js", defer="defer")
        app.add_js_file("ranking.js", defer="defer")


def setup(app):
    app.connect("doctree-read", weigh)
    app.connect("html-page-context", add_scripts)
    app.connect("build-finished", write)
    return {"parallel_read_safe": True}
