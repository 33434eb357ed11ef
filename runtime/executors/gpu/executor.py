"""A round on a GPU: one copy up, one graph for each entry point, one copy down."""

import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specc.runtime.artifact import WEIGHTS_FILE
from specc.runtime.artifact.plan import STATE_SPACES, GpuLaunch, GpuPlan, GridBound
from specc.runtime.engine.rounds import Extent
from specc.runtime.errors import SpeccError
from specc.runtime.executors.gpu.driver import Device, Launch, NoGpuError, Skippable, version_text
from specc.runtime.executors.memory import OVERREAD, Memory, divide_pool, pool_bytes

_HEADROOM = 512 << 20  # for the driver's code and graphs
_CACHE_SHARE = 0.9  # of what is left
_MOST_GRAPHS = 512
_LEAST_SKIPPED = 8  # launches; testing for fewer would cost more than they do

_Bucket = tuple[tuple[str, int], ...]


class _Part(NamedTuple):
    """Some launches of an entry point. One that stops short is followed by the first that reads masks."""

    entry: str
    start: int = 0
    stop: int | None = None


def runs_on(architecture: str, device: Device) -> bool:
    """A cubin runs on later minor versions of its own major one."""
    major, minor = divmod(int(architecture.removeprefix("sm_")), 10)
    return device.major == major and device.minor >= minor


