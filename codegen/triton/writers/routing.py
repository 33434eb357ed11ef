"""Top-k, and moves of the columns that a row's own ids name."""

from specc.codegen.triton.source import KernelSource, TritonMatrix, writes
from specc.codegen.triton.tiles import power_of_two
from specc.codegen.triton.writers.rowwise import each_element


@writes("top_k")
def top_k(
    s: KernelSource, values: TritonMatrix, columns: TritonMatrix, x: TritonMatrix, count: int, groups: int = 1
) -> None:
    width = x.width // groups
    block = power_of_two(width, 32, 4096)
    s.each_row(x, groups, warps=max(block // 256, 1))  # never so many that two threads hold one element
    results = (f"{each['row']} + tile * {count}" for each in (values, columns))
    s.call("scores.rank", *results, f"{x['row']} + tile * {width}", count, 0.0, width, block)


@writes("take_columns")
def take_columns(s: KernelSource, out: TritonMatrix, x: TritonMatrix, ids: TritonMatrix) -> None:
    each_element(s, out, out.width)
    out.store("row", x.load("row", f"tl.minimum(tl.maximum({ids.load('row')}, 0), {x.width - 1})"))


@writes("put_columns")
def put_columns(
    s: KernelSource, out: TritonMatrix, x: TritonMatrix, ids: TritonMatrix, values: TritonMatrix
) -> None:
    each_element(s, out, out.width)
    s.write(f"result = {x.load('row')}")
    with s.block(f"for place in range({ids.width}):"):
        s.write(f"is_named = columns == tl.load({ids['row']} + place)")
        s.write(f"result = tl.where(is_named, tl.load({values['row']} + place), result)")
    out.store("row", "result")


@writes("convert")
def convert(s: KernelSource, out: TritonMatrix, x: TritonMatrix, dtype: str) -> None:
    each_element(s, out, out.width)
    out.store("row", f"{x.load('row')}.to(tl.{dtype})")
