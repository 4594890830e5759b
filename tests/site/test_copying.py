"""What the copy buttons put on the clipboard, pasted into a file and into an interpreter."""

import ast
import code
import doctest
import html
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"
API = "api/generated/torchrl_modules_ref."
GUIDES = [
    file.relative_to(DOCS).with_suffix("").as_posix()
    for file in [DOCS / "tutorial.md", *sorted(DOCS.glob("guides/**/*.md"))]
    if re.search(r"^ *```py(con|thon)", file.read_text("utf-8"), re.MULTILINE)
]
PYTHON = ":is(.highlight-pycon, .highlight-python, .highlight-Python, .doctest) button.copybtn"


def copied(page, buttons=PYTHON):
    """Presses each button in turn, and returns what the clipboard then held."""
    page.locator(buttons).first.wait_for(state="attached")
    page.evaluate("document.querySelectorAll('details').forEach(part => part.open = true)")
    texts = []
    for button in page.locator(buttons).all():
        page.evaluate("navigator.clipboard.writeText('The button copied nothing.')")
        button.press("Enter")
        texts.append(page.evaluate("navigator.clipboard.readText()"))
    return texts


def python(folder, *arguments, typed=""):
    done = subprocess.run(
        [sys.executable, *arguments],
        input=typed,
        cwd=folder,
        env=os.environ | {"MPLBACKEND": "agg", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        encoding="utf-8",
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done


def statements(text):
    return [ast.dump(statement) for statement in ast.parse(text).body]


def typed_statements(text):
    """Returns the statements that an interpreter has read by the end of ``text``. Runs none."""
    found = []

    class Reader(code.InteractiveConsole):
        def runsource(self, source, *args, **kwargs):
            if self.compile(source) is None:
                return True
            found.extend(statements(source))
            return False

    reader = Reader()
    for line in text.splitlines():
        reader.push(line)
    return found


@pytest.mark.parametrize("guide", GUIDES)
def test_a_guide_runs_as_a_script_and_is_offered_as_one(page, guide, tmp_path):
    page.goto(f"{guide}.html")
    blocks = copied(page)
    shown = doctest.DocTestParser().get_examples((DOCS / f"{guide}.md").read_text("utf-8"))
    pasted = "".join(blocks)
    assert len(statements(pasted)) >= len(shown)
    assert typed_statements(pasted) == statements(pasted)
    with page.expect_download() as download:
        page.get_by_text("Download this page as a script").click()
    assert statements(download.value.path().read_text("utf-8")) == statements(pasted)

    (script := tmp_path / download.value.suggested_filename).write_text(pasted, "utf-8")
    output = python(tmp_path, script).stdout
    for error in (example.exc_msg.split(":")[0] for example in shown if example.exc_msg):
        assert error.rpartition(".")[2] in output
    assert output or guide != "tutorial", "The tutorial prints nothing."


@pytest.mark.parametrize("guide", ["tutorial", "guides/hashing"])  # the second starts workers
def test_a_guide_runs_in_an_interpreter(page, guide, tmp_path):
    page.goto(f"{guide}.html")
    done = python(tmp_path, "-i", "-q", typed="".join(copied(page)) + "print('The end')\n")
    assert not re.search(r"Traceback|Error", done.stderr), done.stderr
    assert done.stdout.endswith("The end\n")


def test_an_interpreter_reads_each_block_of_the_site_as_a_file_would(site):
    pattern = re.compile(r'<pre class="paste python" hidden>(.*?)\n</pre>', re.S)
    blocks = {x for file in site.rglob("*.html") for x in pattern.findall(file.read_text("utf-8"))}
    assert len(blocks) > 400
    for block in map(html.unescape, blocks):
        assert typed_statements(block) == statements(block), block


@pytest.mark.parametrize(
    ("path", "made"),
    [
        ("index.html", "q"),
        (f"{API}objectives.SACLoss.html", "loss"),
        (f"{API}objectives.TQCLoss.html", "loss"),
        (f"{API}envs.Hash.html", "Hash"),
        ("gallery/concepts/hooks_depth.html", "naive"),
    ],
)
def test_what_the_buttons_of_other_pages_copy_runs(page, path, made, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    page.goto(path)
    exec("".join(copied(page)), names := {"__name__": "__main__"})
    assert made in names


def test_a_click_copies_a_command_without_its_prompt_and_does_not_enter_it(page):
    page.goto("index.html")
    page.locator(".highlight-console button.copybtn").first.click()
    assert re.fullmatch(r"pip install .*", page.evaluate("navigator.clipboard.readText()"))


@pytest.mark.parametrize(
    ("path", "part"),
    [
        (f"{API}objectives.SACLoss.html", ".computed-by"),
        (f"{API}objectives.SACLoss.html", "details.checked"),
        ("gallery/concepts/hooks_depth.html", ".sphx-glr-script-out"),
    ],
)
def test_a_block_that_is_for_reading_has_no_button(page, path, part):
    page.goto(path)
    page.locator("button.copybtn").first.wait_for(state="attached")
    assert page.locator(f"{part} pre").count() > 0
    assert page.locator(f"{part} button").count() == 0
