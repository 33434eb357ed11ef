"""specc and its peers behind one call: greedy decoding from the same ids, with prefill timed apart."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from servers import LOOPBACK, running

import specc


@dataclass(frozen=True)
class Run:
    token_ids: list[int]
    first_token_seconds: float
    decoded: int  # tokens after the first emission
    decode_seconds: float


Contender = Callable[[list[int], int], Run]


def ours(model: specc.Model, draft_tokens: int | str) -> Contender:
    def run(prompt: list[int], count: int) -> Run:
        result = model.generate(prompt, max_tokens=count, draft_tokens=draft_tokens)
        stats = result.stats
        return Run(
            result.token_ids, stats.time_to_first_token, stats.generated_tokens - 1, stats.decode_seconds
        )

    return run


class _Clock:
    """A streamer for `generate`. Its first delivery is the prompt."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.counts: list[int] = []

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())
        self.counts.append(tokens.numel())

    def end(self) -> None:
        pass


def hugging_face(model: Any, **given: Any) -> Contender:
    import torch

    def run(prompt: list[int], count: int) -> Run:
        ids, clock = torch.tensor([prompt], device=model.device), _Clock()
        options = {
            "max_new_tokens": count,
            "do_sample": False,
            **given,
            "streamer": clock,
        }
        output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :]
        began, first, last = clock.times[0], clock.times[1], clock.times[-1]
        return Run(output.tolist(), first - began, sum(clock.counts[2:]), last - first)

    return run


@contextmanager
def llama_cpp(server: Path, model: Path, threads: int, options: Sequence[object] = ()) -> Iterator[Contender]:
    """Its own clock is used, so HTTP costs it nothing."""

    def run(prompt: list[int], count: int) -> Run:
        body = {"prompt": prompt, "n_predict": count, "temperature": 0, "top_k": 1}
        body |= {"cache_prompt": False, "return_tokens": True}
        with LOOPBACK.open(f"{url}/completion", json.dumps(body).encode()) as response:
            reply = json.load(response)
        timings = reply["timings"]
        decode_seconds = timings["predicted_ms"] / 1e3
        tokens = reply.get("tokens", [])  # which ik_llama.cpp does not give
        return Run(tokens, timings["prompt_ms"] / 1e3, timings["predicted_n"] - 1, decode_seconds)

    fixed = "-c", 2048, "-np", 1, "--cache-ram", 0, "--log-disable"
    with running([server, "-m", model, "-t", threads, *fixed, *options]) as url:
        yield run
