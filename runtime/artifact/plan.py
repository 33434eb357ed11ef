"""program.json: where a program's data lies, and what each entry point launches. Sizes are in bytes."""

import platform
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from specc.runtime.artifact.records import RecordError, from_json
from specc.runtime.artifact.tables import COLUMNS

PLAN_FILE = "program.json"
# The kinds of state, by the extent that counts their units, and the space in which launches address each.
STATE_SPACES = {"pages": "pool", "slots": "slots", "window_pages": "windows", "table": "table"}


def pages_for_window(window: int, page_size: int, max_rows: int, max_drafts: int) -> int:
    """The most that a sequence needs at once: for its window, and for a chunk of prefill or two blocks."""
    return 1 + sum(-(-each // page_size) for each in (window, max(max_rows, 2 * (max_drafts + 1))))


@dataclass(frozen=True)
class PlacedMatrix:
    extent: str | None  # the name of its row count; a weight has none
    capacity: int  # in rows
    width: int
    dtype: str
    offset: int
    pitch: int  # elements from one row to the next

    @property
    def row_bytes(self) -> int:
        """Unless it is quantized."""
        return self.pitch * (2 if self.dtype.endswith("16") else 4)


@dataclass(frozen=True)
class DrafterTraits:
    """What the engine must know of a drafter in order to schedule it."""

    max_steps: int = 0  # the longest chain of drafts
    drafts_in_blocks: bool = False  # one pass makes all its drafts, so it cannot stop early
    reads_states: bool = False  # the target's hidden states, so it cannot catch up on positions it skipped
    is_lookup: bool = False  # its steps only find what a tree finds anyway


@dataclass(frozen=True)
class LoopLog:
    """Of a program that runs several rounds in one call, and logs them."""

    rounds: int
    entry_width: int


@dataclass(frozen=True)
class LaunchPlan:
    """What every back end's plan has. `codegen/plan/layout.py` describes the arena and the pool."""

    arena_bytes: int
    page_bytes: int
    page_size: int  # positions
    counts: Mapping[str, int]  # where each row count is, in the arena
    transfers: tuple[int, int]  # where the counts start and end
    tables_end: int
    buffers: Mapping[str, PlacedMatrix]
    state: Mapping[str, PlacedMatrix]
    columns: Mapping[str, tuple[str, ...]]  # of each index table, in this program's order
    schedules: Mapping[str, tuple[str, ...]]  # the entry points of each kind of round
    drafter: DrafterTraits
    loop: LoopLog | None
    window: int = field(
        default=0, kw_only=True
    )  # the positions that `window_pages` keep; 0 if there are none

    def __post_init__(self) -> None:
        for table, known in COLUMNS.items():
            if table not in self.columns and (table != "slot" or self.slot_bytes):
                raise RecordError("is missing", "columns", table)
            if unknown := set(self.columns.get(table, ())) - set(known):
                raise RecordError(f"has the unknown column {min(unknown)}", "columns", table)

    @property
    def max_sequences(self) -> int:
        return self.buffers["sequences"].capacity

    @property
    def max_rows(self) -> int:
        return self.buffers["rows"].capacity

    @property
    def max_scored(self) -> int:
        return self.buffers["scored"].capacity

    @property
    def max_drafts(self) -> int:
        """In a chain or a tree."""
        return self.buffers["committed"].width - 1

    @property
    def pages_per_sequence(self) -> int:
        return self.buffers["page_table"].width

    @property
    def slot_bytes(self) -> int:
        """Of one sequence's recurrent state. 0 if the model has none."""
        return self.unit_bytes("slots")

    @property
    def window_page_bytes(self) -> int:
        return self.unit_bytes("window_pages")

    @property
    def window_pages_per_sequence(self) -> int:
        return self.window and pages_for_window(self.window, self.page_size, self.max_rows, self.max_drafts)

    @property
    def sequence_bytes(self) -> int:
        """The most state that a sequence has beside its full pages."""
        return self.slot_bytes + self.window_pages_per_sequence * self.window_page_bytes

    @property
    def workspace_bytes(self) -> int:
        return self.arena_bytes + self.unit_bytes("table")

    def unit_bytes(self, kind: str) -> int:
        """Of one page or one slot, over all the arrays of that kind of state."""
        return max((x.offset + x.row_bytes for x in self.state.values() if x.extent == kind), default=0)


@dataclass(frozen=True)
class CpuLaunch:
    kernel: str
    gate: int  # where a row count is; the launch is skipped while that is 0
    operands: tuple[tuple[str, int, int], ...]  # a space, an offset in it, and where the row count is
    drafting: bool


@dataclass(frozen=True)
class CpuPlan(LaunchPlan):
    entries: Mapping[str, tuple[CpuLaunch, ...]]
    library: str
    machine: str
    cpu_features: tuple[str, ...]
    private_bytes: int  # of scratch, for each thread
    shared_bytes: int
    executor: str = "cpu"

    @property
    def workspace_bytes(self) -> int:
        return super().workspace_bytes + self.shared_bytes


@dataclass(frozen=True)
class Grid:
    """`min(ceil(rows * per_row / rows_per_block), most)` by `y` by `z` blocks."""

    y: int = 1
    z: int = 1
    rows_per_block: int = 1
    per_row: int = 1
    most: int = 1 << 30


@dataclass(frozen=True)
class GpuLaunch:
    kernel: str
    arguments: tuple[tuple[str, int], ...]  # a space and an offset in it; the space of numbers starts at 0
    gate: str  # the row count whose bound sizes the grid
    rows: tuple[int, int]  # the least and the most bound for which it is launched
    grid: Grid
    drafting: bool
    skippable: bool  # it does nothing while its gate has no rows, so the GPU may pass over it


@dataclass(frozen=True)
class GpuBinary:
    file: str
    threads: int
    shared: int
    parameters: int
    cuda: int = 0  # the oldest driver that loads it, as CUDA numbers them, if the toolchain says


@dataclass(frozen=True)
class GridBound:
    """The most rows of a count: a weighted sum of a round's sizes, or 0 in a round of fewer `steps`."""

    sum: Mapping[str, int]
    steps: int
    most: int


@dataclass(frozen=True)
class GpuPlan(LaunchPlan):
    """The host sizes a grid from a bound. The kernel reads the true count, and blocks past it do nothing."""

    entries: Mapping[str, tuple[GpuLaunch, ...]]
    architecture: str
    kernels: Mapping[str, GpuBinary]
    bounds: Mapping[str, GridBound]
    scratch_bytes: int
    starts_early: bool  # each kernel itself waits for the one before, and so may be launched sooner
    executor: str = "gpu"

    @property
    def workspace_bytes(self) -> int:
        return super().workspace_bytes + self.scratch_bytes


@dataclass(frozen=True)
class TorchStep:
    op: str
    arguments: Any  # a list of literals, lists, and one-key objects that name an input, value or weight
    results: tuple[str, ...]
    frees: tuple[str, ...]
    drafting: bool


@dataclass(frozen=True)
class TorchPlan(LaunchPlan):
    entries: Mapping[str, tuple[TorchStep, ...]]
    results: Mapping[str, Mapping[str, Any]]  # by entry point and buffer, encoded as an argument is
    weights: Mapping[str, PlacedMatrix]
    executor: str = "torch"


AnyPlan = CpuPlan | GpuPlan | TorchPlan


def plan_from_json(value: Any) -> AnyPlan:
    for kind in (CpuPlan, GpuPlan, TorchPlan):
        if isinstance(value, dict) and value.get("executor") == kind.executor:
            return from_json(kind, value)  # type: ignore[return-value]
    raise RecordError("is not cpu, gpu or torch", "executor")


def machine_name() -> str:
    """What a CPU plan's `machine` must equal."""
    return f"{platform.system()} {platform.machine()}"
