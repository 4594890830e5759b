import re
from urllib.parse import urlencode

import pytest

FIRST = "links => links.slice(0, 12).map(link => link.getAttribute('href').split('.html')[0])"
# A query, the number of leading results, and the pages that must be among those.
QUERIES = [
    ("PPO", 2, "losses/on_policy .PPOLoss"),
    ("PPO", 6, ".ClipPPOLoss .KLPENPPOLoss .IPPOLoss .MAPPOLoss"),
    ("SAC", 3, "losses/maximum_entropy .SACLoss .DiscreteSACLoss"),
    ("SACLoss", 1, ".SACLoss"),
    ("dqn", 3, "losses/value_based .DQNLoss"),
    ("GAE", 2, "guides/returns .GAE"),
    ("replay buffer", 2, "guides/replay .ReplayBuffer"),
    ("prioritized replay", 4, "guides/replay .PrioritizedReplayBuffer"),
    ("GPU", 1, "guides/devices"),
    ("install", 1, "tutorial"),
    ("custom environment", 1, "guides/environments"),
    ("custom loss", 2, "guides/custom_losses"),
    ("checkpoint", 3, "guides/logging training/resume"),
    ("LSTM", 3, ".LSTMModule"),
    ("hash", 2, "guides/hashing .Hash"),
    ("collector", 2, "guides/collectors .Collector"),
    ("offline RL", 1, "losses/offline"),
    ("multi-agent", 2, "losses/multi_agent"),
    ("soft actor-critic", 3, ".SACLoss"),
    ("step_mdp", 1, ".step_mdp"),
    ("rollout", 3, ".EnvBase"),
    ("corridor", 1, "training/recurrent_memory"),
]


def search(page, words):
    page.goto(f"search.html?{urlencode({'q': words})}")
    page.locator("ul.search li:nth-child(12), p.search-summary:not(:empty)").first.wait_for()
    return page.locator("ul.search > li > a").evaluate_all(FIRST)


@pytest.mark.parametrize(("words", "count", "wanted"), QUERIES)
def test_a_query_finds_its_pages_first(page, words, count, wanted):
    first = search(page, words)[:count]
    assert [x for x in wanted.split() if not any(found.endswith(x) for found in first)] == [], first


def test_the_box_in_the_sidebar_searches(page):
    page.goto("index.html")
    page.fill("input.sidebar-search", "SACLoss")
    page.press("input.sidebar-search", "Enter")
    assert "objectives.SACLoss" in page.locator("ul.search a").first.get_attribute("href")


def test_a_match_in_a_closed_part_is_shown(page):
    page.goto("differences.html")
    inside = page.locator("details.example").first.locator("> :not(summary)")
    assert not inside.first.is_visible()
    search(page, max(re.findall(r"\w+", inside.first.text_content()), key=len))
    page.locator("ul.search a[href*=differences]").first.click()
    inside.locator("span.highlighted").first.wait_for(timeout=20_000)
    assert page.locator("details:not([open])").count() > 0
