"""The options that commands share, and their translation to the API's keywords."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])


def _shapes(
    context: click.Context, parameter: click.Parameter, specs: tuple[str, ...]
) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for spec in specs:
        name, _, sizes = spec.rpartition("=")
        parts = [part.strip() for part in sizes.strip("[]()").replace("x", ",").split(",")]
        if not name or not all(part.isdecimal() for part in parts):
            raise click.BadParameter(f"{spec!r} is not like x=1,3,224,224")
        shapes[name] = tuple(map(int, parts))
    return shapes


def _algorithms(
    context: click.Context, parameter: click.Parameter, specs: tuple[str, ...]
) -> dict[str, str]:
    return {pattern or "*": name for pattern, _, name in (spec.rpartition("=") for spec in specs)}


def _stacked(*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


takes_model = _stacked(
    click.argument("model", type=click.Path(path_type=Path, readable=False)),
    click.option(
        "--input-shape",
        "input_shapes",
        multiple=True,
        callback=_shapes,
        metavar="NAME=1,3,H,W",
        help="The shape to cost a dynamic input at.",
    ),
    click.option("--target", metavar="NAME|FILE", help="The machine to cost for.  [default: host]"),
    click.option("--threads", type=click.IntRange(1), help="[default: the target's cores]"),
    click.option("--cost-model", metavar="NAME", help="What to minimise.  [default: latency]"),
    click.option(
        "--algorithm",
        multiple=True,
        callback=_algorithms,
        metavar="[GLOB=]NAME",
        help="Force an algorithm wherever it applies.",
    ),
    click.option("--disable", multiple=True, metavar="PASS", help="Leave out a pass."),
    click.option(
        "--pass", "passes", multiple=True, metavar="PASS", help="Run an installed pass of your own."
    ),
)
takes_inputs = click.option(
    "--input",
    "inputs",
    multiple=True,
    metavar="[NAME=]FILE",
    help="An input, as .npy, .npz or ONNX .pb.",
)
takes_backend = click.option(
    "--backend",
    type=click.Choice(["native", "numpy", "bit-true"]),
    default="native",
    show_default=True,
)
takes_json = click.option("--json", "as_json", is_flag=True, help="Write JSON.")
