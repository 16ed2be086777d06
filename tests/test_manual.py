"""The manual's links resolve, and its reference says what the code does."""

import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from egressguard.cli.main import egressguard
from scripts import reference

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    for link in re.findall(r"\]\((?!\w+:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    assert list(broken_links(page)) == []


def test_a_missing_page_or_heading_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `top`\n[a](#the-top) [b](page.md#gone) [c](gone.md) [d](https://example.com)\n")
    assert list(broken_links(page)) == ["page.md#gone", "gone.md"]


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", prose(ROOT / "README.md")))
    assert linked == {page.name for page in ROOT.glob("docs/*.md")}


@pytest.mark.parametrize("page", reference.PAGES)
def test_the_reference_is_up_to_date(page):
    assert (reference.DOCS / page).read_text() == reference.generated(page), "Run `make docs`"


def test_a_name_without_a_meaning_stops_the_generator(monkeypatch):
    monkeypatch.delitem(reference.REASONS, "sni_mismatch")
    with pytest.raises(SystemExit, match="sni_mismatch"):
        reference.reasons()


def test_every_policy_key_is_documented():
    keys = set()

    def collect(schema):
        keys.update(schema.get("properties", ()))
        return schema

    json.loads(CliRunner().invoke(egressguard, ["check", "--schema"]).output, object_hook=collect)
    pages = ("policy.md", "allowed-hosts.md", "packages.md", "credentials.md", "fleets.md")
    text = "".join((ROOT / "docs" / page).read_text() for page in pages)
    assert "allow" in keys
    assert {key for key in keys if not re.search(f"`{re.escape(key)}[`:]", text)} == set()
