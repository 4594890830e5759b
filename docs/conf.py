"""Sphinx settings. `make docs` runs Sphinx through build.py."""

import functools
import gc
import inspect
import logging
import os
import re
import sys
from pathlib import Path

from sphinx.ext.napoleon import GoogleDocstring
from sphinx.util.inspect import stringify_signature

from torchrl_modules_ref import __version__
from torchrl_modules_ref.verify import discovery

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parent))
sys.path.insert(0, str(Path(__file__).with_name("_ext")))
import full_runs
import learning
from compatibility import compatibility_tables, fold_examples
from performance_chart import training_chart
from performance_tables import add_gpu_rows, newest_runs, on_gpus, on_the_cpu, performance_tables

logging.basicConfig()  # or else a style of Furo's would turn on every library's INFO lines

project = html_title = "torchrl_modules_ref"
author = "The torchrl_modules_ref maintainers"
copyright = f"2026, {author}"
release = __version__

extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    "sphinx_gallery.gen_gallery",
    "torchrl_modules_ref.verify.sphinxext",
    # In _ext:
    "copying",
    "local_mathjax",
    "notebooks",
    "search_weights",
    "sources",
]
exclude_patterns = ["_build"]
templates_path = ["_templates"]
html_theme = "furo"
html_static_path = ["_static"]
html_css_files = ["site.css"]
html_js_files = ["site.js"]

myst_enable_extensions = ["dollarmath", "substitution"]
myst_heading_anchors = 2
myst_update_mathjax = False  # which would replace the settings in mathjax_config.js
add_module_names = False
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
napoleon_custom_sections = [("Keys", "returns_style")]
napoleon_use_ivar = True
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"

RUNS_GALLERY = os.environ.get("GALLERY") != "0"
sphinx_gallery_conf = {
    "plot_gallery": RUNS_GALLERY,
    "examples_dirs": "../gallery",
    "gallery_dirs": "gallery",
    "subsection_order": [f"../gallery/{part}" for part in ("training", "concepts", "benchmarks")],
    "filename_pattern": r"\.py$",
    "within_subsection_order": "learning.reading_order",
    "doc_module": (project,),
    "reference_url": {project: None},
    "backreferences_dir": "api/generated/examples",
    "abort_on_example_error": True,
    "run_stale_examples": True,  # the package may have changed where the script has not
    "image_srcset": ["2x"],
    "write_computation_times": False,
    "capture_repr": (),
    "reset_argv": "learning.arguments",
    "reset_modules": ("matplotlib", "learning.reset_torch"),
}

DOCS = Path(__file__).parent
runs = newest_runs(DOCS / "results")
myst_substitutions = {
    "training_chart": training_chart(on_the_cpu(runs), on_gpus(runs), full_runs.races()["races"]),
    **compatibility_tables(),
    **performance_tables(runs),
    **full_runs.score_tables(),
}
borrowed = {
    name: text
    for module in discovery.modules()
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


def borrowed_docstring(app, what, name, obj, options, lines):
    if what in ("function", "data") and (text := borrowed.get(name.rpartition(".")[2])):
        lines[:] = [*inspect.cleandoc(text).splitlines(), ""]


def skip_foreign_members(app, what, name, obj, skip, options):
    home = getattr(getattr(obj, "fget", obj), "__module__", None) or ""
    return True if not home.startswith(project) else None


def close_up_examples(app, name, source):
    """Drops the blank line that tells doctest where a fenced example ends."""
    source[0] = re.sub(r"\n\n( *```\n)", r"\n\1", source[0])


def show_full_runs(app, name, source):
    if (script := learning.script_of(name)) and (head := full_runs.head_of_page(script)):
        source[0] = learning.after_introduction(source[0], head)


def open_only_this_branch(app, page, template, context, tree):
    """Furo lists every page in every page's sidebar, which would take most of Sphinx's time."""
    if whole := context.get("toctree"):
        context["toctree"] = lambda **options: whole(**options | {"collapse": True})


def setup(app):
    app.connect("autodoc-process-signature", constructor_signature)
    app.connect("autodoc-process-docstring", borrowed_docstring, priority=400)  # before Napoleon
    app.connect("autodoc-skip-member", skip_foreign_members)
    app.connect("source-read", close_up_examples)
    if RUNS_GALLERY:
        # The check must not see what a full run printed, and the note must follow the full run.
        app.connect("source-read", learning.check_page, priority=400)
        app.connect("source-read", learning.say_how_run, priority=600)
    app.connect("source-read", show_full_runs)
    app.connect("builder-inited", full_runs.replace_thumbnails, priority=900)  # after the gallery
    app.connect("source-read", functools.partial(add_gpu_rows, on_gpus(runs)))
    app.connect("html-page-context", open_only_this_branch, priority=100)  # before Furo
    app.connect("doctree-resolved", fold_examples)
    # Once the gallery's timings are done, frequent garbage collections only slow Sphinx down.
    app.connect("env-before-read-docs", lambda *_: gc.set_threshold(200_000, 10, 100))
