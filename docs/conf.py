"""Sphinx settings. `make docs` runs Sphinx through build.py."""

import inspect
import re
import sys
import tomllib
from pathlib import Path

from sphinx.ext.napoleon import GoogleDocstring
from sphinx.util.inspect import stringify_signature

from torchrl_modules_ref import __version__, _examples

sys.path.insert(0, str(Path(__file__).parent))
from performance_tables import performance_tables

project = html_title = "torchrl_modules_ref"
author = "The torchrl_modules_ref maintainers"
copyright = f"2026, {author}"
release = __version__

extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.mathjax",
    "sphinx.ext.napoleon",
    "sphinx.ext.viewcode",
    "sphinx-mathjax-offline",
    "sphinx_copybutton",
    "sphinx_gallery.gen_gallery",
]
exclude_patterns = ["_build"]
templates_path = ["_templates"]
html_theme = "furo"
html_static_path = ["_static"]
html_css_files = ["site.css"]

myst_enable_extensions = ["dollarmath", "substitution"]
myst_heading_anchors = 2
add_module_names = False
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
napoleon_custom_sections = [("Keys", "returns_style")]
napoleon_use_ivar = True
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"
copybutton_prompt_text = r">>> ?|\.\.\. ?|\$ "
copybutton_prompt_is_regexp = True
copybutton_exclude = ".linenos, .go"

sphinx_gallery_conf = {
    "examples_dirs": "../gallery",
    "gallery_dirs": "gallery",
    "subsection_order": [f"../gallery/{part}" for part in ("training", "concepts", "benchmarks")],
    "filename_pattern": r"\.py$",
    "within_subsection_order": "FileNameSortKey",
    "doc_module": (project,),
    "reference_url": {project: None},
    "backreferences_dir": "api/generated/examples",
    "abort_on_example_error": True,
    "run_stale_examples": True,  # the package may have changed where the script has not
    "image_srcset": ["2x"],
    "write_computation_times": False,
    "capture_repr": (),
}

differences = tomllib.loads(Path(__file__).with_name("differences.toml").read_text())
myst_substitutions = {
    "left_out": "| Name | Left out | Why |\n|---|---|---|\n"
    + "".join(
        f"| `{'`, `'.join(row['names'])}` | `{'`, `'.join(row['arguments'])}` | {row['reason']} |\n"
        for row in differences["left_out"]
    )
}
myst_substitutions |= performance_tables(Path(__file__).with_name("results"))
borrowed = {
    name: text
    for module in _examples.modules()
    for name, text in vars(module).get("__test__", {}).items()
}


# The pages of names that we borrow from another package show the docstrings that we wrote for them.
autosummary_context = {
    "borrowed": {
        name: str(GoogleDocstring(inspect.cleandoc(text))) for name, text in borrowed.items()
    }
}


def constructor_signature(app, what, name, obj, options, signature, returns):
    """Looks past the ``__new__(*args, **kwargs)`` of tensordict's modules."""
    if what == "class" and signature == "(*args, **kwargs)":
        _, *parameters = inspect.signature(obj.__init__).parameters.values()
        return stringify_signature(inspect.Signature(parameters), show_annotation=False), None


def skip_foreign_members(app, what, name, obj, skip, options):
    home = getattr(getattr(obj, "fget", obj), "__module__", None) or ""
    return True if not home.startswith(project) else None


def close_up_examples(app, name, source):
    """Drops the blank line that tells doctest where a fenced example ends."""
    source[0] = re.sub(r"\n\n```\n", "\n```\n", source[0])


def setup(app):
    app.connect("autodoc-process-signature", constructor_signature)
    app.connect("autodoc-skip-member", skip_foreign_members)
    app.connect("source-read", close_up_examples)
