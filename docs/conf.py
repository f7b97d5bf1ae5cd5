"""Sphinx's settings. `make docs` builds the site, and fails on a dead link."""

project = html_title = "rawmask"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
default_role = "code"
myst_heading_anchors = 3
autodoc_typehints = "none"
napoleon_use_ivar = True
