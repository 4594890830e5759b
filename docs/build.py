"""Builds the manual, which fails if any example, gallery script or reference is wrong."""

import doctest
import os
import shutil
import subprocess
import sys
from pathlib import Path

from torchrl_modules_ref import _examples

DOCS = Path(__file__).resolve().parent
SITE = DOCS / "_build" / "html"


def page_examples():
    for page in [DOCS.parent / "README.md", *sorted(DOCS.rglob("*.md"))]:
        text, name = page.read_text(encoding="utf-8"), str(page.relative_to(DOCS.parent))
        test = doctest.DocTestParser().get_doctest(text, {"__name__": "__main__"}, name, name, 0)
        if test.examples:
            yield test, []


def main():
    for generated in (DOCS / "_build", DOCS / "api" / "generated", DOCS / "gallery"):
        shutil.rmtree(generated, ignore_errors=True)
    print("Running the examples, the gallery and Sphinx, which takes some minutes.", flush=True)
    draft, examples = SITE.with_name("draft"), list(page_examples())
    command = [sys.executable, "-m", "sphinx", "-W", "-q", "-d", DOCS / "_build" / "doctrees"]
    # The examples run while the gallery trains its agents, and are done before it times anything.
    sphinx = subprocess.Popen([*command, DOCS, draft], env=os.environ | {"TQDM_DISABLE": "1"})
    try:
        reports = [_examples.run(_examples.docstring_examples()), _examples.run(examples)]
        faults = [failure for report in reports for failure in report.failed.values()]
        faults += [f"{name} needs {needs}" for r in reports for name, needs in r.skipped.items()]
        if faults:
            last = f"{len(faults)} examples did not pass. No site was built."
            sys.exit("\n".join([*faults, last]))
        if sphinx.wait():
            sys.exit("Sphinx failed. No site was built.")
    finally:
        sphinx.terminate()
        sphinx.wait()
    draft.rename(SITE)
    docstrings, pages = reports
    print(
        f"Verified {len(docstrings.passed)} docstring examples and {len(pages.passed)} pages "
        f"({docstrings.statements + pages.statements} statements), and ran "
        f"{len(list(DOCS.parent.glob('gallery/*/*.py')))} gallery scripts.\n"
        f"The site is at {(SITE / 'index.html').as_uri()}"
    )


if __name__ == "__main__":
    main()
