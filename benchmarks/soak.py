"""Many mixed requests against `specc serve`, a tenth of them cancelled: errors, and memory as they go."""

import argparse
import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families
from report import print_table
from servers import running

TOPICS = "rivers", "prime numbers", "bread", "the moon", "sorting", "Seoul", "bees"
SCHEMA = {"type": "object", "properties": {"answer": {"enum": ["yes", "no"]}}, "required": ["answer"]}
OPTIONS = (
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9, "n": 2},
    {"logprobs": True, "top_logprobs": 3},
    {"stop": [".", "\n"], "frequency_penalty": 0.5, "min_p": 0.05},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "verdict", "schema": SCHEMA}}},
    {
        "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
        "tool_choice": "required",
    },
    {"draft_tokens": 0},
)


def ask(http: httpx.Client, number: int) -> str:
    chooser, is_cancelled = random.Random(number), number % 10 == 0
    message = {"role": "user", "content": f"Fact {number} about {chooser.choice(TOPICS)}?"}
    body = {"messages": [message], "seed": number, "max_tokens": chooser.randint(1, 16)} | chooser.choice(
        OPTIONS
    )
    body |= {"stream": True, "max_tokens": 500} if is_cancelled else {"stream": chooser.random() < 0.5}
    with http.stream("POST", "/v1/chat/completions", json=body) as reply:
        lines = (each.removeprefix("data: ") for each in reply.iter_lines() if each)
        chunks = [json.loads(each) for each in ([next(lines)] if is_cancelled else lines) if each != "[DONE]"]
    ended = sum(bool(x["finish_reason"]) for each in chunks for x in each.get("choices", ()))
    if any("error" in each for each in chunks) or not (is_cancelled or ended == body.get("n", 1)):
        return "failed"
    return "cancelled" if is_cancelled else "answered"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", type=Path)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=24)
    parser.add_argument("--cache-gb", type=float, default=0.05, help="small, so that prefixes fill it early")
    arguments, outcomes, rows = parser.parse_args(), Counter[str](), []
    command = [sys.executable, "-m", "specc", "serve", arguments.artifact, "--cache-gb", arguments.cache_gb]
    with (
        running(command) as url,
        httpx.Client(base_url=url, timeout=600, trust_env=False) as http,
        ThreadPoolExecutor(arguments.clients) as pool,
    ):
        step = max(arguments.requests // 8, 1)
        for start in range(0, arguments.requests, step):
            outcomes.update(pool.map(lambda number: ask(http, number), range(start, start + step)))
            time.sleep(1)
            families = text_string_to_metric_families(http.get("/metrics").text)
            values = {each.name: each.value for family in families for each in family.samples}
            memory, used = (
                values["process_resident_memory_bytes"] / 2**20,
                values["specc:kv_cache_usage_perc"],
            )
            rows.append([*(outcomes[x] for x in ("answered", "cancelled", "failed")), f"{memory:.1f}", used])
    print_table(["Answered", "Cancelled", "Failed", "Resident MiB", "Cache in use"], rows)
    sys.exit(outcomes["failed"] > 0)


if __name__ == "__main__":
    main()
