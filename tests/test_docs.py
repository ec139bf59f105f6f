"""The Python examples of each page run, in order, as one script."""

import re

import pytest
from helpers import ROOT

import node_train as nt

PAGES = {
    page.name: re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


@pytest.mark.wide_cases("models.md", "planning.md", "stiff.md")
@pytest.mark.parametrize("name", [name for name, blocks in PAGES.items() if blocks])
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(PAGES[name]), name, "exec"), {"__name__": "__main__"})


def test_the_reference_names_everything_public():
    text = (ROOT / "docs/api.md").read_text()
    names = [*nt.__all__, *nt.zoo.__all__, *nt.adjoints.__all__, *nt.solvers.__all__]
    names += nt.strategies.__all__
    assert [name for name in names if not re.search(rf"\b{name}\b", text)] == []


def test_every_config_key_is_described():
    text = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    configs = "".join(
        (ROOT / f"conf/{name}.yaml").read_text() for name in ("config", "plan", "sweep")
    )
    keys = set(re.findall(r"^(\w+):", configs, re.M)) - {"defaults"}
    assert [key for key in keys if f"`{key}" not in text] == []


def test_links_between_pages_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]

    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (
                page,
                name,
                anchor,
            )
