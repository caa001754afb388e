"""The manual's links lead somewhere, and its commands are ones that kvbaton takes."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from kvbaton.cli.main import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "charts/kvbaton/README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"(?ms)^```(\w*)\n(.*?)^```")
EVERY_PAGE = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them."""
    titles = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@EVERY_PAGE
def test_links_lead_somewhere(page):
    links = [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_the_readme_names_every_page():
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name}" not in prose(PAGES[0])] == []


@EVERY_PAGE
def test_examples_use_flags_that_exist(page):
    commands, unknown = typer.main.get_command(app).commands, []
    blocks = "".join(text for kind, text in FENCED.findall(page.read_text(encoding="utf-8")) if kind == "sh")
    for name, rest in re.findall(r"(?m)^(?:\S*/)?kvbaton (\w+)([^|>\n]*)", blocks.replace("\\\n", "")):
        known = {flag for each in commands[name].params for flag in (*each.opts, *each.secondary_opts)}
        words = shlex.split(rest.split(" -- ")[0], comments=True)
        unknown += [word for word in words if re.match("--?[a-z]", word) and word.split("=")[0] not in known]
    assert unknown == []
