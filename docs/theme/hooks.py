"""Lets the pages be written for a clone, and still work as a site."""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[2]
# The files outside docs/ that a page may link to. In the site they go under `repository/`.
LINKED = ["bench/*.py", "examples/*.py", "notebooks/*.ipynb"]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for pattern in LINKED:
        for path in sorted(ROOT.glob(pattern)):
            name = f"repository/{path.relative_to(ROOT).as_posix()}"
            files.append(File.generated(config, name, abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    folder = posixpath.dirname(page.file.src_uri) or "."

    def to_the_copy(link: re.Match[str]) -> str:
        target = posixpath.normpath(f"docs/{folder}/{link[1]}")
        if target.startswith("docs/"):
            return link[0]
        return f"]({posixpath.relpath(f'repository/{target}', folder)})"

    markdown = re.sub(r"\]\((\.\./[^)]+)\)", to_the_copy, markdown)
    return re.sub(r"(?m)^\|.*", lambda row: _plain_bars(row[0]), markdown)


def on_page_content(html: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Drops the dash after a field that has no comment."""
    return re.sub(r'–\s*<div class="doc-md-description">\s*</div>', "", html)


def _plain_bars(row: str) -> str:
    """In a table's code, GitHub needs a bar to be escaped, and here the backslash would show."""
    return re.sub(r"`[^`]*`", lambda code: code[0].replace(r"\|", "|"), row)
