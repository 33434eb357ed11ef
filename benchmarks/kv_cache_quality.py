"""KL divergence from the first artifact at the end of a long text, as when they differ in `--kv-cache`."""

import argparse
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from report import print_table

import specc
from specc.runtime.engine.request import Request
from specc.runtime.engine.rounds import Block
from specc.tools.prompts import read_prompts

CHUNK, SCORED_ROWS = 256, 32


def log_probabilities(model: specc.Model, text: list[int], scored: int) -> NDArray[np.float64]:
    rounds, request, parts = model._engine.rounds, Request(text, 1000, top_logprobs=0), []
    pages, unscored = range(len(text) // rounds.page_size + 1), len(text) - scored
    for start in range(0, unscored, CHUNK):
        rounds.run([Block(request, pages, start, text[start : min(start + CHUNK, unscored)], scored=0)])
    for start in range(unscored, len(text), SCORED_ROWS):
        tokens = text[start : start + SCORED_ROWS]
        rounds.run([Block(request, pages, start, tokens, scored=len(tokens))])
        parts.append(rounds.memory.live("logits").astype(np.float64))
    logits = np.concatenate(parts)[:-1]
    logits -= logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifacts", type=Path, nargs="+")
    parser.add_argument("--prompts", type=Path, required=True, help="their text is joined")
    parser.add_argument("--length", type=int, default=8000)
    parser.add_argument("--scored", type=int, default=512)
    arguments, rows, results = parser.parse_args(), [], []
    for path in arguments.artifacts:
        with specc.load(path) as model:
            text = [token for each in read_prompts(arguments.prompts) for token in model.encode(each.prompt)]
            text, manifest = text[: arguments.length], model.artifact.metadata
            results.append(own := log_probabilities(model, text, arguments.scored))
        perplexity = np.exp(-own[np.arange(len(own)), text[-len(own) :]].mean())
        divergence = (np.exp(results[0]) * (results[0] - own)).sum(1).mean()
        agreement = (own.argmax(1) == results[0].argmax(1)).mean()
        figures = f"{perplexity:.3f}", f"{divergence:.1e}", f"{agreement:.1%}"
        rows.append([manifest.options.kv_cache, manifest.memory.cache_per_token, *figures])
    print_table(["KV cache", "Bytes a token", "Perplexity", "KL divergence", "Same top token"], rows)


if __name__ == "__main__":
    main()
