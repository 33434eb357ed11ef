"""Where the host finds a program's named buffers, row counts and state."""

from collections import Counter
from dataclasses import dataclass

from torch.fx import Node

from specc.codegen.weights.packing import PANEL, panel_bytes
from specc.ir import ops
from specc.ir.errors import CompileError
from specc.ir.graph import arguments, calls, inputs, outputs, type_of
from specc.ir.op import Op
from specc.ir.ops.round.looping import LOOPED_ROUNDS, entry_width
from specc.ir.program import Program
from specc.ir.schemes import is_quantized, scheme_of
from specc.ir.types import ITEM_BYTES, PAGE_SIZE, Type
from specc.runtime.artifact.plan import LaunchPlan, LoopLog, PlacedMatrix
from specc.runtime.artifact.tables import COLUMNS

ALIGNMENT = 64
COUNT_BYTES = ALIGNMENT  # a line for each count
# The large and rarely used come first among results and last among inputs, where a copy can leave them out.
_RESULTS = (
    "logprobs",
    "top_ids",
    "outcome",
    "committed",
    "sources",
    "drafts",
    "draft_parents",
    "confidences",
    "origins",
    "log",
)
_INPUTS = (
    "rows",
    "tokens",
    "scored",
    "sequences",
    "sampling",
    "end_ids",
    "slot_table",
    "window_table",
    "page_table",
    "bias_ids",
    "bias_values",
    "masks",
)


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def pitch_of(type_: Type) -> int:
    """Rows of floats are padded, so that kernels store whole vectors."""
    is_dense = type_.dtype == "int32" or type_.is_state
    return type_.width if is_dense else round_up(type_.width, PANEL)


def bytes_of(type_: Type) -> int:
    if is_quantized(type_.dtype):
        return -(-type_.capacity // PANEL) * panel_bytes(type_.width, scheme_of(type_.dtype))
    return round_up(type_.capacity * pitch_of(type_) * ITEM_BYTES[type_.dtype], ALIGNMENT)


def placed(type_: Type, offset: int) -> PlacedMatrix:
    return PlacedMatrix(type_.extent, type_.capacity, type_.width, type_.dtype, offset, pitch_of(type_))


def first_version(node: Node) -> Node:
    """The value that this one has superseded, through any number of updates in place."""
    while node.op == "call_function":
        call, result = (node, 0) if isinstance(node.target, Op) else arguments(node)
        assert isinstance(call.target, Op)
        if result not in call.target.updates:
            break
        node = arguments(call)[call.target.updates[result]]
    return node


@dataclass(frozen=True)
class Layout:
    """Offsets in bytes.

    The arena holds a round's results, the counts, its inputs, other buffers, and from `end` on temporaries.
    So one copy takes results and counts down from a GPU, and one takes counts and inputs up.

    The pool holds each kind of state in turn. Within a kind, an array lies at its offset times the number of
    pages or slots.
    """

    program: Program
    counts: dict[str, int]
    buffers: dict[str, int]
    transfers: tuple[int, int]  # where the counts start and end
    tables_end: int
    end: int
    state: dict[str, int]
    page_bytes: int

    def describe(self, arena_bytes: int) -> LaunchPlan:
        """What the runtime needs in order to drive a round, whatever the back end."""
        program = self.program
        types = program.buffers() | program.state()
        loops = "loop" in program.schedules
        return LaunchPlan(
            arena_bytes=arena_bytes,
            page_bytes=self.page_bytes,
            page_size=PAGE_SIZE,
            counts=self.counts,
            transfers=self.transfers,
            tables_end=self.tables_end,
            buffers={name: placed(types[name], offset) for name, offset in self.buffers.items()},
            state={name: placed(types[name], offset) for name, offset in self.state.items()},
            columns=COLUMNS,
            schedules={kind: tuple(entries) for kind, entries in program.schedules.items()},
            drafter=program.drafter,
            loop=LoopLog(LOOPED_ROUNDS, entry_width(types["committed"].width - 1)) if loops else None,
            window=_window(program),
        )


def _window(program: Program) -> int:
    readers = (arguments(node) for graph in program.entries.values() for node in calls(graph, ops.attention))
    return max((x[4].reach.span for x in readers if type_of(x[1]).extent == "window_pages"), default=0)


def lay_out(program: Program) -> Layout:
    found = (node.meta.get("type") for graph in program.entries.values() for node in graph.nodes)
    types = [each for each in found if isinstance(each, Type) and each.extent]
    if any(each.capacity * pitch_of(each) >= 1 << 31 for each in types):  # kernels index them in 32 bits
        raise CompileError("a round's logits would have over 2**31 elements; lower --max-batch-tokens")
    extents = dict.fromkeys(str(each.extent) for each in types)
    types_by_name, buffers, end = program.buffers(), dict[str, int](), 0
    for name in filter(types_by_name.__contains__, _RESULTS):
        buffers[name], end = end, end + bytes_of(types_by_name[name])
    counts = {extent: end + i * COUNT_BYTES for i, extent in enumerate(extents)}
    transfers = end, end + len(counts) * COUNT_BYTES
    end = transfers[1]
    for name in filter(types_by_name.__contains__, _INPUTS):
        buffers[name], end = end, end + bytes_of(types_by_name[name])

    tables_end = end
    for graph in program.entries.values():
        offsets: dict[Node, int] = {}  # one value may go by two names
        for name, node in [*inputs(graph).items(), *outputs(graph).items()]:
            if not type_of(node).is_state:
                if name not in buffers and first_version(node) not in offsets:
                    buffers[name], end = end, end + bytes_of(type_of(node))
                offset = buffers[name] if name in buffers else offsets[first_version(node)]
                buffers[name] = offsets[first_version(node)] = offset

    state, unit_bytes = {}, Counter[str | None]()
    for name, type_ in program.state().items():
        state[name] = unit_bytes[type_.extent]
        unit_bytes[type_.extent] += type_.width * ITEM_BYTES[type_.dtype]
    return Layout(program, counts, buffers, transfers, tables_end, end, state, unit_bytes["pages"])