class GpuExecutor:
    """`memory` is the host's image of the arena. A round copies only its small tables."""

    def __init__(
        self, folder: Path, plan: GpuPlan, pages: int | None = None, gpu: int = 0, room: int | None = None
    ) -> None:
        try:
            self.device = Device(gpu)
        except NoGpuError as error:
            raise SpeccError(f"{folder} is for CUDA, but {error}; compile it with --device cpu") from error
        self._plan, self._keys = plan, dict[object, object]()
        self._first_to_mask = cache(partial(_first_reader, plan, "masks"))
        self._graphs = OrderedDict[object, tuple[int, bool]]()  # the latest used is last
        try:
            with self.device.current():
                self._load(folder, pages, room)
        except BaseException:
            self.device.close()
            raise

    def run(self, schedule: Sequence[str], extent: Extent, rounds: int = 1) -> tuple[float, float]:
        return self.run_beside(schedule, extent, None, lambda: None, rounds)

    def run_beside(
        self,
        schedule: Sequence[str],
        extent: Extent,
        masks: Callable[[], range] | None,
        meanwhile: Callable[[], None],
        rounds: int = 1,
    ) -> tuple[float, float]:
        """All `rounds` are queued at once: those after an end have no rows. Only the last is timed."""
        device, host, began = self.device, self._host, time.perf_counter()
        with device.current():
            bucket, parts = _bucket(extent), self._parts(schedule, masks is not None)
            graphs = [self._graph(part, bucket) for part in parts]
            setup, (first_input, results_end) = time.perf_counter() - began, self._plan.transfers
            device.upload(self._arena + first_input, host + first_input, extent.inputs_end - first_input)
            for part, (graph, _) in zip(parts[:-1], graphs, strict=False):
                device.replay(graph)
                if masks and part.stop is not None:
                    written = masks()
                    device.upload(self._arena + written.start, host + written.start, len(written))
                else:
                    device.wait()  # separate stages are host-driven, as in a serving engine
            self.last_graph, drafts = graphs[-1]
            for _ in range(rounds):
                device.replay(self.last_graph)
            first = extent.results_start
            device.download(host + first, self._arena + first, results_end - first)
            meanwhile()
            device.wait()
            return rounds * device.timed_seconds() if drafts else 0.0, setup

    def launches(self, entry: str, extent: Extent) -> list[tuple[GpuLaunch, Launch]]:
        """Those of a round of that size, each with its entry in the plan."""
        return self._launches(_Part(entry), self._bounds(_bucket(extent)))

    def copy_state(self, name: str, host: NDArray[np.int32], to_device: bool) -> None:
        entry = self._plan.state[name]
        start, units = self._bases[STATE_SPACES[str(entry.extent)]]
        with self.device.current():
            if to_device:
                self.device.upload(start + entry.offset * units, host.ctypes.data, host.nbytes)
            else:
                self.device.download(host.ctypes.data, start + entry.offset * units, host.nbytes)
            self.device.wait()

    def close(self) -> None:
        self.device.close()

    def _load(self, folder: Path, pages: int | None, room: int | None) -> None:
        device, plan = self.device, self._plan
        if not runs_on(plan.architecture, device):
            own = f"sm_{device.major}{device.minor}"
            raise SpeccError(f"{folder} is for {plan.architecture}, but this GPU is {own}; compile it here")
        if device.version < (needed := max(each.cuda for each in plan.kernels.values())):
            raise SpeccError(
                f"{folder} needs a driver for CUDA {version_text(needed)}, and this one is for "
                f"{version_text(device.version)}; update NVIDIA's driver"
            )
        sizes = {
            "weights": self._weight_bytes(folder),
            "arena": plan.arena_bytes,
            "scratch": plan.scratch_bytes,
        }
        room = _room_for_state(plan, sizes, device.free_bytes(), pages, room)
        self.memory = Memory(plan, pages, self._refresh, room)
        sizes["pool"] = pool_bytes(plan, divide_pool(plan, room, pages))
        self._spaces = {name: device.allocate(size + OVERREAD) for name, size in sizes.items()}
        self._arena, self._host = self._spaces["arena"], self.memory.arena.ctypes.data
        self._upload_weights(folder, self._spaces["weights"])
        self._bases = {name: (address, 1) for name, address in self._spaces.items()} | {"number": (0, 1)}
        self._bases |= self.memory.state_spaces(self._spaces["pool"])
        device.pin(self._host, plan.tables_end)
        images = {name: (folder / name).read_bytes() for name in {x.file for x in plan.kernels.values()}}
        self._functions = {
            name: device.function(images[kernel.file], name, kernel.shared)
            for name, kernel in plan.kernels.items()
        }
        device.wait()

    def _weight_bytes(self, folder: Path) -> int:
        return (folder / WEIGHTS_FILE).stat().st_size

    def _upload_weights(self, folder: Path, address: int) -> None:
        weights = np.memmap(folder / WEIGHTS_FILE, np.uint8, "r")
        self.device.upload(address, weights.ctypes.data, len(weights))
        self.device.wait()

    def _refresh(self, offset: int, size: int) -> None:
        with self.device.current():
            self.device.download(self._host + offset, self._arena + offset, size)
            self.device.wait()

    def _bounds(self, bucket: _Bucket) -> dict[str, int]:
        return {name: _bound(rule, dict(bucket)) for name, rule in self._plan.bounds.items()}

    def _parts(self, schedule: Sequence[str], has_late_masks: bool) -> list[_Part]:
        parts = list[_Part]()
        for entry in schedule:
            if has_late_masks and (first := self._first_to_mask(entry)) is not None:
                parts += [_Part(entry, stop=first), _Part(entry, start=first)]
                has_late_masks = False
            else:
                parts.append(_Part(entry))
        return parts

    def _graph(self, part: _Part, bucket: _Bucket) -> tuple[int, bool]:
        """The graph, and whether it drafts. Buckets that come to the same launches share one."""
        if (key := self._keys.get((part, bucket))) is None:
            bounds, gates = self._bounds(bucket), {each.gate for each in self._plan.entries[part.entry]}
            key = self._keys[part, bucket] = f"{part} {[bounds[each] for each in sorted(gates)]}"
        if key not in self._graphs:
            if len(self._graphs) == _MOST_GRAPHS:
                self.device.discard(self._graphs.popitem(last=False)[1][0])
            launches = self._launches(part, self._bounds(bucket))
            target, drafter = (self._grouped([x for x in launches if x[0].drafting == i]) for i in (0, 1))
            self._graphs[key] = self.device.capture(target, *[drafter] * bool(drafter)), bool(drafter)
        self._graphs.move_to_end(key)
        return self._graphs[key]

    def _launches(self, part: _Part, bounds: dict[str, int]) -> list[tuple[GpuLaunch, Launch]]:
        return [
            (each, self._launch(each, rows))
            for each in self._plan.entries[part.entry][part.start : part.stop]
            if each.rows[0] <= (rows := bounds[each.gate]) <= each.rows[1]
        ]

    def _grouped(self, launches: list[tuple[GpuLaunch, Launch]]) -> list[Launch | Skippable]:
        grouped: list[Launch | Skippable] = []
        for gate, pairs in groupby(launches, lambda each: each[0].gate if each[0].skippable else ""):
            run = [launch for _, launch in pairs]
            is_worth_a_test = gate and len(run) >= _LEAST_SKIPPED
            grouped += [Skippable(self._arena + self._plan.counts[gate], run)] if is_worth_a_test else run
        return grouped

    def _launch(self, launch: GpuLaunch, rows: int) -> Launch:
        kernel, grid = self._plan.kernels[launch.kernel], launch.grid
        addresses = [self._bases[space][0] + at * self._bases[space][1] for space, at in launch.arguments]
        addresses += [0] * (kernel.parameters - len(addresses))
        across = min(-(-rows * grid.per_row // grid.rows_per_block), grid.most)
        function = self._functions[launch.kernel]
        return Launch(
            function,
            (across, grid.y, grid.z),
            kernel.threads,
            kernel.shared,
            addresses,
            self._plan.starts_early,
        )


def _first_reader(plan: GpuPlan, buffer: str, entry: str) -> int | None:
    place = ("arena", plan.buffers[buffer].offset)
    return next((i for i, each in enumerate(plan.entries[entry]) if place in each.arguments), None)


def _bucket(extent: Extent) -> _Bucket:
    """Sizes rounded up to powers of two, so that a few graphs serve every round."""
    rows, scored, sequences, unread = (
        size and 1 << (size - 1).bit_length()
        for size in (extent.rows, extent.scored, extent.sequences, extent.unread)
    )
    sizes = {"rows": rows, "scored": scored, "sequences": sequences, "unread": unread, "steps": extent.steps}
    sizes |= {"drafts": sequences * max(extent.steps, 0), "tree_rows": rows * extent.has_tree}
    return tuple((sizes | {"growing": sequences * extent.grows_tree}).items())


def _bound(rule: GridBound, sizes: dict[str, int]) -> int:
    total = sum(sizes[name] * weight for name, weight in rule.sum.items())
    return min(total, rule.most) if sizes["steps"] >= rule.steps else 0


def _room_for_state(
    plan: GpuPlan, sizes: dict[str, int], free: int, pages: int | None, asked: int | None
) -> int:
    table = plan.unit_bytes("table")
    workspace = sizes["arena"] + sizes["scratch"] + table + _HEADROOM
    left = free - sizes["weights"] - workspace
    one_context = pool_bytes(plan, divide_pool(plan, asked or 0, pages)) - table
    if left < one_context:
        raise SpeccError(
            f"the model does not fit this GPU: it needs {sizes['weights'] / 2**30:.1f} GiB of weights, "
            f"{one_context / 2**30:.1f} of cache and {workspace / 2**30:.1f} of workspace, "
            f"and {free / 2**30:.1f} are free; compile with a smaller --context or --weights, or free the GPU"
        )
    return asked or int(left * _CACHE_SHARE)
