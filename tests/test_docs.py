"""The manual's examples run, its links lead somewhere, and its reference is complete."""

import enum
import inspect
import pkgutil
import re
import shlex

import pytest
from helpers import ROOT

import node_train as nt
from node_train import tasks
from node_train.cli import main

DOCS = ROOT / "docs"
PAGES = sorted(DOCS.rglob("*.md"))
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (nt, nt.adjoints, nt.solvers, nt.strategies, nt.zoo, tasks)
    for name in module.__all__
    if callable(getattr(module, name))
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def assert_pictures_are_made(page, folder):
    (picture,) = re.findall(r"!\[.*\]\((.*)\)", page.read_text())
    assert list(folder.rglob(picture))


@pytest.mark.wide_cases(
    "examples/", "budgets.md", "flows.md", "models.md", "planning.md", "stiff.md"
)
@pytest.mark.parametrize(
    "name", [page.relative_to(DOCS).as_posix() for page in PAGES if blocks(page, "python")]
)
def test_the_python_of_a_page_runs_as_one_script(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    exec(compile("\n".join(blocks(DOCS / name, "python")), name, "exec"), {"__name__": "__main__"})
    if name.startswith("examples/"):
        assert_pictures_are_made(DOCS / name, tmp_path)


# Each budget of a sweep costs two processes.
@pytest.mark.parametrize(
    "sweep_keys",
    [
        pytest.param(["budgets=[64MiB]"], id="one budget", marks=pytest.mark.wide),
        pytest.param([], id="as written", marks=pytest.mark.release),
    ],
)
def test_the_commands_of_the_hydra_example_run(sweep_keys, tmp_path, monkeypatch):
    page = DOCS / "examples/hydra-sweep.md"
    monkeypatch.chdir(tmp_path)
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/mine.yaml").write_text(*blocks(page, "yaml"))
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        _, verb, *keys = shlex.split(line)
        main([verb, *keys, *(sweep_keys if verb == "sweep" else [])])
    assert (tmp_path / "first/report.html").exists()
    assert_pictures_are_made(page, tmp_path)


def reference():
    """Each object that the reference shows, by its path, with the methods that it lists."""
    text = "".join(page.read_text() for page in DOCS.glob("reference/*.md"))
    found = {}
    for path, members in re.findall(r"^::: (\S+)(?:\s+options:\s+members: \[(.*)\])?", text, re.M):
        found[path] = entry = pkgutil.resolve_name(":".join(path.rsplit(".", 1)))
        found |= {f"{path}.{name}": getattr(entry, name) for name in re.findall(r"\w+", members)}
    return found


def test_the_reference_shows_everything_public():
    shown = list(reference().values())
    assert [path for path, entry in PUBLIC.items() if entry not in shown] == []


def is_called_by_users(entry):
    """Nobody calls an exception or an enum, or a class that a builder of the zoo makes."""
    if not inspect.isclass(entry):
        return True
    return entry in PUBLIC.values() and not issubclass(entry, (Exception, enum.Enum))


def undescribed_parameters(entry):
    constructor = entry.__init__ if inspect.isclass(entry) else entry
    names = getattr(entry, "_fields", None) or inspect.signature(constructor).parameters
    described = re.findall(r"^\s+\**(\w+):", entry.__doc__, re.M)
    return [name for name in names if name not in ("self", *described)]


def test_the_reference_describes_every_parameter():
    missing = {
        path: names
        for path, entry in reference().items()
        if is_called_by_users(entry) and (names := undescribed_parameters(entry))
    }
    assert missing == {}


def test_every_config_key_is_described():
    text = "".join(page.read_text() for page in PAGES)
    configs = "".join(
        (ROOT / f"conf/{name}.yaml").read_text() for name in ("config", "plan", "sweep")
    )
    keys = set(re.findall(r"^(\w+):", configs, re.M)) - {"defaults"}
    assert [key for key in keys if f"`{key}" not in text] == []


def test_links_between_pages_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]

    broken = []
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *PAGES]:
        for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, name, anchor))
    assert broken == []
