"""The manual's code runs and prints what it shows, its figures are current, and its names exist."""

import re
import runpy
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from public import MODULES, public_objects

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
figures = SimpleNamespace(**runpy.run_path(str(DOCS / "figures.py")))


def read(page):
    return page.read_text(encoding="utf-8")


def uses_nnx(page):
    return any("nnx" in block.code for block in figures.blocks(page))


def case(page):
    """The thorough tests run on the newest JAX, which Flax NNX may not support yet."""
    quick = page.name in ("README.md", "tutorial.md") or uses_nnx(page)
    return pytest.param(page, id=page.name, marks=[] if quick else pytest.mark.thorough)


@pytest.mark.parametrize("page", [case(page) for page in PAGES if any(figures.blocks(page))])
def test_code_blocks(page, request):
    if uses_nnx(page):
        request.getfixturevalue("nnx")
    if figures.data_files(page):
        request.getfixturevalue("data")
    figures.run(page, on_figure=lambda block: None)


def test_every_figure_comes_from_the_code_on_a_page():
    blocks = [block for page in PAGES for block in figures.blocks(page) if block.figure]
    shown = {page.parent / path for page in PAGES for path in re.findall(r"!\[[^\]]*\]\((.*?)\)", read(page))}
    assert sorted(block.figure for block in blocks) == sorted(shown) == sorted(DOCS.glob("figures/*"))
    stale = [block.figure.name for block in blocks if figures.recorded_digest(block.figure) != block.digest]
    assert not stale, "Run python docs/figures.py"


def test_the_reference_lists_every_public_name_once():
    public = {f"{module.__name__}.{name}" for module in MODULES for name in module.__all__} | {"jaxconf.plot"}
    listed = re.findall(r"`([\w.]+)`", read(DOCS / "reference.md"))
    assert sorted(f"jaxconf.{name}" for name in listed) == sorted(public)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_names_and_links_lead_somewhere(page):
    modules = "|".join(module.__name__.removeprefix("jaxconf.") for module in MODULES[1:])
    names = re.findall(rf"`(?:\w+=)?((?:{modules})\.(?!py`)\w+)", read(page))
    assert {f"jaxconf.{name}" for name in names} <= {name for name, _ in public_objects()}
    for target in re.findall(r"\]\((?!https?:)([\w./-]+)[)#]", read(page)):
        assert (page.parent / target).exists(), target


def test_the_packaged_description_has_no_relative_link():
    hook = tomllib.loads(read(ROOT / "pyproject.toml"))["tool"]["hatch"]["metadata"]["hooks"]
    text = read(ROOT / "README.md")
    for change in hook["fancy-pypi-readme"]["substitutions"]:
        text = re.sub(change["pattern"], change["replacement"], text)
    assert "(`docs/tutorial.md`)" in text
    assert not re.search(r"\]\((?!https?:)", text)
