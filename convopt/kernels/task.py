"""What a kernel's native form is given: where to read, where to write, and which part to do."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

from convopt.arithmetic.epilogue import Epilogue, Operand
from convopt.codegen.code import Code
from convopt.codegen.saturation import can_saturate, saturated
from convopt.codegen.values import Flag, Index, Pointer, Vector
from convopt.kernels.encoding import Encoding
from convopt.kernels.window import Frame, Span

# A longer epilogue needs more registers than a tile leaves free, and is slow to generate unrolled.
_LONGEST_UNROLLED_EPILOGUE = 8


@dataclass(frozen=True)
class FeatureMap:
    """One image, channels last. Pixels are numbered row by row."""

    origin: Pointer
    pitch: Index  # elements from one pixel to the next

    def at(self, pixel: Index, channel: Index = 0) -> Pointer:
        address: Pointer = self.origin + pixel * self.pitch + channel
        return address


@dataclass(frozen=True)
class Sink:
    """Takes a kernel's results, applies the epilogue in registers, and stores them."""

    code: Code
    output: FeatureMap
    epilogue: Epilogue
    operands: tuple[FeatureMap, ...]

    @property
    def narrows_in_fours(self) -> bool:
        """Whether results become bytes by saturating packs, which take four vectors at a time."""
        rounding = self.epilogue.rounding
        return bool(rounding and rounding.only_saturates) and can_saturate(self.code)

    def at(self, pixel: Index, channel: Index = 0) -> "Sink":
        """This sink with its origin moved, so that small offsets from there cost nothing."""
        operands = [
            FeatureMap(_address(kind, operand, pixel, channel), operand.pitch)
            for kind, operand in zip(self.epilogue.operands, self.operands, strict=True)
        ]
        output = FeatureMap(self.output.at(pixel, channel), self.output.pitch)
        return replace(self, output=output, operands=tuple(operands))

    def spaced(self, step: int) -> "Sink":
        """A view of this sink that addresses every `step`-th pixel."""
        output, *operands = (
            FeatureMap(each.origin, each.pitch * step) for each in (self.output, *self.operands)
        )
        return replace(self, output=output, operands=tuple(operands))

    def prefetch(self, pixels: int) -> None:
        """Prefetch a cache line for each of `pixels` pixels, in the output and in any residuals."""
        residuals = [
            operand
            for kind, operand in zip(self.epilogue.operands, self.operands, strict=True)
            if kind.per_pixel and kind.per_channel
        ]
        for each in (self.output, *residuals):
            for pixel in range(pixels):
                each.at(pixel).prefetch()

    def put(self, value: Vector, mask: Flag | None, pixel: Index = 0, channel: Index = 0) -> None:
        result = self.epilogue.apply(self.code, value, self._operands(mask, pixel, channel))
        self._store(result.convert(self.output.origin.element), mask, pixel, channel)

    def put_tile(
        self, values: Sequence[Vector], pixels: int, mask: Flag | None, wanted: Index = None
    ) -> None:
        """Store vectors for consecutive pixels, in order. `mask` applies to each pixel's last.

        Only the first `wanted` pixels are stored, if that is given.
        """
        code, vectors = self.code, len(values) // pixels
        is_short = self.epilogue.cost <= _LONGEST_UNROLLED_EPILOGUE or pixels == 1
        if is_short and wanted is None:
            self._put_pixels(values, pixels, mask)
        elif is_short and pixels <= 6:
            for pixel in range(pixels):
                with code.when(pixel == 0 or wanted > pixel):
                    self.at(pixel)._put_pixels(values[pixel * vectors :][:vectors], 1, mask)
        else:
            for pixel, row in code.each_row(values, vectors, pixels if wanted is None else wanted):
                self.at(pixel)._put_pixels(row, 1, mask)

    def _put_pixels(self, values: Sequence[Vector], pixels: int, mask: Flag | None) -> None:
        code, epilogue, vectors = self.code, self.epilogue, len(values) // pixels
        places = [
            (mask if index == vectors - 1 else None, pixel, index * code.lanes)
            for pixel, index in product(range(pixels), range(vectors))
        ]
        pairs, rounding = zip(values, places, strict=True), epilogue.rounding
        if rounding and self.narrows_in_fours and len(values) > 1:
            steps = [
                epilogue.unrounded(code, value, self._operands(*place)) for value, place in pairs
            ]
            results = saturated(code, steps, rounding.zero, epilogue.dtype)
            for result, place in zip(results, places, strict=True):
                self._store(result, *place)
        else:
            for value, place in pairs:
                self.put(value, *place)

    def _operands(self, mask: Flag | None, pixel: Index, channel: Index) -> list[Vector]:
        lanes, values = self.code.lanes, []
        for kind, operand in zip(self.epilogue.operands, self.operands, strict=True):
            address = _address(kind, operand, pixel, channel)
            stored = address.load(lanes, mask) if kind.per_channel else address.broadcast(lanes)
            values.append(Encoding(kind.dtype).decode(stored))
        return values

    def _store(self, result: Vector, mask: Flag | None, pixel: Index, channel: Index) -> None:
        if mask is not None and self.epilogue.dtype in ("int8", "uint8"):
            # LLVM 22 writes four bytes for a narrowed store whose mask it knows to be one lane.
            mask &= self.code.opaque_true_mask()
        self.output.at(pixel, channel).store(result, mask)


@dataclass(frozen=True)
class Task:
    code: Code
    frame: Frame
    source: FeatureMap
    sink: Sink
    weights: Pointer
    scratch: Pointer
    rows: Span  # of the output
    part: Index  # which of the `parts` shares of the output channels this task computes
    parts: Index
    cut: Index = 0  # which of the `cuts` shares of the rows' pixels or tiles it computes
    cuts: Index = 1

    @property
    def pixels(self) -> Span:
        return self.cut_of(self.rows.scaled(self.frame.out_columns))

    def cut_of(self, units: Span) -> Span:
        """This task's share of `units`, the pixels or tiles of its rows."""
        if isinstance(self.cuts, int):
            return units
        return Span(*(units.begin + (self.cut + end) * units.size // self.cuts for end in (0, 1)))

    def on_slices(self, source: Index, result: Index) -> "Task":
        """The 2-D task from slice `source` to slice `result`. An outside source is all padding."""
        frame, of_slice = self.frame, self.frame.of_slice
        assert of_slice is not None
        rows = self.code.integer(source).within(frame.in_rows).select(of_slice.in_rows, 0)
        return replace(
            self,
            frame=of_slice._replace(in_rows=rows),
            source=FeatureMap(self.source.at(source * frame.in_columns), self.source.pitch),
            sink=self.sink.at(result * frame.out_columns),
            rows=Span(0, of_slice.out_rows),
        )

    def share(self, units: int) -> Span:
        """This task's share, when threads divide the output channels."""
        return Span(self.part * units // self.parts, (self.part + 1) * units // self.parts)


def _address(kind: Operand, operand: FeatureMap, pixel: Index, channel: Index) -> Pointer:
    return operand.at(pixel if kind.per_pixel else 0, channel if kind.per_channel else 0)
