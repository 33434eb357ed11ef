"""Perplexity, and KL divergence from the first model of each kind, beside llama.cpp on the same tokens."""

import argparse
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from report import print_table

import specc
from specc.runtime.engine.request import Request
from specc.runtime.engine.rounds import Block
from specc.runtime.executors.machine import usable_cores
from specc.tools.prompts import read_prompts

CHUNK, SCORED_FROM, ROWS = 512, 256, 32  # as llama-perplexity: the first half of a chunk is context
_HEADER_WORDS = 5  # of its file of log-probabilities, before the tokens


def log_probabilities(model: specc.Model, chunk: list[int]) -> NDArray[np.float32]:
    rounds, request, parts = model._engine.rounds, Request(chunk, 1000, top_logprobs=0), []
    pages = range(CHUNK // rounds.page_size + 1)
    rounds.run([Block(request, pages, 0, chunk[:SCORED_FROM], scored=0)])
    for start in range(SCORED_FROM, CHUNK, ROWS):
        rounds.run([Block(request, pages, start, chunk[start : start + ROWS], scored=ROWS)])
        parts.append(rounds.memory.live("logits").copy())
    logits = np.concatenate(parts)[:-1]
    logits -= logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def ours(paths: Sequence[Path], chunks: list[list[int]]) -> list[list[str]]:
    models, sums = [specc.load(each) for each in paths], np.zeros((len(paths), 2))
    for chunk in chunks:
        each = [log_probabilities(model, chunk) for model in models]
        for total, own in zip(sums, each, strict=True):
            surprise = -own[np.arange(len(own)), chunk[SCORED_FROM + 1 :]].mean()
            total += surprise, (np.exp(each[0]) * (each[0] - own)).sum(1).mean()
    rows = []
    for model, (surprise, divergence) in zip(models, sums / len(chunks), strict=True):
        manifest = model.artifact.metadata
        name, size = f"specc {manifest.options.weights}", manifest.entries["plain"].weight_bytes
        rows.append([name, f"{size / 1e6:.0f}", f"{np.exp(surprise):.3f}", f"{divergence:.5f}"])
    return rows


def theirs(arguments: argparse.Namespace, text: Path, base: Path) -> list[list[str]]:
    command = [arguments.llama_perplexity, "-f", text, "-c", CHUNK, "-b", CHUNK, "--chunks", arguments.chunks]
    command += ["-t", usable_cores(), "--kl-divergence-base", base]
    rows = []
    for gguf in arguments.ggufs:
        words = list(map(str, [*command, "-m", gguf, *["--kl-divergence"] * bool(rows)]))
        said = subprocess.check_output(words, stderr=subprocess.STDOUT, text=True, errors="replace")
        (perplexity,) = re.findall(r"(?:Final estimate: PPL =|Mean PPL\(Q\) +:) +(\S+)", said)
        (divergence,) = re.findall(r"Mean +KLD: +(\S+)", said) if rows else ["0"]
        size = gguf.stat().st_size / 1e6
        rows.append([gguf.name, f"{size:.0f}", f"{float(perplexity):.3f}", f"{float(divergence):.5f}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifacts", type=Path, nargs="+")
    parser.add_argument("--ggufs", type=Path, nargs="+", required=True)
    parser.add_argument("--llama-perplexity", type=Path, required=True)
    parser.add_argument("--prompts", type=Path, required=True, help="their text is joined")
    parser.add_argument("--chunks", type=int, default=16)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        text, base = Path(folder, "text"), Path(folder, "base")
        prompts = (each.prompt for each in read_prompts(arguments.prompts))
        text.write_text("\n\n".join(x if isinstance(x, str) else x[-1]["content"] for x in prompts))
        rows = theirs(arguments, text, base)
        tokens = np.fromfile(base, np.int32, _HEADER_WORDS + arguments.chunks * CHUNK)[_HEADER_WORDS:]
    rows += ours(arguments.artifacts, tokens.reshape(-1, CHUNK).tolist())
    print_table(["", "MB", "Perplexity", "KL divergence"], rows)


if __name__ == "__main__":
    main()
