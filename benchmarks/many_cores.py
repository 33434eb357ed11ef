"""A MODEL, not a measurement, of a round's time on more cores than this machine has.

Measured: the real kernels run as 16 or 64 threads that take turns on one core (`virtual_team.c`). Between two
barriers a launch takes as long as its slowest thread. That finds serial kernels, too few items, and work that
every thread repeats. The weights are all 0.

Assumed:
- Each core is as fast as this one, and a launch is no faster than its bytes at the machine's `--bandwidth`.
  Nothing stays in L3 from one use to the next.
- A cache line takes `--transfer` to pass between cores. After a barrier, the first read waits for one.
- A step of the barrier takes two. A thread that runs out of items looks at log2(threads) others, 4 at once.
- With `--one-counter`, each thread adds one transfer to a barrier, and looks at all the others.
- The host's work between rounds is left out.
"""

import argparse
import ctypes
import math
import tempfile
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray
from report import print_table

from specc.compiler.compilation import Compilation
from specc.compiler.phases import artifact
from specc.compiler.pipeline import PHASES, run
from specc.compiler.settings import Settings
from specc.runtime.artifact import WEIGHTS_FILE
from specc.runtime.artifact.plan import CpuPlan
from specc.runtime.engine.request import Request
from specc.runtime.engine.rounds import Block
from specc.runtime.executors.cpu import NativeExecutor
from specc.runtime.executors.memory import OVERREAD
from specc.runtime.loading import open_rounds

BARRIER_RADIX, MOST_PHASES, REPEATS = 8, 4, 4


def lowered(arguments: argparse.Namespace) -> CpuPlan:
    """With weights that are all 0."""
    job = Compilation(arguments.model, arguments.draft, Settings(weights=arguments.weights), arguments.folder)
    phases = [each for each in PHASES if each.run is not artifact.check_rewrite]
    with patch("specc.codegen.tvm.link._REPLAY", Path(__file__).with_name("virtual_team.c")):
        run(job, phases[: [each.run for each in phases].index(artifact.pack_weights)])
    with (arguments.folder / WEIGHTS_FILE).open("wb") as file:
        file.truncate(job.lowered.weights.size + OVERREAD)
    assert isinstance(job.lowered.plan, CpuPlan)
    return job.lowered.plan


def timings(
    folder: Path, plan: CpuPlan, threads: int, context: int, drafts: int
) -> list[NDArray[np.float64]]:
    """Of a round that verifies drafts and makes the next: each launch's seconds, barriers and claims."""
    rounds, launches = open_rounds(folder, plan, threads), len(plan.entries["round"])
    assert isinstance(rounds.executor, NativeExecutor)
    seconds, claims = np.zeros((REPEATS, launches, MOST_PHASES, threads)), np.zeros(launches)
    tokens, pages = list(range(drafts + 1)), range((context + 2 * plan.max_drafts) // plan.page_size + 2)
    for state in rounds.memory.state.values():
        state[: len(pages)] = 0  # so that each page is memory of its own
    block = Block(Request(tokens, context + 100), pages, context, tokens, len(tokens))
    for each in seconds:
        for name, array in (("specc_seconds", each), ("specc_claims", claims)):
            ctypes.c_void_p.in_dll(rounds.executor._library, name).value = array.ctypes.data
        rounds.run([replace(block, draft_steps=drafts, absorbed=context, tree_size=drafts)])
    rounds.close()
    slowest = seconds.min(0).max(2)
    return [slowest.sum(1), (slowest > 0).sum(1), claims]


def streamed(folder: Path, plan: CpuPlan, context: int) -> list[float]:
    """Each launch's bytes of weights and of KV cache."""
    launches = [each for entry in plan.entries.values() for each in entry]
    offsets = sorted({offset for x in launches for space, offset, _ in x.operands if space == "weights"})
    sizes = {("weights", a): b - a for a, b in pairwise([*offsets, (folder / WEIGHTS_FILE).stat().st_size])}
    offsets = sorted(each.offset for each in plan.state.values() if each.extent == "pages")
    caches = {a: (b - a) * context // plan.page_size for a, b in pairwise([*offsets, plan.page_bytes])}

    def size(op: str, space: str, offset: int) -> int:
        if space == "weights":
            return sizes[space, offset] if op != "lookup" else 0
        return caches.get(offset, 0) if op == "attention" and space != "arena" else 0

    return [sum(size(op_of(x.kernel), *each[:2]) for each in x.operands) for x in plan.entries["round"]]


def op_of(kernel: str) -> str:
    return kernel.rpartition("_")[0]


def modelled(
    arguments: argparse.Namespace, plan: CpuPlan, context: int, threads: int, bandwidth: float
) -> dict[str, float]:
    """Seconds, by what takes them."""
    folder, transfer, parts = arguments.folder, arguments.transfer * 1e-9, defaultdict[str, float](float)
    steps = math.ceil(math.log(threads, BARRIER_RADIX) - 1e-9)
    barrier = transfer * (1 + (threads if arguments.one_counter else 2 * steps))
    looks = transfer * math.ceil((threads - 1 if arguments.one_counter else math.log2(threads)) / 4)
    measured = timings(folder, plan, threads, context, arguments.drafts)
    for launch, size, path, barriers, claims in zip(
        plan.entries["round"], streamed(folder, plan, context), *measured, strict=True
    ):
        if barriers:
            op, floor = op_of(launch.kernel), size / (bandwidth * 1e9)
            parts["memory"] += floor
            parts[op if op in ("linear", "attention") or arguments.by_op else "other"] += max(path - floor, 0)
            parts["barriers"] += barriers * barrier + claims * looks
    return parts


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--draft", required=True)
    parser.add_argument("--weights")
    parser.add_argument("--drafts", type=int, default=4)
    parser.add_argument("--contexts", type=int, nargs="+", default=[500, 8000])
    parser.add_argument("--threads", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--bandwidth", type=float, nargs="+", default=[100, 400], help="GB/s, for each")
    parser.add_argument("--transfer", type=float, default=80, help="ns")
    parser.add_argument("--one-counter", action="store_true")
    parser.add_argument("--by-op", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        arguments.folder = Path(name)
        plan = lowered(arguments)
        results = {
            (context, threads): modelled(arguments, plan, context, threads, bandwidth)
            for context in arguments.contexts
            for threads, bandwidth in zip(arguments.threads, arguments.bandwidth, strict=True)
        }
    names = sorted({name for each in results.values() for name in each}, key=lambda x: (x != "memory", x))
    rows = [[name, *(f"{each[name] * 1e3:.2f}" for each in results.values())] for name in names]
    rows.append(["a round", *(f"{sum(each.values()) * 1e3:.2f}" for each in results.values())])
    print("A model, in ms. `memory` is the floor, and an op's row is its time beyond that.")
    print_table(["", *(f"{context} tokens, {threads} threads" for context, threads in results)], rows)


if __name__ == "__main__":
    main()
