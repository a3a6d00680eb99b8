"""Every link between the Markdown files, and every page that the source names, leads somewhere."""

import collections
import functools
import itertools
import re
from urllib.parse import unquote, urlsplit

from harness import CHECKOUT
from markdown_it import MarkdownIt

PAGES = [*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/**/*.md")]
SOURCES = [
    *("Makefile", "Dockerfile", "pyproject.toml", "deploy/**/*", "benchmarks/*.py", "server/text_gen/**/*.py"),
    *(f"{crate}/src/**/*.rs" for crate in ["control", "launcher", "router", "server/kernels", "server/native"]),
]


@functools.cache
def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text())


@functools.cache
def anchors_of(page):
    """As GitHub makes them from the headings."""
    tokens, seen, anchors = tokens_of(page), collections.Counter(), set()
    for opening, heading in itertools.pairwise(tokens):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children).lower()
            anchor = re.sub(r"[^\w\- ]", "", text).replace(" ", "-")
            anchors.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
            seen[anchor] += 1
    return anchors


def resolves(link, page):
    parts = urlsplit(link)
    target = page.parent / unquote(parts.path) if parts.path else page
    return target.exists() and (not parts.fragment or unquote(parts.fragment) in anchors_of(target))


def test_links_and_anchors_resolve():
    links = [
        (page, link)
        for page in PAGES
        for token in tokens_of(page)
        for child in token.children or []
        if (link := child.attrs.get("href") or child.attrs.get("src")) and not urlsplit(link).scheme
    ]
    assert any("#" in link for _, link in links)
    broken = [f"{page.relative_to(CHECKOUT)}: {link}" for page, link in links if not resolves(link, page)]
    assert not broken, "\n".join(broken)


def test_the_pages_that_the_source_names_exist():
    files = [path for pattern in SOURCES for path in CHECKOUT.glob(pattern) if path.is_file()]
    named = re.compile(r"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?")
    links = [(path, link) for path in files for link in named.findall(path.read_text())]
    assert links
    readme = CHECKOUT / "README.md"
    broken = [f"{path.relative_to(CHECKOUT)}: {link}" for path, link in links if not resolves(link, readme)]
    assert not broken, "\n".join(broken)
