"""Gathers or scatters rows. It selects the rows that need logits, pads a shard of logits, and moves KV pages.

Layout: `x` is [any, X_WIDTH], and `out` is [any, OUT_WIDTH].
Grid: (rows to copy, blocks of OUT_WIDTH). There is no loop.
"""

import triton
import triton.language as tl


@triton.jit
def copy_rows(
    out,
    x,
    out_rows,
    x_rows,
    OUT_WIDTH: tl.constexpr,
    X_WIDTH: tl.constexpr,
    FIRST_COLUMN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Sets out[out_rows[i]] = x[x_rows[i]], where an index list of None stands for i itself.

    The copy starts at FIRST_COLUMN of the output row, and the columns on both sides of it are set to zero.
    """
    out_row = tl.program_id(0)
    x_row = out_row
    if out_rows is not None:
        out_row = tl.load(out_rows + out_row)
    if x_rows is not None:
        x_row = tl.load(x_rows + x_row)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x_ptrs = x + x_row.to(tl.int64) * X_WIDTH + columns - FIRST_COLUMN
    values = tl.load(x_ptrs, (columns >= FIRST_COLUMN) & (columns < FIRST_COLUMN + X_WIDTH), 0)
    tl.store(out + out_row.to(tl.int64) * OUT_WIDTH + columns, values, columns < OUT_WIDTH)
