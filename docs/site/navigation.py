"""A Sphinx extension that builds the sidebar, so that the Markdown pages need no Sphinx syntax."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def format_toctree(entries, caption=None):
    options = [":hidden:", f":caption: {caption}"] if caption else [":hidden:"]
    return "\n".join(["\n```{toctree}", *options, *entries, "```\n"])


def format_manual_toctrees(readme):
    """Yield a toctree for each table of the README's Manual, whose header is its caption."""
    for table in re.findall(r"(?:^\|.*\n)+", readme.split("\n## Manual\n")[1], re.MULTILINE):
        pages = re.findall(r"^\| \[[^]]*\]\(([\w/-]+)\.\w+\)", table, re.MULTILINE)
        if "docs/api/index" in pages:
            pages.insert(pages.index("docs/api/index") + 1, "docs/api/generated/gallery")
        yield format_toctree(pages, caption=table.split("|")[1].strip())


def append_toctrees(app, page_name, source):
    if page_name == "README":
        source[0] += "".join(format_manual_toctrees(source[0]))
    elif page_name == "docs/performance":
        # A table's title names only its hardware, so its file name is the better label.
        names = sorted(path.stem for path in ROOT.glob("docs/benchmarks/*.md"))
        source[0] += format_toctree(f"{name} <benchmarks/{name}>" for name in names)


def setup(app):
    app.connect("source-read", append_toctrees)
    return {"parallel_read_safe": True}
