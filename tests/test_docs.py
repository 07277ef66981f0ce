"""The docs name only flags, metrics, pages and files that exist, and the reference lacks none."""

import functools
import importlib
import re

import pytest
from absl import flags

from serving.metrics import LABELS, LATENCIES, SERIES
from tests.models import ROOT

REFERENCE = ROOT / "docs" / "reference.md"
CHANGELOG = ROOT / "CHANGELOG.md"
# These describe the present. The changelog may also name files that are gone.
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FOLDERS = (
    ".ci",
    "deploy",
    "docs",
    "experiments",
    "glm_jax",
    "kvstore",
    "serving",
    "sharding",
    "tests",
)
SOURCE_SUFFIXES = (".py", ".sh", ".yaml")


def prose(page):
    """A page without its fenced blocks of code."""
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def reference_rows(heading):
    """The rows of the reference's tables whose first column is `heading`, by their first cell."""
    rows = {}
    for block in prose(REFERENCE).split("\n\n"):
        if not block.startswith(f"| {heading} |"):
            continue
        header, _rule, *lines = block.splitlines()
        for line in lines:
            row = dict(zip(cells(header), cells(line), strict=True))
            name = row[heading].strip("`")
            assert name not in rows, f"{name} is listed twice"
            rows[name] = row
    return rows


def cells(line):
    return [cell.strip() for cell in line.split("|")[1:-1]]


def serving_flags():
    """Between them, these two commands import every module that defines a serving flag."""
    importlib.import_module("serving.__main__")
    importlib.import_module("serving.gateway")
    defined = {}
    for module, module_flags in flags.FLAGS.flags_by_module_dict().items():
        if module.split(".")[0] == "serving":
            defined.update({f"--{flag.name}": flag for flag in module_flags})
    return defined


def anchors(page):
    """The anchor of each heading, made as GitHub makes it."""
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@functools.cache
def repository_files():
    return [path.as_posix() for folder in FOLDERS for path in (ROOT / folder).rglob("*")]


def is_missing_path(text):
    """A path from the root must exist as written. A source file may be named by its path's end."""
    if "/" in text and text.split("/")[0] in FOLDERS:
        return not (ROOT / text).exists()
    if text.endswith(SOURCE_SUFFIXES):
        return not any(path.endswith(f"/{text}") for path in repository_files())
    return False


def is_module(name):
    path = ROOT / name.replace(".", "/")
    return path.with_suffix(".py").exists() or (path / "__main__.py").exists()


def test_the_reference_lists_every_flag():
    assert serving_flags().keys() - reference_rows("Flag").keys() == set()


def test_the_reference_lists_only_flags_that_exist():
    assert reference_rows("Flag").keys() - serving_flags().keys() == set()


def test_the_reference_has_the_default_of_every_numeric_flag():
    rows = reference_rows("Flag")
    for name, flag in serving_flags().items():
        if type(flag.default) in (int, float):
            documented = rows[name]["Default"].split(";")[0].replace(",", "")
            assert float(documented) == flag.default, name


def test_the_reference_lists_exactly_the_metrics_with_their_kinds():
    kinds = {name: "counter" if name.endswith("_total") else "gauge" for name in SERIES}
    kinds.update(dict.fromkeys(LATENCIES, "histogram"))
    assert {name: row["Kind"] for name, row in reference_rows("Series").items()} == kinds


def test_the_reference_has_the_labels_of_every_metric():
    for name, row in reference_rows("Series").items():
        assert tuple(re.findall(r"\w+", row["Other labels"])) == LABELS.get(name, ()), name


@pytest.mark.parametrize("page", [*PAGES, CHANGELOG], ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" in link:
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_repository_path_in_backticks_exists(page):
    spans = re.findall(r"`([^`]+)`", prose(page))
    paths = [span for span in spans if re.fullmatch(r"[\w./-]+", span)]
    assert [path for path in paths if is_missing_path(path)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_names_a_module_that_exists(page):
    modules = re.findall(r"python -m ([\w.]*\w)", page.read_text())
    project_modules = [name for name in modules if name.split(".")[0] in FOLDERS]
    assert [name for name in project_modules if not is_module(name)] == []
