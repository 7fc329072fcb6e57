"""Sphinx's configuration for `make docs`.

The source directory is the repository's root, so that the Markdown pages have the same relative
links in a checkout and on the site.
"""

import inspect
import sys
from importlib import import_module
from pathlib import Path

import isorand

SITE_DIRECTORY = Path(__file__).parent
sys.path.insert(0, str(SITE_DIRECTORY))


def select_own_members(module_name, class_name, names):
    """Return the public methods and properties among `names` that isorand defines."""
    owner = getattr(import_module(module_name), class_name)

    def is_own_member(name):
        member = inspect.getattr_static(owner, name, None)
        function = getattr(member, "fget", getattr(member, "func", member))
        return inspect.isfunction(function) and function.__module__.startswith("isorand")

    if owner is isorand.Sampler:  # its other members are for the dispatcher
        names = set(names) & {"name"}
    return [name for name in names if not name.startswith("_") and is_own_member(name)]


project, release = "isorand", isorand.__version__
extensions = [
    "myst_parser",
    "numpydoc",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx_copybutton",
    "distribution_plots",
    "navigation",
]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/**"]
# Sphinx searches each directory that is not excluded, and .venv would take minutes.
_directories = [x.name for x in SITE_DIRECTORY.parents[1].iterdir() if x.is_dir()]
exclude_patterns = ["docs/site", *(name for name in _directories if name != "docs")]
templates_path = [str(SITE_DIRECTORY / "templates")]

nitpicky = True
nitpick_ignore_regex = [("py:obj", r"(cupy|dask|jax|numba|numpy|scipy|torch|triton)\..*")]
default_role = "autolink"  # a link if the name is documented, as a parameter's name is not
myst_heading_anchors = 4
smartquotes = False

# The site builds without PyTorch and JAX, which take gigabytes.
autodoc_mock_imports = [
    "torch",
    "isorand._core.integrations.jax",
    "isorand._core.integrations.torch",
]
autodoc_preserve_defaults = True
autodoc_typehints = "none"  # the docstrings state the types
autosummary_context = {"select_own_members": select_own_members}
# On macOS and Windows, this class's page would otherwise overwrite that of `dropout`.
autosummary_filename_map = {"isorand.torch.Dropout": "isorand.torch.Dropout-class"}
autosummary_ignore_module_all = False
suppress_warnings = ["config.cache"]  # the context has a function, which is not pickled
numpydoc_show_class_members = False
copybutton_exclude = ".linenos, .gp, .go"

html_theme = "furo"
html_title = f"isorand {release}"
html_additional_pages = {"index": "redirect.html"}
html_copy_source = html_show_copyright = False
html_static_path, html_css_files = ["static"], ["site.css"]
