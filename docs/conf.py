"""Build the manual with `sphinx-build -W docs build/manual`."""

from monarch_hpc import __version__

project, release = "monarch-hpc", __version__
html_show_copyright = False
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
autodoc_default_options = {"members": True, "undoc-members": True}
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False  # Those of torch's methods refer to its own manual.
