"""The manual's examples run, and its lists are the product's."""

import re
from pathlib import Path

import onnx
import pytest

from convopt.algorithms import ALGORITHMS
from convopt.cli.main import main
from convopt.compiler.pipeline import PIPELINE
from convopt.operators import OPERATORS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_python_examples_run(page, tmp_path, monkeypatch):
    (tmp_path / "samples").symlink_to(ROOT / "samples")
    monkeypatch.chdir(tmp_path)
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(example, {})


def test_links_lead_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name}: {link}"


def test_everything_is_listed():
    options = {
        name
        for command in main.commands.values()
        for option in command.params
        for name in option.opts[:1]
        if name[0] == "-"
    }
    listed = {
        "models.md": filter(onnx.defs.has, OPERATORS),
        "algorithms.md": ALGORITHMS,
        "architecture.md": PIPELINE,
        "command-line.md": [*main.commands, *options],
    }
    for page, names in listed.items():
        assert set(names) <= set(re.findall(r"[\w-]+", (ROOT / "docs" / page).read_text())), page
