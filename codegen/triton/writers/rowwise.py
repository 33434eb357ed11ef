"""Generated kernels for chains of elementwise ops, norms and moves of columns."""

from collections.abc import Sequence
from typing import Any

from specc.codegen.triton.source import KernelSource, TritonMatrix, writes
from specc.codegen.triton.tiles import blocks, power_of_two
from specc.codegen.triton.writers.quantized import write_row
from specc.codegen.weights import fragments
from specc.ir.formulas import Formula
from specc.ir.schemes import is_quantized

_BLOCK, _REDUCTION_BLOCK = 1024, 4096


def each_element(s: KernelSource, rows: TritonMatrix, width: int) -> None:
    """The lines after this know `row`, `columns` and `mask`."""
    block = power_of_two(width, most=_BLOCK)
    s.each_row(rows, blocks(width, block))
    s.write(f"columns = tile * {block} + tl.arange(0, {block})\nmask = columns < {width}")


@writes("pointwise", side_by_side=True, may_narrow=True)
def pointwise(s: KernelSource, out: TritonMatrix, formula: Formula, operands: Sequence[TritonMatrix]) -> None:
    each_element(s, out, out.width)
    out.store("row", s.formula(formula, [each.load("row") for each in operands]))


@writes("norm", may_narrow=True)
def norm(
    s: KernelSource,
    out: TritonMatrix,
    x: TritonMatrix,
    group: int,
    epsilon: float,
    centred: bool,
    epilogue: Formula,
    extras: Sequence[TritonMatrix],
) -> None:
    block = power_of_two(group, most=_REDUCTION_BLOCK)
    s.each_row(out, x.width // group, warps=power_of_two(block // 512, most=8))
    centre = f"rowwise.mean_power(values, 0.0, False, {group}, {block})" if centred else "0.0"
    s.write(f"""
        values = {x["row"]} + tile * {group}
        centre = {centre}
        scale = 1 / tl.sqrt_rn(rowwise.mean_power(values, centre, True, {group}, {block}) + {epsilon!r})
        for start in range(0, {group}, {block}):
    """)
    s.write(f"mask = start + tl.arange(0, {block}) < {group}")
    s.write(f"columns = tile * {group} + start + tl.arange(0, {block})")
    normed = f"({x.load('row')} - centre) * scale"
    out.store("row", s.formula(epilogue, [normed, *(each.load("row") for each in extras)]))


@writes("reduce")
def reduce(s: KernelSource, out: TritonMatrix, x: TritonMatrix, kind: str, group: int) -> None:
    block = power_of_two(group, most=_REDUCTION_BLOCK)
    s.each_row(out, min(out.width, 256), warps=power_of_two(block // 512, most=8))
    s.write(f"for column in range(tile, {out.width}, tl.num_programs(1)):")
    values = f"{x['row']} + column * {group}"
    mean = f"rowwise.mean_power({values}, 0.0, False, {group}, {block})"
    results = {
        "amax": f"rowwise.largest({values}, {group}, {block})",
        "mean": mean,
        "sum": f"{mean} * {group}",
    }
    s.call("tl.store", f"{out['row']} + column", results[kind])


def rotated(
    s: KernelSource,
    rows: TritonMatrix,
    x: TritonMatrix,
    cos: TritonMatrix,
    sin: TritonMatrix,
    norm: Sequence[Any] = (),
) -> str:
    """RoPE of some heads, after their `norm` if there is one.

    The lines after this know `row`, `columns` and `mask`.
    """
    size, lanes = cos.width, power_of_two(cos.width)
    heads = power_of_two(x.width // size, most=max(_BLOCK // lanes, 1))
    s.each_row(rows, blocks(x.width, heads * size))
    s.write(f"""
        within = tl.arange(0, {lanes})[None, :]
        columns = (tile * {heads} + tl.arange(0, {heads}))[:, None] * {size} + within
        mask = (columns < {x.width}) & (within < {size})
        others = columns - within + (within + {size // 2}) % {size}
        values, partners = {x.load("row")}, {x.load("row", "others")}
    """)
    values = ["values", "partners"]
    if norm:
        epsilon, centred, epilogue, extras = norm
        s.write(f"centre = tl.sum(values, 1, keep_dims=True) / {size}" if centred else "centre = 0.0")
        s.write("spread = tl.where(mask, values - centre, 0.0)")
        s.write(f"scale = 1 / tl.sqrt_rn(tl.sum(spread * spread, 1, keep_dims=True) / {size} + {epsilon!r})")
        values = [
            s.formula(
                epilogue, [f"({name} - centre) * scale", *(each.load("row", columns) for each in extras)]
            )
            for name, columns in zip(values, ("columns", "others"), strict=True)
        ]
    return f"rowwise.rotated({', '.join(values)}, {cos['row']}, {sin['row']}, within, {size})"


@writes("rope", side_by_side=True, may_narrow=True)
def rope(s: KernelSource, out: TritonMatrix, x: TritonMatrix, *rotation: Any) -> None:
    out.store("row", rotated(s, out, x, *rotation))


@writes("lookup", side_by_side=True)
def lookup(
    s: KernelSource, out: TritonMatrix, table: TritonMatrix, indices: TritonMatrix, column: int
) -> None:
    entry = (
        f"entry = tl.minimum(tl.maximum(tl.load({indices['row']} + {column}), 0), {table.shape.capacity - 1})"
    )
    if is_quantized(table.shape.dtype):
        count = power_of_two(blocks(out.width, fragments.BLOCK), most=_BLOCK // fragments.BLOCK)
        s.each_row(out, blocks(out.width, count * fragments.BLOCK))
        s.write(entry)
        write_row(out, table, "entry", f"tile * {count}", count)
    else:
        each_element(s, out, out.width)
        s.write(entry)
        out.store("row", table.load("entry.to(tl.int64)"))


@writes("slice_columns")
def slice_columns(s: KernelSource, out: TritonMatrix, x: TritonMatrix, start: int, width: int) -> None:
    each_element(s, out, width)
    out.store("row", x.load("row", f"{start} + columns"))


@writes("gather_columns")
def gather_columns(s: KernelSource, out: TritonMatrix, x: TritonMatrix, columns: TritonMatrix) -> None:
    each_element(s, out, out.width)
    out.store("row", x.load("row", columns.load("0")))


@writes("concat", may_narrow=True)
@writes("gather_rows", side_by_side=True, may_narrow=True)
def join_rows(
    s: KernelSource,
    out: TritonMatrix,
    parts: Sequence[TritonMatrix],
    indices: TritonMatrix | None = None,
    default: TritonMatrix | None = None,
) -> None:
    each_element(s, out, max(part.width for part in parts))
    if indices:
        s.write(f"taken = tl.load({indices['row']})")
    start = 0
    for part in parts:
        mask, columns = f"columns < {part.width}", f"{start} + columns"
        values = part.load("tl.maximum(taken, 0)" if indices else "row", mask=mask)
        if default:
            values = f"tl.where(taken < 0, {default.load('0', columns, mask)}, {values})"
        out.store("row", values, columns, mask)
        start += part.width


@writes("spread")
def spread(
    s: KernelSource, out: TritonMatrix, values: TritonMatrix, columns: TritonMatrix, width: int
) -> None:
    block = power_of_two(width, most=_REDUCTION_BLOCK)
    s.each_row(out, blocks(width, block), warps=8)
    s.call(
        "rowwise.spread",
        out["row"],
        values["row"],
        columns["row"],
        f"tile * {block}",
        width,
        values.width,
        block,
    )
