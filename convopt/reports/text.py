"""Numbers and users' names as text for a terminal."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len

from convopt.support.text import printable

WIDTH = 100


def shortened(text: str, width: int) -> str:
    """Cut at the front, since the names of layers differ at their ends."""
    text = printable(text)
    if cell_len(text) <= width:
        return text
    text = text[-width:]
    while cell_len(text) > width - 2:
        text = text[1:]
    return ".." + text


def table(
    header: Sequence[str], rows: Iterable[Sequence[str]], numeric: str, flexible: Sequence[int] = ()
) -> str:
    """`numeric` has a > for each right-aligned column. `flexible` ones give way to fit WIDTH."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for _ in range(sum(widths) + 2 * (len(widths) - 1) - WIDTH if flexible else 0):
        widest = max(flexible, key=widths.__getitem__)
        widths[widest] = max(widths[widest] - 1, 6)

    def aligned(cell: str, width: int, mark: str) -> str:
        cell = shortened(cell, width)
        gap = " " * (width - cell_len(cell))
        return gap + cell if mark == ">" else cell + gap

    return "\n".join("  ".join(map(aligned, line, widths, numeric)).rstrip() for line in lines)


def shape_text(shape: Sequence[int] | None) -> str:
    return "?" if shape is None else "x".join(map(str, shape)) or "scalar"


def duration(seconds: float) -> str:
    return quantity(seconds, "s")


def quantity(value: float, unit: str) -> str:
    """Three significant digits and an SI prefix."""
    for scale, prefix in (
        (1e9, "G"),
        (1e6, "M"),
        (1e3, "k"),
        (1, ""),
        (1e-3, "m"),
        (1e-6, "u"),
        (1e-9, "n"),
        (1e-12, "p"),
    ):
        if abs(value) >= scale * 0.9995:
            return f"{float(f'{value / scale:.3g}'):g} {prefix}{unit}".strip()
    return f"{value:.3g} {unit}".strip()


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
