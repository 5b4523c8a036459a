"""The manual as a site with search: sphinx-build -W -c docs . build/site

The source folder is the whole repository, so the pages' relative links hold both here and as plain Markdown. A link to
a file that is no page, such as an example or a notebook, becomes a download.
"""

import trajframe

GUIDE = "table record simulator import failures advantages curate feed compare choose train cluster"
REFERENCE = """format recording collecting agents importing estimators analysis editing comparing offline replay plots
    training scaling object-storage api"""
NAVIGATION = {
    "Guide": [f"guide/{name}" for name in GUIDE.split()],
    "Reference": [f"reference/{name}" for name in REFERENCE.split()],
    "Project": [
        "README </README>",
        "benchmarks",
        "scores",
        "/data/README",
        "/CHANGELOG",
        "contributing",
        "architecture",
    ],
}

project = "trajframe"
release = trajframe.__version__
extensions = ["myst_parser"]
root_doc = "docs/index"
include_patterns = ["docs/**.md", "README.md", "CHANGELOG.md", "data/README.md"]
exclude_patterns = [".*", "build"]
myst_heading_anchors = 4
highlight_language = "text"
# It would turn the two hyphens of a flag into a dash.
smartquotes = False

html_theme = "furo"
html_title = f"{project} {release}"
html_extra_path = ["index.html"]
html_copy_source = False
html_show_copyright = False


def add_navigation(app, page, source):
    """Sphinx reads the navigation from the front page, where it would be clutter in plain Markdown."""
    if page == root_doc:
        for caption, pages in NAVIGATION.items():
            source[0] += "\n".join(["\n```{toctree}", ":hidden:", f":caption: {caption}", *pages, "```\n"])


def setup(app):
    app.connect("source-read", add_navigation)
