"""The entry point: progress on stderr, and one message for each error that a user can cause."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import click

from convopt import __version__, progress
from convopt.cli import machine_commands, model_commands
from convopt.errors import ConvoptError
from convopt.text import printable


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        if sys.stderr.isatty():
            progress.tracker.set(_progress_bar)
        try:
            return super().invoke(context)
        except (ConvoptError, MemoryError) as error:
            click.echo(f"convopt: {printable(str(error))}", err=True)
            context.exit(2)


def _progress_bar(items: Sequence[Any], description: str) -> Iterable[Any]:
    from rich.console import Console
    from rich.progress import track

    # A loop inside a tracked one shows no bar of its own.
    outer = progress.tracker.set(lambda inner, _: inner)
    try:
        yield from track(items, description, console=Console(stderr=True), transient=True)
    finally:
        progress.tracker.reset(outer)


@click.group(
    cls=_Commands,
    commands=[*model_commands.COMMANDS, *machine_commands.COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="convopt")
def main() -> None:
    """Compile a convolutional network from ONNX, explain each decision, and run it."""
