"""Builds the manual, which fails if any example, equation, gallery script or reference is wrong."""

import contextlib
import json
import os
import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path

from sphinx.util.inventory import InventoryFile

from torchrl_modules_ref.verify import docstrings, examples, reporting
from torchrl_modules_ref.verify.checks import Check
from torchrl_modules_ref.verify.discovery import OURS
from torchrl_modules_ref.verify.running import Settings, run
from torchrl_modules_ref.verify.survey import survey
from torchrl_modules_ref.verify.targets import read_target

DOCS = Path(__file__).resolve().parent
SITE, DOCTREES = DOCS / "_build" / "html", DOCS / "_build" / "doctrees"
SETTINGS = Settings(timeout=900, workers=True)


def page_examples():
    for page in [DOCS.parent / "README.md", *sorted(DOCS.rglob("*.md"))]:
        text, name = page.read_text(encoding="utf-8"), str(page.relative_to(DOCS.parent))
        if examples.parse(text, name).examples:
            yield Check("example", name, file=str(page), text=text)


def require(outcomes):
    """Ends the build unless all have passed. A skipped example is a fault here."""
    if faults := [reporting.describe(x) for x in outcomes if x.status != "passed"]:
        sys.exit("\n".join([*faults, f"{len(faults)} checks did not pass. No site was built."]))


def docstrings_on_pages(site):
    """Names the objects that have a place in the site. Sphinx has checked their equations."""
    with open(site / "objects.inv", "rb") as file:
        inventory = InventoryFile.load(file, "", os.path.join)
    kinds = ("py:class", "py:exception", "py:function", "py:method", "py:property")
    objects = []
    for name in (name for kind in kinds for name in inventory.get(kind, ())):
        with contextlib.suppress(ImportError, AttributeError, ValueError):  # it has no docstring
            objects.append(pkgutil.resolve_name(name))
    return {place[1] for place in map(docstrings.name_of, objects) if place}


def main():
    for generated in (DOCS / "_build", DOCS / "api" / "generated", DOCS / "gallery"):
        shutil.rmtree(generated, ignore_errors=True)
    print("Running the examples, the gallery and Sphinx, which takes some minutes.", flush=True)
    draft, pages = SITE.with_name("draft"), list(page_examples())
    command = [sys.executable, "-m", "sphinx", "-W", "-q", "-d", DOCTREES]
    # The examples run while the gallery trains its agents, and are done before it times anything.
    sphinx = subprocess.Popen([*command, DOCS, draft], env=os.environ | {"TQDM_DISABLE": "1"})
    try:
        found = survey([read_target(OURS)], [], SETTINGS)
        require(found.imports.values())
        of_objects = [x for x in found.all_checks if x.kind == "example"]
        if not of_objects:
            sys.exit("The package has no docstrings here. Run Python without -OO.")
        require(run([*of_objects, *pages], SETTINGS))
        if sphinx.wait():
            sys.exit("Sphinx failed. No site was built.")
    finally:
        sphinx.terminate()
        sphinx.wait()
    shown = docstrings_on_pages(draft)
    unseen = [x for x in found.all_checks if x.kind == "equation" and x.name not in shown]
    require(run(unseen, SETTINGS))
    counts = json.loads((DOCTREES / "equations.json").read_text(encoding="utf-8"))
    draft.rename(SITE)
    statements = sum(len(examples.parse(x.text, x.name).examples) for x in [*of_objects, *pages])
    scripts = 0 if os.environ.get("GALLERY") == "0" else len([*DOCS.parent.glob("gallery/*/*.py")])
    print(
        f"Verified {len(of_objects)} docstring examples and {len(pages)} pages ({statements} "
        f"statements), and ran {scripts} gallery scripts.\n"
        f"Equations: {counts['checked']} checked, {counts['checked by a loop']} checked by a loop, "
        f"{counts['unchecked']} unchecked. Checked {len(unseen)} more that are on no page.\n"
        f"The site is at {(SITE / 'index.html').as_uri()}"
    )


if __name__ == "__main__":
    main()
