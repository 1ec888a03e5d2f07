import re

import pytest

from tests.needs import ROOT
from torchx_prof.options.table import OPTIONS

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_options_page_has_every_option_with_its_default():
    rows = re.findall(
        r"^\| `(\w+)` \| ?`?([^|`]*?)`? ?\|", (ROOT / "docs/options.md").read_text(), re.MULTILINE
    )
    defaults = {
        name: "" if option.default is None else str(option.default).lower()
        for name, option in OPTIONS.items()
    }
    assert dict(rows) == defaults


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"^\| \[.*?\]\((docs/.*?\.md)\)", (ROOT / "README.md").read_text(), re.MULTILINE))
    assert listed == {f"docs/{page.name}" for page in PAGES[1:]}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
