"""Every example at a small size, and every Python block of the README and the docs."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
CLAIMS = {
    "tridiagonal.py": r"(?s)colors: 3\nbands exact: True\nrelative residual: \S+e-1[2-9]",
    "few_colors.py": r"(?s)fwd: 2 colors.*True.*rev: 2 colors.*True.*1 color.*True",
    "grid_and_mesh.py": r"brusselator.*True\nminimal surface.*True",
    "two_processes.py": r"\(3, 16\), of which here: \(3, 8\)\nall-gather: False\nresidual: \S+e-1",
}
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example(path, capsys):
    runpy.run_path(str(path))["main"](16)
    assert re.search(CLAIMS[path.name], capsys.readouterr().out)


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_page(page, tmp_path, monkeypatch):
    """A page's blocks run in order, as one script."""
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(compile(block, str(page), "exec"), names)
    assert "jaxjac" in names
