"""The manual's examples run, and its lists are the product's."""

import re
import shutil
from pathlib import Path

import onnx
import pytest
from click.testing import CliRunner

from convopt.algorithms.catalogue import ALGORITHMS, LISTED
from convopt.cli.main import main
from convopt.compiler.pipeline import PIPELINE
from convopt.operators import OPERATORS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# A time with its unit, a share, or the rate that ends a row of a profile.
TIMING = re.compile(r"[\d.]+ [mnu]?s\b|<?[\d.]+%|(?<=s) +[\d.]+$")


def comparable(output, is_measured):
    """The lines, without their alignment. Measured timings are left out too; estimates stay."""
    lines = (TIMING.sub("", line) if is_measured else line for line in output.splitlines())
    return [" ".join(line.split()) for line in lines]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_python_examples_run(page, tmp_path, monkeypatch):
    (tmp_path / "samples").symlink_to(ROOT / "samples")
    monkeypatch.chdir(tmp_path)
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(example, {})


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```console" in page.read_text()], ids=lambda page: page.name
)
def test_console_examples_print_what_is_shown(page, tmp_path, monkeypatch):
    (tmp_path / "samples").mkdir()
    for sample in (ROOT / "samples").glob("*.onnx"):
        shutil.copy(sample, tmp_path / "samples")
    monkeypatch.chdir(tmp_path)
    for command, shown in re.findall(
        r"```console\n\$ convopt (.*?)\n(.*?)```", page.read_text(), re.DOTALL
    ):
        result = CliRunner().invoke(main, command)
        assert result.exit_code == 0
        is_measured = command.startswith("bench")
        pattern = "".join(
            r"(?:.*\n)*" if line == "..." else re.escape(line) + "\n"
            for line in comparable(shown, is_measured)
        )
        printed = "".join(f"{line}\n" for line in comparable(result.stdout, is_measured))
        assert re.fullmatch(pattern, printed), f"{command} now prints:\n{result.stdout}"


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for link, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            there = page.parent / link if link else page
            assert there.exists(), f"{page.name}: {link}"
            headings = re.findall(r"^#+ (.*)", there.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [
                re.sub(r"[^\w-]", "", text.lower().replace(" ", "-")) for text in headings
            ]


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
        "error-budget.md": [kind.variant or kind.name for kind in LISTED if kind.is_lossy],
        "architecture.md": PIPELINE,
        "command-line.md": [*main.commands, *options],
    }
    for page, names in listed.items():
        assert set(names) <= set(re.findall(r"[\w-]+", (ROOT / "docs" / page).read_text())), page
