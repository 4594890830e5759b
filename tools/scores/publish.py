"""Trains the agents, runs the races, and writes the files that the Scores page and the gallery show."""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

from tools.scores.races import RACES, run_race
from tools.scores.runs import ROOT, digest, forget, run
from tools.scores.studies import STUDIES
from torchrl_modules_ref.bench import describe_machine

RESULTS = ROOT / "docs" / "results" / "training"
SCRIPTS = sorted({each.script for each in (*STUDIES.values(), *RACES.values())})


def train(scripts):
    """The untimed part, two runs at a time. A study is published as soon as its runs are made."""
    studies = {key: study for key, study in STUDIES.items() if study.script in scripts}
    with ThreadPoolExecutor(2) as pool:
        jobs = {
            key: [pool.submit(run_seed, key, seed) for seed in range(study.seeds)]
            for key, study in studies.items()
        }
        try:
            for key in studies:
                publish_study(key, [job.result() for job in jobs[key]])
        finally:
            pool.shutdown(cancel_futures=True)  # or else Ctrl-C would start the next run


def run_seed(key, seed):
    study = STUDIES[key]
    film = RESULTS / f"{key}.webp" if study.filmed and seed == 0 else None
    return run(study.script, seed, study.options, film)


def publish_study(key, runs):
    study = STUDIES[key]
    about = {"format": "training runs", "version": 1, "machine": describe_machine()}
    about |= {"digest": digest(study.script), "options": study.options}
    write(RESULTS / f"{key}.json", about | {"runs": runs})


def race(scripts):
    """The timed part, which needs the machine to itself."""
    if not (races := {label: each for label, each in RACES.items() if each.script in scripts}):
        return
    machine = f"{describe_machine()}, Stable-Baselines3 {version('stable-baselines3')}"
    results = {"format": "races", "version": 1, "machine": machine, "races": {}, "details": {}}
    if races != RACES:
        results = json.loads((RESULTS / "races.json").read_text())
        if results["machine"] != machine:
            raise SystemExit(
                f"The published races are from {results['machine']}, and this is {machine}. Renew "
                "them all."
            )
    for label, each in races.items():
        results["races"][label], results["details"][label] = run_race(each)
    write(RESULTS / "races.json", results)


def write(path, results):
    path.write_text(json.dumps(results, separators=(",", ":")) + "\n")
    print(f"Wrote {path}")


def main():
    parts = {"untimed": train, "timed": race}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SCRIPTS, help="keep the other scripts' runs")
    parser.add_argument("--part", choices=parts, help="publish only these, and keep their runs")
    args = parser.parse_args()
    scripts = args.only or SCRIPTS
    for part in [args.part] if args.part else parts:
        parts[part](scripts)
    for name in () if args.part else scripts:
        forget(name)
        forget(f"sb3_{name}")


if __name__ == "__main__":
    main()
