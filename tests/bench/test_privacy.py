"""What may be published holds no local path, and no name of a user or a host."""

import getpass
import json
import os
import platform
from pathlib import Path

import pytest
import torch

from tests.bench.runs import pytest_benchmark, results, saved
from torchrl_modules_ref import cli
from torchrl_modules_ref.bench import Row, describe_machine, format_rows, plot_rows
from torchrl_modules_ref.bench.harness import documents
from torchrl_modules_ref.bench.harness.privacy import anonymous, public_version
from torchrl_modules_ref.bench.harness.results import parse
from torchrl_modules_ref.bench.reporting import report
from torchrl_modules_ref.bench.workloads.families import select


@pytest.fixture(autouse=True)
def account(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "quokka")
    monkeypatch.setattr(platform, "node", lambda: "Burrow-7.example.org")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ImportError: no x (/srv/my secret/x.py)", "ImportError: no x (<path>)"),
        (r"Cannot load 'C:\Program Files (x86)\secret one'", "Cannot load '<path>'"),
        (r"\\nas\secret is gone", "<path>"),
        ("No ~secret/x", "No <path>"),
        ("file:///srv/secret", "file:<path>"),
        ("g++ -I/opt/secret -o x", "g++ -I<path>"),
        ("../../secret/test_a.py::test_b[1]", "<path>/test_a.py::test_b[1]"),
        ("home/secret/test_a.py::test_b[/data/secret]", "<path>/test_a.py::test_b[<path>]"),
        (r"test_b[C:\\secret\\x]", "test_b[<path>]"),
        ("torchinductor_quokka is locked", "torchinductor_<user> is locked"),
        ("Burrow-7.example.org, or burrow-7", "<host>, or <host>"),
        ("secret@box, 192.0.2.1 and box.example.org:29500", "<host>, <host> and <host>"),
    ],
)
def test_what_is_taken_out(text, expected):
    assert (anonymous(text), anonymous(expected)) == (expected, expected)


def test_what_stays():
    texts = [
        r"tests/gpu/test_a.py::test_b[ALE/Pong-v5-\u03bb]",
        "I/O at a.py:123, a / b",
        "quokkas",
    ]
    texts += [workload.name for _, workload in select([], [], False)]
    assert list(map(anonymous, texts)) == texts


def test_a_version_keeps_only_the_usual_labels_of_a_build():
    usual = ["2.13.0+cpu", "2.14.1+cu130", "2.9.0a0+git1a2b3c4", "2.8.0+rocm6.4", "1.0.0.1"]
    assert list(map(public_version, usual)) == usual
    assert public_version("2.13.0+secret.laptop") == "2.13.0+local"


@pytest.mark.slow
def test_a_broken_peer_is_explained_in_full_only_on_standard_error(tmp_path, monkeypatch, capsys):
    (peer := tmp_path / "a secret" / "torchrl").mkdir(parents=True)
    (peer / "__init__.py").write_text("raise OSError(f'Cannot load {__file__}')")
    monkeypatch.setenv("PYTHONPATH", str(peer.parent), prepend=os.pathsep)
    file, briefly = tmp_path / "a.json", ["--processes", "1", "--rounds", "1", "--seconds", "0.001"]
    cli.main(["bench", "step_mdp", "-k", "no option", "--peer", "-o", str(file), *briefly])
    out, error = capsys.readouterr()
    note = "TorchRL cannot run. OSError: Cannot load <path>"
    assert [row["note"] for row in json.loads(file.read_text())["rows"]] == [note]
    assert (note in out, "secret" in out, str(peer) in error) == (True, False, True)


def test_an_earlier_file_opens_whole_and_is_passed_on_without_them(tmp_path, capsys):
    file, note = tmp_path / "secret.json", "It cannot run. OSError: /srv/secret"
    settings = {"device": "cpu", "threads": 1}
    document = json.loads(Path(saved(file, {"a": [1, 1]})).read_text())
    document |= {"versions": {"torch": "2+secret"}, "settings": settings, "complete": False}
    document["hardware"] |= {"cpu": "Z80 of quokka", "cores": "1"}
    document["rows"][0]["note"] = note
    file.write_text(json.dumps(document))
    run = parse(documents.load(file))
    assert (run.rows[0].note, run.versions) == (note, {"torch": "2+secret"})
    run.write(tmp_path / "again.json")
    cli.main(["compare", str(file), saved(tmp_path / "other.json", {"a": [1, 1]})])
    again, compared = (tmp_path / "again.json").read_text(), capsys.readouterr().out
    for text in (again, compared, report.render(run, markdown=False)):
        assert ("secret" in text, "quokka" in text) == (False, False)
        assert all(part in text for part in ("OSError: <path>", "2+local", "Z80 of <user>"))


@pytest.mark.parametrize("flags", [[], ["--markdown"]])
def test_imported_rows_are_matched_by_their_whole_names(tmp_path, capsys, flags):
    for side, seconds in (("old", 1.0), ("new", 3.0)):
        times = {"t[/secret/a]": 1.0, "t[/secret/b]": seconds, f"t[secret-box-{side}]": 1.0}
        document = json.loads(pytest_benchmark(times))
        document["machine_info"]["node"] = "secret-box.example.org"
        (tmp_path / f"{side}.json").write_text(json.dumps(document))
    cli.main(["compare", str(tmp_path / "old.json"), str(tmp_path / "new.json"), *flags])
    out = capsys.readouterr().out
    (marked,) = (line for line in out.splitlines() if "worsened" in line)
    assert ("secret" in out, "(2)" in marked or "&#40;2&#41;" in marked) == (False, True)


def test_tables_plots_and_titles(monkeypatch):
    rows = [Row("Load /srv/secret", [1.0], {}, 1.0, note="quokka is over quota")]
    assert format_rows(rows).endswith("Load <path>: <user> is over quota")
    assert [label.get_text() for label in plot_rows(rows).get_yticklabels()] == ["Load <path>"]
    monkeypatch.setattr(torch, "__version__", "2.13.0+secret")
    assert "torch 2.13.0+local" in describe_machine()


def test_a_file_is_written_through_a_link(tmp_path):
    (link := tmp_path / "link.json").symlink_to(tmp_path / "a.json")
    results({"a": 1.0}).write(link)
    assert (link.is_symlink(), len(parse(documents.load(tmp_path / "a.json")).rows)) == (True, 1)


@pytest.mark.parametrize(
    "file", sorted((Path(__file__).parents[2] / "docs/results").glob("*.json"))
)
def test_the_published_files_hold_none(file):
    run = parse(documents.load(file))
    assert run.public() == run
