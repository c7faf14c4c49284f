"""Relative links in the Markdown files lead somewhere."""

import re

import pytest

from tests.testbed.process import REPOSITORY

# Hidden folders hold other projects' pages: the virtualenv, the tools, the caches.
FOLDERS = [folder for folder in REPOSITORY.glob("[!.]*") if folder.is_dir()]
PAGES = sorted([*REPOSITORY.glob("*.md"), *(page for folder in FOLDERS for page in folder.rglob("*.md"))])


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them from headings. A repeated heading gets a number."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    names = [re.sub(r"[^\w -]", "", heading.strip().lower()).replace(" ", "-") for heading in headings]
    return {*names, *(f"{name}-{number}" for name in names for number in range(1, names.count(name)))}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_every_relative_link_and_anchor_resolves(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b`, c\n```\n# code\n```\n[1](#a-b-c) [2](page.md#code) [3](gone.md) [4](https://example.com)")
    assert broken_links(page) == ["page.md#code", "gone.md"]
