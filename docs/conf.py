"""Sphinx's settings, for ``make docs``."""

project = "tango_safeloader"
extensions = ["myst_parser"]
html_theme = "furo"
html_title = project
myst_heading_anchors = 3
nitpicky = True
suppress_warnings = ["misc.highlighting_failure"]  # Pygments knows only a part of jsonnet.
