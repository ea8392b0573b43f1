"""The launches of a product with weights: the shape of its tiles, and who computes it."""

from dataclasses import dataclass
from typing import NamedTuple

from engine.backends.triton.device import GpuInfo
from engine.backends.triton.kernels import products
from engine.backends.triton.launch import Argument, Call, Command, Launch, blocks, power_of_two, warps_for
from engine.backends.triton.memory import Arena, Buffer
from engine.backends.triton.weights import RUN, Packed

THIN_ROWS = 64  # up to here a product's time is that of reading its weights
_MOST_SPLITS = 8
_FINISH_COLUMNS = 1024


class NextNorm(NamedTuple):
    """The RMSNorm that the next op applies to this one's output."""

    out: Buffer
    gain: Buffer
    eps: float


class Choices(NamedTuple):
    """What kernels.routing.enlist has written, for `experts` experts that are held here."""

    members: Buffer
    counts: Buffer
    experts: int
    active: int
    usual: int  # choices that name one expert, if routing is even


@dataclass(frozen=True)
class Products:
    """For values of `rows` rows."""

    gpu_info: GpuInfo
    arena: Arena
    rows: int

    def linear(
        self,
        out: Buffer,
        x: Buffer,
        matrix: Packed,
        bias: Buffer | None,
        residual: Buffer | None,
        norm: NextNorm | None,
    ) -> tuple[list[Command], bool]:
        """Also says whether `norm` has been applied, which is when that takes no launch of its own."""
        rows, last = self.rows, {"bias": bias, "residual": residual}
        if rows > THIN_ROWS and matrix.format == x.dtype == out.dtype:
            plain = not (bias or residual or matrix.gated)
            terms = out if plain else self.arena.reserve("terms", rows * matrix.n, x.dtype)
            call = Call(lambda device: device.matmul(terms, x, matrix.values, matrix.k))
            if plain:
                return [call], False
            return [call, self.finish(out, terms, matrix.n, matrix.gated, norm, **last)], bool(norm)
        tile = self._tile(matrix, x, rows)
        programs = blocks(rows, tile.tokens) * blocks(matrix.n, tile.outputs)
        splits = min(
            tile.resident * self.gpu_info.multiprocessors // programs, blocks(matrix.k, tile.columns), _MOST_SPLITS
        )
        if programs >= self.gpu_info.multiprocessors or splits <= 1:
            return [self._multiply(out, x, matrix, tile, blocks(rows, tile.tokens), 1, **last)], False
        terms = self.arena.reserve("terms", rows * splits * matrix.n, "float32")
        partial = self._multiply(terms, x, matrix, tile, blocks(rows, tile.tokens), splits, SPLITS=splits, GATED=False)
        return [partial, self.finish(out, terms, matrix.n, matrix.gated, norm, **last)], bool(norm)

    def each_head(self, out: Buffer, x: Buffer, bank: Packed, heads: int) -> Launch:
        tile = self._tile(bank, x, self.rows)
        tiles = blocks(self.rows, tile.tokens)
        return self._multiply(out, x, bank, tile, tiles, heads, HEADS=heads, X_STRIDE=x.count // self.rows)

    def each_expert(self, out: Buffer, x: Buffer, bank: Packed, choices: Choices) -> Launch:
        """x has a row for each token, or for each choice."""
        tile, count = self._tile(bank, x, min(2 * choices.usual, self.rows)), self.rows * choices.active
        tiles = min(count, choices.experts + count // tile.tokens, choices.experts * blocks(self.rows, tile.tokens))
        lists = {"members": choices.members, "counts": choices.counts}
        shared_by = count * bank.k // x.count
        return self._multiply(out, x, bank, tile, tiles, 1, EXPERTS=choices.experts, SHARED_BY=shared_by, **lists)

    def finish(
        self, out: Buffer, terms: Buffer, n: int, gated: bool, norm: NextNorm | None, **given: Argument
    ) -> Launch:
        block = power_of_two(n) if norm else min(max(power_of_two(n), 2), _FINISH_COLUMNS)
        named: dict[str, Argument] = {"routes": None, "bias": None, "first_expert": 0, "experts": 0}
        named |= dict(zip(("normed", "gain", "eps"), norm or (None,) * 3, strict=True)) | given
        named |= {"N": n, "TERMS": terms.count // (self.rows * n), "GATED": gated, "BLOCK": block}
        return Launch(
            products.finish, (self.rows, blocks(n, block)), warps_for(2 * block), 1, out=out, terms=terms, **named
        )

    def _tile(self, matrix: Packed, x: Buffer, rows: int) -> "_Tile":
        """A thin tile keeps as many weights in flight as leaves room for a second program on its multiprocessor."""
        exact = "float32" in (x.dtype, matrix.format)
        short = matrix.scales and matrix.k <= 4 * RUN  # the compiler unrolls such a loop, and a wide tile then spills
        tokens = min(max(power_of_two(rows), 16), THIN_ROWS if exact or short else 128)
        thin = tokens <= THIN_ROWS
        if matrix.scales:
            columns = matrix.run
        else:
            columns = min(32 if exact else RUN if thin else 64, max(power_of_two(matrix.k), 16))
        outputs, resident = (64, 2) if thin else (128, 1)
        weight_bytes = 2 / matrix.pieces if matrix.scales else matrix.values.item_bytes
        stage = int(columns * (outputs * weight_bytes + tokens * x.item_bytes))
        stages = min(max(self.gpu_info.shared_bytes // resident // stage, 3), 8 if thin else 4)
        return _Tile(tokens, outputs, columns, 4 if thin else 8, stages, resident)

    def _multiply(
        self, out: Buffer, x: Buffer, matrix: Packed, tile: "_Tile", tiles: int, parts: int, **given: Argument
    ) -> Launch:
        named: dict[str, Argument] = dict.fromkeys(("bias", "residual", "members", "counts"))
        named |= {"out": out, "x": x, "weights": matrix.values, "scales": matrix.scales, "rows": self.rows}
        named |= {"N": matrix.n, "K": matrix.k, "STRIDE": matrix.stride, "FORMAT": matrix.format, "GROUP": matrix.group}
        named |= {"GATED": matrix.gated, "X_STRIDE": matrix.k, "HEADS": 1, "SPLITS": 1, "EXPERTS": 0, "SHARED_BY": 1}
        named |= {"BLOCK_M": tile.tokens, "BLOCK_N": tile.outputs, "BLOCK_K": tile.columns, "PIECES": matrix.pieces}
        grid = tiles, blocks(matrix.n, tile.outputs), parts
        return Launch(products.multiply, grid, tile.warps, tile.stages, **named | given)


class _Tile(NamedTuple):
    tokens: int
    outputs: int
    columns: int
    warps: int
    stages: int
    resident: int  # programs on one multiprocessor
