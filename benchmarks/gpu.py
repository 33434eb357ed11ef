"""A GPU at Qwen3-8B's sizes and a batch of 1. Random weights and forced acceptance: this is cost alone."""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import contenders
import torch
import transformers
from programs import random_drafter, write_programs
from report import print_table, ratios, spread

from specc.capture import capture_model
from specc.loading import open_rounds
from specc.program import build_program, rewrite_target
from specc.runtime.request import Request
from specc.runtime.rounds import Block, Rounds
from specc.settings import Settings
from specc.sources import load_source
from specc.sources.stand_ins import stand_in
from specc.toolchain import toolchain

QWEN3_8B = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
DFLASH = {
    "num_hidden_layers": 5,
    "dflash_config": {"mask_token_id": 0, "target_layer_ids": [1, 9, 17, 25, 33]},
}
ROWS, TOKENS_A_ROUND = 16, 5


def load(
    sizes: dict[str, Any], drafter: dict[str, Any], backend: str, folder: Path
) -> tuple[dict[str, Rounds], int]:
    """The fused and the separate rounds, and the bytes that plain decoding reads."""
    tools = toolchain(Settings(device="cuda", backend=backend))
    source = load_source(stand_in(transformers.Qwen3ForCausalLM, transformers.Qwen3Config(**sizes)))
    target = rewrite_target(capture_model(source.model, source.name), 1024, "bfloat16")
    dflash = random_drafter("DFlash", sizes | drafter)
    programs = {
        fusion: build_program(target, dflash, ROWS - 1, "bfloat16", fusion)
        for fusion in ("fused", "separate")
    }
    plans = write_programs(programs, tools.lower, folder)
    return {name: open_rounds(folder / name, plan, backend) for name, plan in plans.items()}, plans["fused"][
        "weight_bytes"
    ]["plain"]


def round_timer(rounds: Rounds, cached: int, rows: int, steps: int) -> Callable[[], float]:
    """The first drafts are the target's own picks, so the drafter has `TOKENS_A_ROUND` rows to absorb."""
    prompt, pages, request = [1] * cached, range(cached // rounds.page_size + 3), Request([1] * cached, 100)
    rounds.run([Block(request, pages, 0, prompt, scored=1, draft_steps=steps)])
    tokens = [1] * rows
    for row in range(1, min(TOKENS_A_ROUND, rows)):
        tokens[row] = rounds.run([Block(request, pages, cached, tokens[:row], scored=row)])[0].committed[-1]
    block = Block(request, pages, cached, tokens, scored=rows, draft_steps=steps)

    def seconds() -> float:
        rounds.run([block])
        return rounds.seconds

    return seconds


def device_seconds(rounds: Rounds, replays: int) -> float:
    """Of the last round's graph, replayed back to back with no host in between."""
    executor: Any = rounds.executor
    began = time.perf_counter()
    for _ in range(replays):
        executor._device.replay(executor.last_graph)
    executor._device.wait()
    return (time.perf_counter() - began) / replays


def peer_timers(
    sizes: dict[str, Any], device: str, cached: int, tokens: int
) -> dict[str, Callable[[], float]]:
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.Qwen3Config(**sizes), dtype=torch.bfloat16
        ).eval()

    def timer(**options: Any) -> Callable[[], float]:
        contender = contenders.hugging_face(model, **options)
        return lambda: (run := contender([1] * cached, tokens)).decode_seconds / run.decoded

    # With a static cache, `generate` compiles its step in the mode that uses CUDA graphs.
    return {
        "Hugging Face eager": timer(),
        "torch.compile with CUDA graphs": timer(cache_implementation="static"),
    }


def bandwidth_timer(device: str, size: int) -> Callable[[], float]:
    """Seconds to read `size` bytes."""
    data = torch.ones(size // 4, device=device)

    def seconds() -> float:
        began = time.perf_counter()
        data.sum().item()
        return time.perf_counter() - began

    return seconds


def run(
    sizes: dict[str, Any],
    drafter: dict[str, Any],
    backend: str,
    device: str = "cuda",
    cached: int = 256,
    repeats: int = 20,
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        engines, weight_bytes = load(sizes, drafter, backend, Path(folder))
    fused, separate = engines["fused"], engines["separate"]
    timers = {
        "Reading the weights": bandwidth_timer(device, weight_bytes),
        **peer_timers(sizes, device, cached, tokens=repeats + 2),
        "specc, plain": round_timer(fused, cached, 1, -1),
        f"specc, verifying {ROWS} rows": round_timer(fused, cached, ROWS, -1),
        "specc, a separate DFlash round": round_timer(separate, cached, ROWS, ROWS - 1),
        "specc, a fused DFlash round": round_timer(fused, cached, ROWS, ROWS - 1),
    }
    seconds = defaultdict(list)
    for _ in range(1 + repeats):
        for name, timer in timers.items():
            seconds[name].append(timer())
        seconds["Its graph alone"].append(device_seconds(fused, repeats))
    series = {name: each[1:] for name, each in seconds.items()}  # the first turn compiles and captures
    floor, _, _, plain, verifying, staged, whole, graph = series.values()

    print(f"Random weights; {TOKENS_A_ROUND} tokens a DFlash round by force; {cached} cached; {backend}.\n")
    rates = {
        name: (TOKENS_A_ROUND if "DFlash" in name else 1) / statistics.median(each)
        for name, each in series.items()
    }
    rows = [
        [
            name,
            spread([1e3 * x for x in each]),
            f"{rates[name]:.0f}" if each not in (floor, verifying, graph) else "",
        ]
        for name, each in series.items()
    ]
    print_table(["", "Milliseconds", "Tokens/s"], rows)
    goals = [
        ["Plain decoding, as a share of the bandwidth", spread(ratios(floor, plain)), "0.8 or more"],
        [f"{ROWS} rows over one", spread(ratios(verifying, plain)), "1.1 or less"],
        ["The host's share of a round", spread([1 - each for each in ratios(graph, whole)], 3), "under 0.02"],
        ["Separate over fused", spread(ratios(staged, whole)), ""],
    ]
    print_table(["", "Measured", "Goal on an H100"], goals)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=("triton", "tvm"), default="triton")
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU, and a torch that was built for CUDA")
    run(QWEN3_8B, DFLASH, parser.parse_args().backend)
