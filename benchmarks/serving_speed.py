"""Streamed chats through `specc serve`, beside an older checkout's. The two servers take turns."""

import argparse
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from report import print_table, ratios, spread
from servers import LOOPBACK, started

from specc.tools.prompts import read_prompts

LONGEST_PROMPT = 300  # characters, so that decoding is most of the work


def streamed_tokens(url: str, options: dict[str, object], prompt: str) -> int:
    body = {"messages": [{"role": "user", "content": prompt}], "stream": True, "seed": 0, **options}
    body["stream_options"] = {"include_usage": True}
    with LOOPBACK.open(f"{url}/v1/chat/completions", json.dumps(body).encode()) as reply:
        *_, last, _ = (line.removeprefix(b"data: ") for line in reply if line.strip())
    return json.loads(last)["usage"]["completion_tokens"]


def rate(url: str, options: dict[str, object], prompts: list[str], clients: int) -> float:
    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(partial(streamed_tokens, url, options), prompts)) / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", type=Path)
    parser.add_argument("--against", type=Path, nargs=2, metavar=("CHECKOUT", "ARTIFACT"), required=True)
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--repeats", type=int, default=4)
    given = parser.parse_args()
    prompts = [x.prompt for x in read_prompts(given.prompts) if isinstance(x.prompt, str)]
    prompts = [each for each in prompts if len(each) <= LONGEST_PROMPT]
    options, rows = {"max_tokens": given.max_tokens, "temperature": given.temperature}, []
    serve = [sys.executable, "-m", "specc", "serve", "--no-prefix-cache"]
    with (
        started([*serve, given.artifact.resolve()], Path(__file__).parents[1]) as (ours, _),
        started([*serve, given.against[1].resolve()], given.against[0]) as (theirs, _),
    ):
        for clients in given.clients:
            rates: dict[str, list[float]] = {ours: [], theirs: []}
            for turn in range(given.repeats):
                for url in [ours, theirs][:: (-1) ** turn]:
                    rates[url].append(rate(url, options, prompts[: max(clients, 4)], clients))
            rows.append([clients, *(spread(x, 0) for x in rates.values()), spread(ratios(*rates.values()))])
    print_table(["Clients", "This checkout, tokens/s", "The other", "Ratio"], rows)


if __name__ == "__main__":
    main()
