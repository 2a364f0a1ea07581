"""Sphinx's settings. The source is the whole repository, so that each link means the same as on a forge."""

import sys
from unittest.mock import MagicMock

# Reading aiocoll.torch's docstrings should not need gigabytes of torch. Autodoc's own mocks fail on `Tensor | None`.
for module in "torch", "torch.distributed", "torch.utils._pytree":
    sys.modules[module] = MagicMock()
for module in "aiocoll._torch.registration", "aiocoll._torch.job_group":
    sys.modules[module] = MagicMock()
for module in "ray", "ray.util", "ray.util.collective", "aiocoll._ray":  # nor those of aiocoll.ray need Ray
    sys.modules[module] = MagicMock()

project = "aiocoll"
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinxcontrib.programoutput"]
myst_heading_anchors = 3
smartquotes_action = "D"  # dashes only, since docstrings quote Python's strings

default_role = "py:obj"  # a name in backquotes links to its entry, if it has one
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # they name private types, and the calls' true ones are in a stub
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = project
html_static_path = ["static"]
html_css_files = ["wide.css"]
html_show_copyright = False
html_copy_source = False
highlight_language = "text"

CONTENTS = {
    "Start": ["guides/installing", "tutorial"],
    "How-to guides": [
        *(
            f"guides/{page}"
            for page in ("calls", "existing", "elastic", "services", "weights", "machines", "launching", "ray")
        ),
        *(f"guides/{page}" for page in ("clusters", "pytorch", "gpu", "debugging", "backends")),
    ],
    "What to expect": ["guarantees", "performance"],
    "Reference": ["reference/api", "reference/values", "reference/commands", "reference/formats", "../CHANGELOG"],
    "Internals": [
        f"internals/{page}" for page in ("architecture", "algorithms", "membership", "weights", "contributing")
    ],
}


def add_contents(app, page, source):
    """Give the README the site's navigation, which a forge would show as raw text."""
    if page == root_doc:
        for caption, pages in CONTENTS.items():
            entries = "".join(f"docs/{each}\n" for each in pages)
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n{entries}```\n"


def setup(app):
    app.connect("source-read", add_contents)
