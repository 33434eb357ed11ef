"""`auto` against plain decoding as the batch grows. Two engines take short turns, so that drift cancels."""

import argparse
import time
from pathlib import Path

from report import print_table
from serving import LONGEST_PROMPT
from turns import engines

import specc
from specc.runtime.engine.engine import Engine
from specc.runtime.engine.request import Request
from specc.tools.prompts import read_prompts

REQUESTS = {1: 5, 4: 12, 16: 32, 32: 64}  # by clients
TURN_SECONDS = 0.05


class Clients:
    """Each sends its next request as its last one ends."""

    def __init__(self, engine: Engine, count: int, requests: list[Request]) -> None:
        self._engine, self._count, self._unsent, self._requests = engine, count, list(requests), requests
        self.seconds = 0.0

    @property
    def progress(self) -> float:
        return sum(1 if x.finish_reason else len(x.token_ids) / x.max_tokens for x in self._requests)

    def take_turn(self) -> None:
        engine, began = self._engine, time.perf_counter()
        while time.perf_counter() - began < TURN_SECONDS and self.progress < len(self._requests):
            while self._unsent and len(engine.running) + len(engine.waiting) < self._count:
                engine.submit(self._unsent.pop(0))
            engine.step()
        self.seconds += time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", type=Path)
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--max-tokens", type=int, default=96)
    arguments, rows = parser.parse_args(), []
    model = specc.load(arguments.artifact, prefix_cache=False)
    field = engines(model, ("plain", "auto"))
    entries, ends = read_prompts(arguments.prompts), tuple(model.artifact.metadata.end_ids)
    prompts = [model.encode(each.prompt) for each in entries if len(each.prompt) <= LONGEST_PROMPT]
    for count, total in REQUESTS.items():
        sides, chosen = [], (prompts * total)[:total]
        for engine, drafts in zip(field.values(), (0, None), strict=True):
            options = {"end_ids": ends, "draft_tokens": drafts, "tree": True}
            requests = [Request(each, arguments.max_tokens, **options) for each in chosen]
            sides.append(Clients(engine, count, requests))
        while (behind := min(sides, key=lambda each: each.progress)).progress < total:
            behind.take_turn()
        tokens = sum(len(each.token_ids) for each in requests)
        rates = [tokens / each.seconds for each in sides]
        rows.append([count, *(f"{each:.1f}" for each in rates), f"{rates[1] / rates[0]:.2f}"])
    print_table(["Clients", "Plain, tokens/s", "auto", "Ratio"], rows)


if __name__ == "__main__":
    main()
