"""Short convolutions and linear recurrences. Each is a kernel that reads the log, then one that writes it."""

from typing import Any

from specc.codegen.plan.gpu import Grid
from specc.codegen.triton.source import KernelSource, TritonMatrix, writes
from specc.codegen.triton.tiles import blocks, power_of_two
from specc.codegen.triton.writers.rowwise import each_element
from specc.ir.recurrence import Recurrence, log_offsets, padded

_TILE_ELEMENTS = 2048  # of state in a block, which holds two copies in registers
_COPIED_COLUMNS = 1024


def _own_row(s: KernelSource, rows: TritonMatrix, slot_table: TritonMatrix) -> None:
    s.write(f"own = {slot_table[f'common.field({rows}, row, common.SEQUENCE)']}")


def _each_sequence(s: KernelSource, slot_table: TritonMatrix, y: int, z: int = 1) -> None:
    """The lines after this know `own`. A round has at least as many rows, which size the grid."""
    s.kernel.grid = Grid(y, z, most=slot_table.shape.capacity)
    s.write(f"if tl.program_id(0) < tl.load({slot_table.count}):")
    s.write(f"own = {slot_table['tl.program_id(0)']}")


def _history(tail: TritonMatrix, log: TritonMatrix, x: TritonMatrix, rows: TritonMatrix) -> str:
    sizes = tail.width, log.width, padded(x.width), x.pitch
    return ", ".join(map(str, ("columns", "mask", tail, log, x, rows, "own", *sizes)))


@writes("convolve")
def convolve(
    s: KernelSource,
    out: TritonMatrix,
    tail: TritonMatrix,
    log: TritonMatrix,
    x: TritonMatrix,
    weights: TritonMatrix,
    rows: TritonMatrix,
    slot_table: TritonMatrix,
    dilation: int,
) -> None:
    each_element(s, out, out.width)
    _own_row(s, rows, slot_table)
    backs = range(tail.width // padded(x.width), -1, -dilation)
    terms = (
        f"{weights.load(str(number))} * recurrent.earlier(row, {back}, {_history(tail, log, x, rows)})"
        for number, back in enumerate(backs)
    )
    out.store("row", " + ".join(terms))


@writes("convolve")
def keep_inputs(s: KernelSource, *operands: Any) -> None:
    """Moves the tail on, oldest first, and then logs the drafts."""
    _, tail, log, x, _, rows, slot_table, _ = operands
    block = power_of_two(x.width, most=_COPIED_COLUMNS)
    _each_sequence(s, slot_table, blocks(x.width, block))
    s.write(f"columns = tl.program_id(1) * {block} + tl.arange(0, {block})\nmask = columns < {x.width}")
    entry, length = padded(x.width), tail.width // padded(x.width)
    s.write(f"""
        drafts = recurrent.first_draft(own)
        for place in range({length}):
            kept = recurrent.earlier(drafts - 1, {length - 1} - place, {_history(tail, log, x, rows)})
            tl.store(recurrent.new_tail({tail}, own, {tail.width}) + place * {entry} + columns, kept, mask)
            tl.debug_barrier()
        for row in range(drafts, recurrent.rows_end(own)):
            logged = recurrent.new_entry({log}, own, row, {log.width}, {entry})
            tl.store(logged + columns, {x.load("row")}, mask)
    """)


@writes("scan")
def scan(
    s: KernelSource,
    out: TritonMatrix,
    state: TritonMatrix,
    log: TritonMatrix,
    queries: TritonMatrix,
    keys: TritonMatrix,
    values: TritonMatrix,
    decays: TritonMatrix,
    rates: TritonMatrix | None,
    exponents: TritonMatrix | None,
    rows: TritonMatrix,
    slot_table: TritonMatrix,
    spec: Recurrence,
) -> None:
    channels = power_of_two(spec.key_width)
    columns = power_of_two(spec.value_width, most=max(_TILE_ELEMENTS // channels, 1))
    _each_sequence(s, slot_table, spec.heads, blocks(spec.value_width, columns))
    given = queries, keys, values, decays, rates or decays, exponents or decays
    offsets = log_offsets(each.width for each in (keys, values, decays, rates) if each)
    layout = *(each.pitch for each in (out, *given)), state.width, log.width, offsets[-1], *offsets[1:4]
    sizes = spec.heads // spec.key_heads, spec.key_width, spec.value_width
    options = exponents is not None, decays.width > spec.heads, rates is not None, channels, columns
    s.call("recurrent.scan", out, state, log, *given, rows, "own", *layout, *sizes, *options)


@writes("scan")
def log_drafts(s: KernelSource, *operands: Any) -> None:
    out, _, log, _, *given, _, rows, slot_table, _ = operands
    inputs = [each for each in given if each]
    *starts, width = log_offsets(each.width for each in inputs)
    each_element(s, out, max(each.width for each in inputs))
    _own_row(s, rows, slot_table)
    s.write("if row >= recurrent.first_draft(own):")
    s.write(f"entry = recurrent.new_entry({log}, own, row, {log.width}, {width})")
    for each, start in zip(inputs, starts, strict=True):
        mask = f"columns < {each.width}"
        s.call("tl.store", f"entry + {start} + columns", each.load("row", mask=mask), mask)
