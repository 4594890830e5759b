"""The same episodes, laid out in each way that users lay them out."""

import torch
from hypothesis import strategies as st
from tensordict import TensorDict

IDS, MASK = ("collector", "traj_ids"), ("collector", "mask")
ENDINGS = ("terminated", "truncated", "unfinished")


def episode(length, ending="unfinished", number=0):
    """Steps that chain up. Each has a "serial" of its own, by which to find it in any layout."""
    states, last = torch.randn(length + 1, 2), (torch.arange(length) == length - 1)[:, None]
    later = {
        "observation": states[1:].clone(),
        "reward": torch.randn(length, 1),
        "done": last & (ending != "unfinished"),
        "terminated": last & (ending == "terminated"),
        "truncated": last & (ending == "truncated"),
    }
    steps = {
        "observation": states[:-1].clone(),
        "action": torch.randint(2, (length,)),
        "action_log_prob": torch.rand(length).log(),
        "serial": 1000 * number + torch.arange(length),
        "collector": {"traj_ids": torch.full((length,), number)},
    }
    return TensorDict(steps | {"next": later}, [length])


@st.composite
def episodes(draw, endings=ENDINGS):
    torch.manual_seed(draw(st.integers(0, 1000)))
    plans = draw(
        st.lists(st.tuples(st.integers(3, 7), st.sampled_from(endings)), min_size=2, max_size=4)
    )
    parts = [episode(length, ending, number) for number, (length, ending) in enumerate(plans)]
    left_out = draw(st.sets(st.sampled_from([IDS, ("next", "terminated")])))
    return [part.exclude(*left_out) for part in parts]


def padded(parts, before=False):
    """Pads with numbers that would show wherever they leaked."""
    longest, rows = max(map(len, parts)), []
    for part in parts:
        filler = (
            part[:1]
            .expand(longest - len(part))
            .apply(lambda x: torch.full_like(x, torch.nan if x.is_floating_point() else 0))
        )
        pieces = (
            part.copy().set(MASK, torch.ones(len(part)).bool()),
            filler.set(MASK, torch.zeros(len(filler)).bool()),
        )
        rows.append(torch.cat(pieces[::-1] if before else pieces))
    return torch.stack(rows)


IN_ORDER = {
    "joined": torch.cat,
    "joined backwards": lambda parts: torch.cat(parts[::-1]),
    "one row": lambda parts: torch.cat(parts)[None],
    "batched": lambda parts: torch.stack([torch.cat(parts), torch.cat(parts[::-1])]),
    "padded": padded,
    "padded before": lambda parts: padded(parts, before=True),
    "padded and flattened": lambda parts: padded(parts).reshape(-1),
    "time first": lambda parts: padded(parts).permute(1, 0).refine_names("time", None),
}


def interleaved(steps):
    return torch.cat([steps[::2], steps[1::2]])


OUT_OF_ORDER = {
    "reversed": lambda parts: torch.cat(parts)[torch.arange(sum(map(len, parts))).flip(0)],
    "interleaved": lambda parts: interleaved(torch.cat(parts)),
    "interleaved in one row": lambda parts: interleaved(torch.cat(parts))[None],
}


def by_serial(steps, key):
    """Returns the real steps' entries, sorted by their serials, and those."""
    steps = steps.reshape(-1)
    steps = steps[steps[MASK]] if MASK in steps.keys(True) else steps
    serials, order = steps["serial"].sort()
    return steps[key][order], serials
