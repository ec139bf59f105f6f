"""Adds the README and the changelog to the site, and adapts the links that leave docs/.

The pages link to one another as files do, so that they can also be read in a checkout.
"""

import logging
import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

_ROOT = Path(__file__).parents[1]
_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the pages that lie at the top of the repository."""
    for source, page in _PAGES.items():
        text = (_ROOT / source).read_text(encoding="utf-8").replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Point links at those pages, and show a link to source code as its path."""
    for source, page in _PAGES.items():
        markdown = re.sub(rf"\]\((\.\./)?{re.escape(source)}", f"]({page}", markdown)
    return re.sub(r"\[[^\]]*\]\(\.\./((?:examples|tests|node_train)/[^)]*)\)", r"`\1`", markdown)


def on_page_content(html: str, page: Page, **_: Any) -> None:
    """Warn if the reference shows a module, which hides a function of the same name."""
    if "doc-object doc-module" in html:
        logging.getLogger("mkdocs").warning(
            "%s shows a module. Name the function by its whole path.", page.file.src_uri
        )
