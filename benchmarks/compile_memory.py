"""The peak anonymous memory and the CPU time of compiling, with an empty cache. Linux only.

Anonymous memory is RssAnon, summed over all the processes of a compile and sampled every 20 ms. It leaves out
mapped files, whose pages the system can drop at any time.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch
from report import print_table
from safetensors.torch import save_file

CHECKOUT = Path(__file__).resolve().parent.parent
MIXTURE = "{mixture}"
CASES = {
    "1.7b-int4": [
        *("HuggingFaceTB/SmolLM2-1.7B-Instruct", "--weights", "int4"),
        *("--draft", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    ],
    "moe": [MIXTURE],
    "moe-int4": [MIXTURE, "--weights", "int4"],
}
HIDDEN, EXPERT_WIDTH, EXPERTS, HEADS, KV_HEADS, HEAD_SIZE, VOCABULARY = 2048, 768, 64, 16, 4, 128, 32000


def layer_shapes() -> dict[str, tuple[int, ...]]:
    """As Qwen3's released mixtures are stored: three tensors for each expert."""
    attention = {
        "q_proj": (HEADS * HEAD_SIZE, HIDDEN),
        "o_proj": (HIDDEN, HEADS * HEAD_SIZE),
        **dict.fromkeys(("k_proj", "v_proj"), (KV_HEADS * HEAD_SIZE, HIDDEN)),
        **dict.fromkeys(("q_norm", "k_norm"), (HEAD_SIZE,)),
    }
    expert = dict.fromkeys(("gate_proj", "up_proj"), (EXPERT_WIDTH, HIDDEN))
    expert["down_proj"] = HIDDEN, EXPERT_WIDTH
    return {
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (HIDDEN,)),
        **{f"self_attn.{name}": shape for name, shape in attention.items()},
        "mlp.gate": (EXPERTS, HIDDEN),
        **{f"mlp.experts.{i}.{name}": shape for i in range(EXPERTS) for name, shape in expert.items()},
    }


def write_mixture(folder: Path, gigabytes: float) -> None:
    """Random bf16 weights of at least that size, written one layer at a time."""
    ends = dict.fromkeys(("model.embed_tokens", "lm_head"), (VOCABULARY, HIDDEN))
    shards: list[dict[str, tuple[int, ...]]] = [{**ends, "model.norm": (HIDDEN,)}]
    while 2 * sum(torch.Size(shape).numel() for each in shards for shape in each.values()) < gigabytes * 1e9:
        shards.append(
            {f"model.layers.{len(shards) - 1}.{name}": each for name, each in layer_shapes().items()}
        )
    generator, shard_of = torch.Generator().manual_seed(0), {}
    # Each matrix is a window at a random place in this pool, which is far quicker than drawing its numbers.
    pool = (0.02 * torch.randn(2 * VOCABULARY * HIDDEN, generator=generator)).bfloat16()

    def tensor(shape: tuple[int, ...]) -> torch.Tensor:
        if len(shape) == 1:
            return torch.ones(shape, dtype=torch.bfloat16)
        start = int(torch.randint(len(pool) // 2, (), generator=generator))
        return pool[start : start + shape[0] * shape[1]].view(shape).clone()

    folder.mkdir(parents=True, exist_ok=True)
    for number, shapes in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file({f"{name}.weight": tensor(shape) for name, shape in shapes.items()}, folder / file)
        shard_of |= {f"{name}.weight": file for name in shapes}
    config = {
        "model_type": "qwen3_moe",
        "num_hidden_layers": len(shards) - 1,
        "hidden_size": HIDDEN,
        "moe_intermediate_size": EXPERT_WIDTH,
        "num_experts": EXPERTS,
        "num_experts_per_tok": 4,
        "norm_topk_prob": True,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_SIZE,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 4096,
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
    (folder / "config.json").write_text(json.dumps(config))


def anonymous_bytes(process: int) -> int:
    """With its descendants'."""
    total = 0
    with suppress(OSError):  # it may end at any time
        found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process}/status").read_text())
        total += int(found[1]) << 10 if found else 0
        for children in Path(f"/proc/{process}/task").glob("*/children"):
            total += sum(anonymous_bytes(int(child)) for child in children.read_text().split())
    return total


def measure(checkout: Path, arguments: list[str]) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "specc", "compile", *arguments, "-o", f"{scratch}/artifact"]
        environment = os.environ | {"PYTHONPATH": str(checkout), "SPECC_CACHE": f"{scratch}/cache"}
        process = subprocess.Popen(command, cwd=scratch, env=environment, stdout=subprocess.DEVNULL)
        peak, began = 0, time.perf_counter()
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            peak = max(peak, anonymous_bytes(process.pid))
            time.sleep(0.02)
        seconds, (_, status, usage) = time.perf_counter() - began, ended
    if status:
        raise SystemExit(f"failed in {checkout}: specc compile {' '.join(arguments)}")
    return [f"{peak / 1e9:.2f}", f"{usage.ru_utime + usage.ru_stime:.0f}", f"{seconds:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument(
        "--against", type=Path, metavar="DIR", help="an older checkout, to run beside this one"
    )
    parser.add_argument(
        "--mixture", type=Path, metavar="DIR", help="keep the random checkpoint here, or reuse it"
    )
    parser.add_argument("--gigabytes", type=float, default=8, help="the size of a new random checkpoint")
    options = parser.parse_args()
    checkouts = {"this": CHECKOUT} | ({"older": options.against.resolve()} if options.against else {})
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        mixture = (options.mixture or Path(scratch)).resolve()
        for case in options.cases:
            if MIXTURE in CASES[case] and not (mixture / "config.json").exists():
                write_mixture(mixture, options.gigabytes)
            arguments = [each.format(mixture=mixture) for each in CASES[case]]
            rows += [[case, name, *measure(checkout, arguments)] for name, checkout in checkouts.items()]
    print_table(["Case", "Checkout", "Anonymous memory, GB", "CPU time, s", "Wall time, s"], rows)


if __name__ == "__main__":
    main()
