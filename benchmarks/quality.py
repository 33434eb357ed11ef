"""Perplexity, and KL divergence from llama.cpp's run of the first GGUF, on the same tokens for all."""

import argparse
import re
import subprocess
import tempfile
from collections.abc import Iterator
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
_LEAST_COUNTED = -16.0  # llama-perplexity leaves out less likely tokens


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


def read_base(path: Path, count: int) -> tuple[list[list[int]], Iterator[NDArray[np.float32]]]:
    """Each chunk's tokens and log-probabilities. A row of them is a step, a minimum, and 16-bit codes."""
    words = np.memmap(path, np.int32, "r")
    vocabulary, end = words[3], _HEADER_WORDS + count * CHUNK
    stored = words[end:].reshape(count, CHUNK - SCORED_FROM - 1, -1)
    parts = ((x[:, :2].view(np.float32), x[:, 2:].view(np.uint16)[:, :vocabulary]) for x in stored)
    return words[_HEADER_WORDS:end].reshape(-1, CHUNK).tolist(), (x[:, :1] * y + x[:, 1:] for x, y in parts)


def ours(path: Path, base: Path, count: int) -> list[str]:
    surprise = divergence = 0.0
    with specc.load(path) as model:
        for chunk, theirs in zip(*read_base(base, count), strict=True):
            own = log_probabilities(model, chunk)
            surprise -= own[np.arange(len(own)), chunk[SCORED_FROM + 1 :]].mean() / count
            terms = np.exp(theirs) * (theirs - own) * (theirs > _LEAST_COUNTED)
            divergence += terms.sum(1).mean() / count
        manifest = model.artifact.metadata
    name, size = (
        f"specc, {manifest.target.name}, {manifest.options.weights}",
        manifest.entries["plain"].weight_bytes,
    )
    return [name, f"{size / 1e6:.0f}", f"{np.exp(surprise):.3f}", f"{divergence:.5f}"]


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
        rows += [ours(each, base, arguments.chunks) for each in arguments.artifacts]
    print_table(["", "MB", "Perplexity", "KL divergence"], rows)


if __name__ == "__main__":
    main()
