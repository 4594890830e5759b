"""Turns the files of `make scores` into the Scores page, and into the head of each training page."""

import json
import math
import textwrap
from pathlib import Path
from statistics import mean, median

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from tools.scores import studies

DOCS = Path(__file__).parent
RESULTS, PLOTS = DOCS / "results" / "training", DOCS / "_build" / "runs"
SIDES = "ours", "sb3"


def published(group=studies.STUDIES):
    """Returns each study that has been run, with its file's contents."""
    files = {key: RESULTS / f"{key}.json" for key in group}
    return {key: (group[key], json.loads(x.read_bytes())) for key, x in files.items() if x.exists()}


def races():
    return json.loads((RESULTS / "races.json").read_bytes())


def score_tables():
    """Returns what the Scores page substitutes, and draws its plots."""
    tables = {"races": _races(races()), "races_machine": races()["machine"]}
    for name in ("research", "small", "worlds"):
        found = published(getattr(studies, name.upper()))
        tables[f"{name}_scores"] = _scores(found.values())
        _plot(_panels(found.values()), columns=2).savefig(_new(PLOTS / f"{name}.svg"))
    landing = _plot(_panels(_of_page("sac_halfcheetah").values()), columns=1, height=2.2)
    landing.savefig(PLOTS / "landing.svg")
    return tables


def head_of_page(script):
    """Returns the full runs' plot, film and caption, as reStructuredText. Some scripts have none."""
    if not (found := _of_page(script)):
        return ""
    _plot(_panels(found.values()), columns=2).savefig(_new(PLOTS / f"{script}.svg"))
    parts = [_image(f"/_build/runs/{script}.svg", "The learning curves of the full runs.", "plot")]
    parts += [
        _image(f"/results/training/{key}.webp", f"{study.label}, trained, on {study.task}.", "film")
        for key, (study, _) in found.items()
        if (RESULTS / f"{key}.webp").exists()
    ]
    parts.append(_caption(found))
    if script == "ppo_text":  # whose agent is best seen in what it writes
        printed = found[script][1]["runs"][0]["printed"]
        block = ".. code-block:: text\n   :class: no-copy\n\n" + textwrap.indent(printed, "   ")
        parts.append(f"The full run printed:\n\n{block}")
    return "\n\n".join(parts)


def replace_thumbnails(app):
    """Shows a full run in the gallery's index, in place of the build's short one."""
    for script in {study.shown_on for study, _ in published().values()}:
        thumbnail = DOCS / "gallery/training/images/thumb" / f"sphx_glr_{script}_thumb.png"
        if thumbnail.exists():
            _plot(_panels(_of_page(script).values())[:1], columns=1, width=4).savefig(thumbnail)


def _of_page(script):
    return {key: x for key, x in published().items() if x[0].shown_on == script}


def _image(path, alt, kind):
    return f".. image:: {path}\n   :alt: {alt}\n   :class: {kind}"


def _caption(found):
    (study, results), *_ = found.values()
    runs = results["runs"]
    text = "One full run."
    if len(runs) > 1:
        text = f"The mean of {len(runs)} full runs, in a band from the worst to the best."
    if len({run["curve"][-1][0] for run in runs}) > 1:
        text += " A run that has stopped early counts with its last value."
    if costs := [run["cost"] for run in runs if "cost" in run]:
        minutes = math.ceil(median(cost["cpu_seconds"] for cost in costs) / 60)
        gigabytes = max(cost["peak_bytes"] for cost in costs) / 1e9
        machine = results["machine"].partition(",")[0]
        text += f" {study.label} took {minutes} min on one core of an {machine}, and {gigabytes:.1f} GB."
    versions = {
        name: x for _, each in found.values() for name, x in each["runs"][0]["versions"].items()
    }
    listed = ", ".join(f"{name} {version}" for name, version in versions.items())
    return f"{text} :doc:`/scores` has each seed's score. Made with {listed}."


def _panels(found):
    panels = {}
    for study, results in found:
        panels.setdefault((study.shown_on, study.task), []).append((study, results["runs"]))
    return list(panels.values())


def _plot(panels, columns, width=7.5, height=2.8):
    columns = min(columns, len(panels))
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(width, height * rows), layout="constrained")
    for place, lines in enumerate(panels, start=1):
        axes = figure.add_subplot(rows, columns, place)
        for study, runs in lines:
            curves = [np.array(run["curve"]).T for run in runs]
            steps = max(curves, key=lambda curve: curve[0, -1])[0]
            values = np.array([np.interp(steps, *curve) for curve in curves])
            (line,) = axes.plot(steps, values.mean(0), label=study.label, linewidth=1.2)
            band = {"color": line.get_color(), "alpha": 0.25, "linewidth": 0}
            axes.fill_between(steps, values.min(0), values.max(0), **band)
        study, runs = lines[0]
        if reference := _reference(study, runs):
            label, score, deviation = reference
            axes.axhline(score, color="gray", linestyle="--", linewidth=1, label=label)
            axes.axhspan(
                score - deviation, score + deviation, color="gray", alpha=0.15, linewidth=0
            )
        axes.set(title=study.task, xlabel=study.unit, ylabel=study.measure)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.legend(fontsize="small")
    return figure


def _reference(study, runs):
    """A reference is published, or else measured by the script itself."""
    if study.baseline:
        label, figure = study.baseline
        return studies.Reference(label, mean(run["figures"][figure] for run in runs))
    return study.reference


def _new(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _scores(found):
    table = "| Run | Steps | Reference | Mean | Each seed |\n|---|--:|---|--:|---|\n"
    for study, results in found:
        runs, title = results["runs"], f"{study.label}, {study.task}"
        link = f"{{doc}}`{title} <gallery/training/{study.shown_on}>`"
        if not (DOCS.parent / "gallery" / "training" / f"{study.script}.py").exists():
            link = f"{{download}}`{title} <../tools/scores/{study.script}.py>`"
        scores, steps = [run["score"] for run in runs], max(x["curve"][-1][0] for x in runs)
        compared = ""
        if reference := _reference(study, runs):
            spread = f" ± {_number(reference.deviation)}" if reference.deviation else ""
            compared = f"{_number(reference.score)}{spread} ({reference.label})"
        each = " · ".join(map(_number, scores))
        table += f"| {link} | {steps:,} | {compared} | **{_number(mean(scores))}** | {each} |\n"
    return table


def _races(timed):
    table = (
        "| Race | Steps | Seconds here | Seconds in SB3 | Speed-up | Score here | Score in SB3 |\n"
        "|---|--:|--:|--:|--:|--:|--:|\n"
    )
    for label, seconds in timed["races"].items():
        details = timed["details"][label]
        ratios = [sb3 / ours for ours, sb3 in zip(seconds["ours"], seconds["sb3"], strict=True)]
        cells = [
            label,
            f"{details['steps']:,}",
            *(f"{median(seconds[side]):.1f}" for side in SIDES),
            f"**{median(ratios):.2f}×** ({min(ratios):.2f} to {max(ratios):.2f})",
            *(_number(median(details["scores"][side])) for side in SIDES),
        ]
        table += f"| {' | '.join(cells)} |\n"
    return table


def _number(value):
    return f"{value:,.{2 if 0 < abs(value) < 1 else 0}f}".replace("-", "−")
