"""Check that links resolve, and that the README lists every page."""

import re
from functools import cache
from itertools import pairwise
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt
from support import ROOT

MANUAL_PAGES = sorted(ROOT.glob("docs/**/*.md"))
ALL_PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL_PAGES]


@cache
def parse_page(page_path):
    return MarkdownIt().enable("table").parse(page_path.read_text(encoding="utf-8"))


def list_relative_links(page_path):
    links = []
    for token in parse_page(page_path):
        for child in token.children or ():
            url = child.attrGet("href") or child.attrGet("src")
            if url and not urlsplit(url).scheme:
                links.append(urlsplit(url))
    return links


def list_anchors(page_path):
    """Return the anchors that GitHub generates for the page's headings."""
    anchors = set()
    for token, next_token in pairwise(parse_page(page_path)):
        if token.type == "heading_open":
            title = "".join(child.content for child in next_token.children)
            anchors.add(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-"))
    return anchors


def resolve_target(page_path, link):
    return (page_path.parent / unquote(link.path)).resolve() if link.path else page_path


def is_valid_link(page_path, link):
    target_path = resolve_target(page_path, link)
    return target_path.exists() and (not link.fragment or unquote(link.fragment) in list_anchors(target_path))


@pytest.mark.parametrize("page_path", ALL_PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_relative_links_resolve(page_path):
    assert [link.geturl() for link in list_relative_links(page_path) if not is_valid_link(page_path, link)] == []


def test_readme_links_to_every_page():
    readme_path = ROOT / "README.md"
    linked_paths = {resolve_target(readme_path, link) for link in list_relative_links(readme_path)}
    assert [path for path in MANUAL_PAGES if path.resolve() not in linked_paths] == []
