"""A round on a GPU: one copy up, one graph for each entry point, one copy down."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from specc.runtime.artifact import WEIGHTS_FILE
from specc.runtime.errors import SpeccError
from specc.runtime.gpu.driver import Device, Launch, NoGpuError
from specc.runtime.memory import OVERREAD, Memory, affordable_pages
from specc.runtime.rounds import Extent

_HEADROOM = 512 << 20  # for the driver's code and graphs
_CACHE_SHARE = 0.9  # of what is left


def runs_on(architecture: str, device: Device) -> bool:
    """A cubin runs on later minor versions of its own major one."""
    major, minor = divmod(int(architecture.removeprefix("sm_")), 10)
    return device.major == major and device.minor >= minor


class GpuExecutor:
    """`memory` is the host's image of the arena. A round copies only its small tables."""

    def __init__(self, folder: Path, plan: dict[str, Any], pages: int | None = None) -> None:
        try:
            self._device = Device()
        except NoGpuError as error:
            raise SpeccError(f"{folder} is for CUDA, but {error}; compile it with --device cpu") from error
        self._plan, self._graphs = plan, dict[object, tuple[int, bool]]()
        try:
            self._load(folder, pages)
        except BaseException:
            self._device.close()
            raise

    def run(self, schedule: Sequence[str], extent: Extent, rounds: int = 1) -> tuple[float, float]:
        """All `rounds` are queued at once: those after an end have no rows. Only the last is timed."""
        device, host, began = self._device, self.memory.arena.ctypes.data, time.perf_counter()
        device.activate()
        bucket = _bucket(extent)
        graphs = [self._graph(entry, bucket) for entry in schedule]
        setup, (first_input, results_end) = time.perf_counter() - began, self._plan["transfers"]
        device.upload(self._arena + first_input, host + first_input, extent.inputs_end - first_input)
        for graph, _ in graphs[:-1]:
            device.replay(graph)
            device.wait()  # separate stages are host-driven, as in a serving engine
        self.last_graph, drafts = graphs[-1]
        for _ in range(rounds):
            device.replay(self.last_graph)
        device.download(host, self._arena, results_end)
        device.wait()
        return rounds * device.timed_seconds() if drafts else 0.0, setup

    def close(self) -> None:
        self._device.close()

    def _load(self, folder: Path, pages: int | None) -> None:
        device, plan = self._device, self._plan
        if not runs_on(plan["architecture"], device):
            own = f"sm_{device.major}{device.minor}"
            raise SpeccError(
                f"{folder} is for {plan['architecture']}, but this GPU is {own}; compile it here"
            )
        weights = np.memmap(folder / WEIGHTS_FILE, np.uint8, "r")
        sizes = {"weights": len(weights), "arena": plan["arena_bytes"], "scratch": plan["scratch_bytes"]}
        pages = _fitting_pages(plan, sizes, device.free_bytes(), pages)
        self.memory = Memory(plan, pages, refresh=self._refresh)
        sizes["pool"] = pages * plan["page_bytes"]
        self._spaces = {name: device.allocate(size + OVERREAD) for name, size in sizes.items()}
        self._arena = self._spaces["arena"]
        device.upload(self._spaces["weights"], weights.ctypes.data, len(weights))
        device.pin(self.memory.arena.ctypes.data, plan["tables_end"])
        self._functions = {
            name: device.function(folder / kernel["file"], name, kernel["shared"])
            for name, kernel in plan["kernels"].items()
        }
        device.wait()

    def _refresh(self, offset: int, size: int) -> None:
        self._device.activate()
        self._device.download(self.memory.arena.ctypes.data + offset, self._arena + offset, size)
        self._device.wait()

    def _graph(self, entry: str, bucket: tuple[tuple[str, int], ...]) -> tuple[int, bool]:
        """The graph, and whether it drafts. Buckets that come to the same launches share one."""
        if (entry, bucket) not in self._graphs:
            bounds = {name: _bound(rule, dict(bucket)) for name, rule in self._plan["bounds"].items()}
            launches = self._plan["entries"][entry]
            key = entry, *(bounds[launch["gate"]] for launch in launches)
            if key not in self._graphs:
                parts: tuple[list[Launch], list[Launch]] = [], []
                for launch in launches:
                    if launch["rows"][0] <= (rows := bounds[launch["gate"]]) <= launch["rows"][1]:
                        parts[launch["drafting"]].append(self._launch(launch, rows))
                self._graphs[key] = self._device.capture(*parts), bool(parts[1])
            self._graphs[entry, bucket] = self._graphs[key]
        return self._graphs[entry, bucket]

    def _launch(self, launch: dict[str, Any], rows: int) -> Launch:
        kernel, grid = self._plan["kernels"][launch["kernel"]], launch["grid"]
        addresses = [
            self._spaces[space] + offset * (self.memory.pages if space == "pool" else 1)
            for space, offset in launch["arguments"]
        ]
        addresses += [0] * (kernel["parameters"] - len(addresses))
        across = min(-(-rows * grid["per_row"] // grid["rows_per_block"]), grid["most"])
        function = self._functions[launch["kernel"]]
        return Launch(
            function,
            (across, grid["y"], grid["z"]),
            kernel["threads"],
            kernel["shared"],
            addresses,
            self._plan["starts_early"],
        )


def _bucket(extent: Extent) -> tuple[tuple[str, int], ...]:
    """Sizes rounded up to powers of two, so that a few graphs serve every round."""
    rows, scored, sequences, unread = (
        size and 1 << (size - 1).bit_length()
        for size in (extent.rows, extent.scored, extent.sequences, extent.unread)
    )
    sizes = {"rows": rows, "scored": scored, "sequences": sequences, "unread": unread, "steps": extent.steps}
    sizes |= {"drafts": sequences * max(extent.steps, 0), "tree_rows": rows * extent.has_tree}
    return tuple((sizes | {"growing": sequences * extent.grows_tree}).items())


def _bound(rule: dict[str, Any], sizes: dict[str, int]) -> int:
    total = sum(sizes[name] * weight for name, weight in rule["sum"].items())
    return min(total, rule["most"]) if sizes["steps"] >= rule["steps"] else 0


def _fitting_pages(plan: dict[str, Any], sizes: dict[str, int], free: int, asked: int | None) -> int:
    least, page_bytes = asked or plan["buffers"]["page_table"]["width"], plan["page_bytes"]
    left, one_context = free - _HEADROOM - sum(sizes.values()), least * page_bytes
    if left < one_context:
        workspace = sizes["arena"] + sizes["scratch"] + _HEADROOM
        raise SpeccError(
            f"the model does not fit this GPU: it needs {sizes['weights'] / 2**30:.1f} GiB of weights, "
            f"{one_context / 2**30:.1f} of cache and {workspace / 2**30:.1f} of workspace, "
            f"and {free / 2**30:.1f} are free; compile with a smaller --context or --weights, or free the GPU"
        )
    return asked or affordable_pages(plan, int(left * _CACHE_SHARE))
