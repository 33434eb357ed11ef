"""What the types alone do not say of a plan. A launch's operands are trusted, as the kernels are."""

from collections.abc import Collection

from specc.runtime.artifact.manifest import WEIGHTS_FILE
from specc.runtime.artifact.plan import PLAN_FILE, STATE_SPACES, AnyPlan, CpuPlan, GpuPlan
from specc.runtime.artifact.records import RecordError

_ITEM_BYTES, _DTYPES = 4, ("int32", "float32")  # of every buffer and count
_REQUIRED_BUFFERS = ("sequences", "rows", "scored", "committed", "outcome", "page_table")
_MOST_BYTES = 1 << 48  # an address space


def files_used_by(plan: AnyPlan) -> set[str]:
    files = {PLAN_FILE, WEIGHTS_FILE} if plan.schedules else {PLAN_FILE}
    if isinstance(plan, GpuPlan):
        return files | {each.file for each in plan.kernels.values()}
    return files | {plan.library} if isinstance(plan, CpuPlan) else files


def check_plan(plan: AnyPlan) -> None:
    for entries in plan.schedules.values():
        _require_all(entries, plan.entries, "entries")
    for name, offset in plan.counts.items():
        _require_inside(plan, offset, 1, "counts", name)
    for name, each in plan.buffers.items():
        if (
            each.dtype not in _DTYPES
            or each.capacity < (name in _REQUIRED_BUFFERS)
            or not 0 < each.width <= each.pitch
        ):
            raise RecordError(f"is not a matrix of {' or '.join(_DTYPES)}", "buffers", name)
        _require_inside(plan, each.offset, each.capacity * each.pitch, "buffers", name)
    for name, each in plan.state.items():
        if (
            each.extent not in STATE_SPACES
            or not 0 <= each.offset < each.offset + each.row_bytes < _MOST_BYTES
        ):
            raise RecordError("does not lie in the pool", "state", name)
    if plan.schedules:
        _require_all(_REQUIRED_BUFFERS + ("slot_table",) * bool(plan.slot_bytes), plan.buffers, "buffers")
        least = max(plan.unit_bytes("pages"), 1)
        if plan.page_size < 1 or not least <= plan.page_bytes < _MOST_BYTES // plan.pages_per_sequence:
            raise RecordError("or page_bytes is out of range", "page_size")
        if plan.window or plan.window_page_bytes:
            _require_all(["window_table"], plan.buffers, "buffers")
            if (
                plan.window < 1
                or not 0 < plan.window_page_bytes * plan.window_pages_per_sequence < _MOST_BYTES
            ):
                raise RecordError("does not fit the state", "window")


def _require_all(names: Collection[str], known: Collection[str], key: str) -> None:
    if missing := set(names).difference(known):
        raise RecordError("is missing", key, min(missing))


def _require_inside(plan: AnyPlan, offset: int, items: int, *path: str) -> None:
    if not 0 <= offset <= plan.arena_bytes - items * _ITEM_BYTES < _MOST_BYTES:
        raise RecordError("does not lie in the arena", *path)
