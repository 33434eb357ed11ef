"""A GPU at real models' sizes. Random weights and forced acceptance: this is cost alone."""

import argparse
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash
from gpu_programs import QWEN3_8B, QWEN38_27B, Recipe, Sizes, compile_all, load
from report import print_table, ratios, spread

from specc.codegen.triton.tiles import AGGRESSIVE, Tile, Tuning
from specc.runtime.engine.request import Request, SamplingParams
from specc.runtime.engine.rounds import Block, Rounds

TOKENS_A_ROUND = 5
Recipes = Mapping[str, Recipe]
Timer = Callable[[], float]


def _retiled(change: Callable[[Tile], Tile]) -> Tuning:
    retiled = {kind: replace(x, tiles=list(map(change, x.tiles))) for kind, x in AGGRESSIVE.matmuls.items()}
    return replace(AGGRESSIVE, matmuls=retiled)


TUNINGS = {
    "aggressive": AGGRESSIVE,
    "a-stage-fewer": _retiled(lambda tile: replace(tile, stages=tile.stages - 1)),
    "a-stage-more": _retiled(lambda tile: replace(tile, stages=tile.stages + 1)),
    "half-the-depth": _retiled(lambda tile: replace(tile, depth=tile.depth // 2, stages=tile.stages + 2)),
    "prefetch": replace(AGGRESSIVE, prefetch_bytes=8 << 20),
}
WGMMA = {
    "mma": AGGRESSIVE,
    "wgmma-in-prefill": _retiled(lambda tile: replace(tile, wgmma=tile.rows >= 64)),
    "wgmma-only": _retiled(lambda tile: replace(tile, wgmma=True)),
}


def _tuned(weights: str, tunings: Mapping[str, Tuning]) -> dict[str, Recipe]:
    return {f"{weights}-{name}": Recipe(weights, tuning=each) for name, each in tunings.items()}


def _both(weights: str) -> dict[str, Recipe]:
    return {weights: Recipe(weights), f"{weights}-aggressive": Recipe(weights, tuning=AGGRESSIVE)}


class Bench:
    """One program, whose sequences have all read the same prompt."""

    def __init__(self, sizes: Sizes, folder: Path, device: str, sequences: int = 1) -> None:
        self._sizes, self._own_pages = sizes, (sizes.cached + 2 * sizes.block) // 32 + 1
        self._spare = sequences * self._own_pages
        self.rounds, self.weight_bytes = load(folder, self._spare + sizes.batch.rows // 32 + 2, device)
        self._text = [i % 50 for i in range(sizes.batch.rows)]
        self._request = Request(self._text[: sizes.cached], 100)
        for number in range(sequences):
            block = Block(self._request, self._pages(number), 0, self._request.prompt, 1, draft_steps=0)
            self.rounds.run([replace(block, slots=(_slots(number)[0],) * 2)])

    def close(self) -> None:
        self.rounds.close()

    def round(
        self,
        sequences: int,
        rows: int,
        steps: int = -1,
        sampling: SamplingParams | None = None,
        tree: int = 0,
    ) -> Timer:
        """The first drafts are the target's own tokens, so that `TOKENS_A_ROUND` are committed."""
        request, tokens, start = (
            replace(self._request, sampling=sampling or SamplingParams()),
            [1] * rows,
            self._sizes.cached,
        )
        for row in range(1, min(TOKENS_A_ROUND, rows)):
            (result,) = self.rounds.run(
                [Block(request, self._pages(0), start, tokens[:row], row, slots=_slots(0))]
            )
            tokens[row] = result.committed[-1]
        block = Block(request, [], start, tokens, rows, draft_steps=steps, tree_size=tree)
        blocks = [
            replace(block, pages=self._pages(number), slots=_slots(number)) for number in range(sequences)
        ]
        if any(len(each.committed) < min(TOKENS_A_ROUND, rows) for each in self.rounds.run(blocks)):
            raise SystemExit(f"{sequences} sequences of {rows} rows do not give the tokens of one")
        return _timer(self.rounds, blocks)

    def prefill(self, rows: int, steps: int = -1) -> Timer:
        return _timer(self.rounds, [replace(self._prefilling(0, rows), draft_steps=steps)])

    def bits(self, rows: int) -> str:
        """A hash of the last logits of a long prompt that is read so many rows at a time."""
        for start in range(0, len(self._text), rows):
            self.rounds.run([replace(self._prefilling(start, rows), request=Request([0], 9, top_logprobs=0))])
        return xxhash.xxh32_hexdigest(self.rounds.memory.live("logits").tobytes())

    def _prefilling(self, start: int, rows: int) -> Block:
        return Block(
            self._request, range(self._spare, self.rounds.memory.pages), start, self._text[start:][:rows], 1
        )

    def _pages(self, number: int) -> range:
        return range(number * self._own_pages, (number + 1) * self._own_pages)


def _slots(number: int) -> tuple[int, int]:
    """Of recurrent state. A timed round leaves the one that it reads as it was."""
    return 1 + 2 * number, 2 + 2 * number


def _timer(rounds: Rounds, blocks: list[Block]) -> Timer:
    def seconds() -> float:
        rounds.run(blocks)
        return rounds.seconds

    return seconds


def _torch_timer(work: Callable[[], torch.Tensor]) -> Timer:
    def seconds() -> float:
        began = time.perf_counter()
        work().item()
        return time.perf_counter() - began

    return seconds


def in_turns(timers: Mapping[Any, Timer], repeats: int) -> dict[Any, list[float]]:
    """Each runs twice in its turn, and the second counts: a large round slows the one after it."""
    turns = [[(timer(), timer())[1] for timer in timers.values()] for _ in range(repeats)]
    return dict(zip(timers, map(list, zip(*turns, strict=True)), strict=True))


def _milliseconds(seconds: list[float]) -> str:
    return spread([1e3 * each for each in seconds])


def one_sequence(sizes: Sizes, names: Recipes, folder: Path, device: str, repeats: int) -> None:
    rows, table = sizes.block, []
    sampled = SamplingParams(temperature=0.7, top_k=20, top_p=0.8)
    with closing(Bench(sizes, folder / "bf16", device)) as base:
        data = torch.ones(base.weight_bytes["plain"] // 4, device=device)
        for name in names:
            with closing(Bench(sizes, folder / name, device)) as bench:
                timers = {
                    "reading": _torch_timer(data.sum),
                    "bf16": base.round(1, 1),
                    "plain": bench.round(1, 1),
                }
                timers |= {"verify": bench.round(1, rows), "round": bench.round(1, rows, rows - 1)}
                timers["sampled"] = bench.round(1, rows, rows - 1, sampled, rows - 1)
                reading, bf16, plain, *others = in_turns(timers, repeats).values()
                share = (
                    bench.weight_bytes.get("plain", base.weight_bytes["plain"]) / base.weight_bytes["plain"]
                )
            figures = (
                [share * x for x in ratios(reading, plain)],
                ratios(bf16, plain),
                *(ratios(x, plain) for x in others),
            )
            table.append([name, _milliseconds(plain), *map(spread, figures)])
    print(f"One sequence. Reading the bf16 weights takes {_milliseconds(reading)} ms.\n")
    header = [
        "",
        "Plain step, ms",
        "Of bandwidth",
        "Speed over bf16",
        f"Verifying {rows} rows, in plain steps",
    ]
    print_table([*header, "A DFlash round", "With top-k, top-p and a tree"], table)


def batches(sizes: Sizes, names: Recipes, folder: Path, device: str, repeats: int) -> None:
    most, table, lengths = sizes.batch.sequences, [], (sizes.block, sizes.block // 2)
    for name in names:
        with closing(Bench(sizes, folder / name, device, most)) as bench:
            for count in sorted({max(most // 16, 1), max(most // 4, 1), most}):
                timers = {1: bench.round(count, 1)} | {
                    rows: bench.round(count, rows, rows - 1) for rows in lengths
                }
                plain, *others = in_turns(timers, repeats).values()
                gains = ([TOKENS_A_ROUND * x for x in ratios(plain, each)] for each in others)
                table.append([name, count, _milliseconds(plain), *map(spread, gains)])
    print_table(
        ["", "Sequences", "Plain step, ms", *(f"Speculation over plain, {x} rows each" for x in lengths)],
        table,
    )


def prefill(sizes: Sizes, names: Recipes, folder: Path, device: str, repeats: int) -> None:
    """The peer's layers are compiled one by one, which spares minutes of compiling."""
    with torch.device(device):
        config = transformers.Qwen3Config(**sizes.target)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for layer in model.model.layers if device == "cuda" else ():
        layer.compile()
    ids, table = torch.arange(sizes.batch.rows, device=device)[None] % 50, []
    peer = _torch_timer(
        torch.no_grad()(lambda: model(ids, use_cache=False, logits_to_keep=1).logits.argmax())
    )
    for name in names:
        with closing(Bench(sizes, folder / name, device)) as bench:
            theirs, ours = in_turns({"peer": peer, name: bench.prefill(sizes.batch.rows)}, repeats).values()
        table.append([name, _milliseconds(ours), _milliseconds(theirs), spread(ratios(theirs, ours))])
    print_table(
        [f"Prefill of {sizes.batch.rows} tokens", "Milliseconds", "torch.compile in bf16", "Speed over that"],
        table,
    )


def profile(sizes: Sizes, names: Recipes, folder: Path, device: str, repeats: int) -> None:
    """A kernel is charged the time from the previous one's end to its own, since they overlap."""
    rows, most = sizes.block, sizes.batch.sequences
    for name in names:
        with closing(Bench(sizes, folder / name, device, most)) as bench:
            timers = {"plain": bench.round(1, 1), "round": bench.round(1, rows, rows - 1)}
            timers |= {
                f"{count} rounds": bench.round(count, rows, rows - 1) for count in (most // 16, most // 4)
            }
            timers |= {
                f"{most} plain": bench.round(most, 1),
                "prefill": bench.prefill(sizes.batch.rows, rows - 1),
            }
            for case, timer in timers.items():
                timer()
                with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
                    timer()
                events = sorted(
                    (x.time_range.end, x.name) for x in trace.events() if x.device_type.name == "CUDA"
                )
                spent, launches = Counter[str](), Counter(kernel for _, kernel in events)
                for (before, _), (end, kernel) in pairwise(events):
                    spent[kernel] += end - before
                table = [
                    [x, launches[x], f"{total:.0f}", f"{total / launches[x]:.1f}"]
                    for x, total in spent.most_common()
                ]
                print_table([f"{name}, {case}: {spent.total():.0f} µs", "Launches", "µs", "Each"], table)


def sweep(sizes: Sizes, names: Recipes, folder: Path, device: str, repeats: int) -> None:
    """Every hash in a precision's rows should be the same: a choice that changes one cannot be used."""
    counts, table = [each for each in (1, 16, 64, 128, 256, 512, 2048) if each <= sizes.batch.rows], []
    for name in names:
        with closing(Bench(sizes, folder / name, device)) as bench:
            seconds = in_turns({rows: bench.prefill(rows) for rows in counts}, repeats).values()
            hashes = sorted({bench.bits(rows) for rows in counts[1:]})
        table.append([name, *(f"{1e3 * statistics.median(each):.2f}" for each in seconds), " ".join(hashes)])
    print_table(["Milliseconds for so many rows", *map(str, counts), "Hashes of the logits"], table)


def mtp(sizes: Sizes, names: Recipes, folder: Path, device: str, repeats: int) -> None:
    """Every draft is accepted."""
    rows, table = sizes.block, []
    for name in names:
        with closing(Bench(sizes, folder / name, device)) as bench:
            timers = {"plain": bench.round(1, 1), "verify": bench.round(1, rows)}
            timers |= {"round": bench.round(1, rows, rows - 1), "prefill": bench.prefill(sizes.batch.rows, 0)}
            plain, verifying, whole, reading = in_turns(timers, repeats).values()
        costs = (spread(ratios(each, plain)) for each in (verifying, whole))
        table.append([name, _milliseconds(plain), *costs, _milliseconds(reading)])
    header = ["", "Plain step, ms", f"Verifying {rows} rows, in plain steps", "An MTP round"]
    print_table([*header, f"Prefill of {sizes.batch.rows} tokens, ms"], table)


# Each compiles only its own few programs, so that it stays short.
_BF16, _FORMATS = _both("bf16"), ("bf16", "int4", "int8", "fp8", "Q4_K", "NVFP4", "AWQ", "block-FP8")
_OTHER_ROUNDS = {"bf16-drafter": Recipe(draft_weights="bf16"), "separate": Recipe(fusion="separate")}
SECTIONS: dict[str, tuple[Callable[..., None], Sizes, Recipes]] = {
    "one_sequence": (one_sequence, QWEN3_8B, _BF16 | _both("int4") | _OTHER_ROUNDS),
    "formats": (one_sequence, QWEN3_8B, {name: Recipe(name) for name in _FORMATS}),
    "batches": (batches, QWEN3_8B, _BF16 | _both("int4")),
    "prefill": (prefill, QWEN3_8B, _BF16 | _both("int4") | _both("fp8")),
    "profile": (profile, QWEN3_8B, _BF16 | _both("int4")),
    "sweep": (sweep, QWEN3_8B, _tuned("bf16", TUNINGS)),
    "sweep_int4": (sweep, QWEN3_8B, _tuned("int4", TUNINGS)),
    "wgmma": (sweep, QWEN3_8B, _tuned("bf16", WGMMA) | _tuned("int4", WGMMA)),
    "mtp": (mtp, QWEN38_27B, _both("int4")),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=SECTIONS)
    parser.add_argument("--programs", type=Path, help="a folder that keeps the compiled programs")
    parser.add_argument("--arch", help="only compile, for such a GPU")
    parser.add_argument("--repeats", type=int, default=9)
    given = parser.parse_args()
    if not (given.arch or torch.cuda.is_available()):
        raise SystemExit("this benchmark needs a GPU, and a torch that was built for CUDA")
    measure, sizes, recipes = SECTIONS[given.section]
    architecture = given.arch or "sm_{}{}".format(*torch.cuda.get_device_capability())
    with tempfile.TemporaryDirectory() as temporary:
        compile_all(sizes, recipes, architecture, folder := given.programs or Path(temporary))
        if not given.arch:
            forced = min(TOKENS_A_ROUND, sizes.block)
            print(f"{torch.cuda.get_device_name()}. Random weights; a forced {forced} tokens a round.\n")
            measure(sizes, recipes, folder, "cuda", given.repeats)


if __name__ == "__main__":
    main()
