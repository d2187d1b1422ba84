"""Every link in the manual, and every page that the code names, leads somewhere."""

import re
import subprocess

import pytest

from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
_PAGE = r"docs/[a-z0-9-]+\.md(#[a-z0-9-]+)?"


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    targets = re.findall(r'(?:\]\(|src=")([^)"]+)', prose(page))
    return [target for target in targets if "://" not in target]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def exists(target, page):
    name, _, anchor = target.partition("#")
    file = page.parent / name if name else page
    return file.exists() and (not anchor or anchor in anchors(file))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_anchor_exists(page):
    assert [target for target in links(page) if not exists(target, page)] == []


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) <= {ROOT / target for target in links(PAGES[0])}


def test_every_page_that_the_code_names_exists():
    search = ["git", "grep", "-ohE", _PAGE, "--", ":!tests/release"]  # Those read old manuals.
    named = set(subprocess.check_output(search, cwd=ROOT, text=True).split())
    assert [target for target in named if not exists(target, PAGES[0])] == []


@pytest.mark.parametrize(
    ("example", "page"), [("distill_any_network", "distillation"), ("own_network", "python")]
)
def test_the_manual_shows_the_example_that_is_tested(example, page):
    assert (ROOT / f"examples/{example}.py").read_text() in (ROOT / f"docs/{page}.md").read_text()
