"""The examples that need no Lightning, and the Python blocks of the README and the docs."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture
def run_at_home(run_script, tmp_path):
    return lambda source: run_script(source, env={"HOME": str(tmp_path)}).stdout


def test_the_demo_finds_a_good_network(run_at_home):
    out = run_at_home((ROOT / "examples/digits.py").read_text())
    assert "Best config: {'lr': " in out
    assert float(re.search(r"Validation accuracy: ([\d.]+)%", out)[1]) > 96


def test_pbt_solves_the_toy_problem_that_grid_search_cannot(run_at_home):
    grid, pbt = map(
        float, re.findall(r"q = ([\d.]+)", run_at_home((ROOT / "examples/pbt_toy.py").read_text()))
    )
    assert grid == 0.39 and pbt > 1.19


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda p: p.name
)
def test_the_code_on_a_page_runs_with_no_failed_trial(page, run_script, tmp_path):
    done = run_script("\n".join(BLOCK.findall(page.read_text())), env={"HOME": str(tmp_path)})
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_on_a_page_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)\s]*)\)", BLOCK.sub("", page.read_text())
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings]
