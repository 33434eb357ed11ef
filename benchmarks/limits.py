"""Tries each limit of docs/limits.md in a process with capped memory and time.

Just past a limit there must be a quick refusal that names it. Ten times the usual size must be accepted, and
cost not much more than ten times as much. Times are CPU time.
"""

import argparse
import contextlib
import multiprocessing
import resource
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import limit_inputs as inputs
from limit_inputs import HELLO, archive, body, chat, completion, file, output, prompts, schema
from report import print_table

import specc
from specc import SpeccError
from specc.api import checked_threads
from specc.compiler.settings import Settings
from specc.drafters.formats.common import windows
from specc.drafters.formats.config import Config
from specc.frontend.sources.files import read_text
from specc.tools.compare.options import CompareOptions
from specc.tools.compare.programs import recipes

CAP_SECONDS, CAP_BYTES = 10, 2 << 30
REFUSAL_SECONDS, MOST_MEGABYTES = 2.0, 300
MOST_GROWTH = 20  # for ten times the size
NOISE_SECONDS, NOISE_MEGABYTES = 0.005, 2


class Trial(NamedTuple):
    name: str
    prepare: Callable[[int], inputs.Call]  # an input of that size
    usual: int = 0
    refused: int = 0  # the size just past the limit
    says: str = ""


_TOOL, _CALL = {"type": "function", "function": {"name": "f"}}, {"function": {"name": "f", "arguments": "{}"}}
_OPEN_CALL = '{"name": "f", "arguments": {"x": "'
_PAIRS = "{% for m in messages %}{% for other in messages %}{% endfor %}{% endfor %}a"
_COPIES = "{% for m in messages %}{{ text }}{% endfor %}"
MIB = 1 << 20

# fmt: off
TRIALS = [
    Trial("Body, bytes", lambda n: body(b'{"prompt": "a"}'.ljust(n)), 400_000, 4 * MIB + 1, "4 MiB"),
    Trial("Body, nesting", lambda n: body(b"[" * n + b"]" * n), 0, 65, "64 deep"),
    Trial("Body, brackets", lambda n: chat(chat_template_kwargs={"a": [[]] * (n // 2)}), 20_000, 2**18, "262144"),
    Trial("Body, an array", lambda n: completion([1] * n, context=4096), 0, 2**18 + 1, "262144"),
    Trial("Body, digits of a number", lambda n: body(b'{"seed": %s}' % (b"1" * n)), 0, 4301, "4300 digits"),
    Trial("Messages", lambda n: chat(messages=HELLO * n), 800, 8193, "8192"),
    Trial("Parts of a message", lambda n: chat(messages=[{"role": "user", "content": [{"type": "text", "text": "<"}] * n}]), 5000),
    Trial("Control tokens in a message", lambda n: chat(messages=[{"role": "user", "content": "</s>" * n}]), 5000),
    Trial("Calls in a message", lambda n: chat(messages=[{"role": "assistant", "tool_calls": [_CALL] * n}]), 12, 129, "128"),
    Trial("Calls' arguments, brackets", inputs.arguments, 0, 2**18 + 2, "262144"),
    Trial("Tools", lambda n: chat(tools=[_TOOL] * n), 12, 129, "128"),
    Trial("Tools, bytes", lambda n: chat(tools=[_TOOL | {"function": {"name": "f", "description": "a" * n}}]), 12_000, 2**17, "128 KiB"),
    Trial("Schema, bytes", lambda n: schema({"description": "a" * n}), 12_000, 2**17, "128 KiB"),
    Trial("Schema, properties", lambda n: schema({"properties": {f"a{i}": {"type": "null"} for i in range(n)}}), 20),
    Trial("Schema, choices", lambda n: schema({"enum": [f"a{i}" for i in range(n)]}), 500),
    Trial("Schema, pattern", lambda n: schema({"type": "string", "pattern": "a" * n}), 400, 4097, "4096"),
    Trial("Schema, chain of $ref", inputs.references, 5, 2500, "too deep"),
    Trial("Choices, `n`", lambda n: completion(n=n), 1, 17, "16"),
    Trial("Prompts in a request", lambda n: completion(["a" * 1000] * n), 12, 129, "128"),
    Trial("Prompt, characters", lambda n: completion("a " * (n // 2), context=2**17), 12_000, 2**17, "too long"),
    Trial("Prompt, ids", lambda n: completion([1] * n), 100_000, 2**20, "too long"),
    Trial("Prompt to count", inputs.tokenized, 26_000, 2**18 + 2, "too long"),
    Trial("Standard input", inputs.piped, 800_000, 64 * 2**17 + 1, "too long"),
    Trial("Stop strings", lambda n: output("ab" * 2000, stop=[f"ab{i}" for i in range(n)]), 6, 65, "64"),
    Trial("Stop string, characters", lambda n: output("a" * 4000, stop="a" * (n - 1) + "b"), 100, 1025, "1024"),
    Trial("Biased tokens", lambda n: completion(logit_bias=dict.fromkeys(range(n), 1)), 100, 1025, "1024"),
    Trial("`top_logprobs`", lambda n: completion(logprobs=n), 2, 21, "20"),
    Trial("Prompts' log-probabilities", lambda n: completion([1] * (n // 2), echo=True, logprobs=1), 50_000, 2**19 + 2, "524288"),
    Trial("`stop_token_ids`", lambda n: completion(stop_token_ids=list(range(n))), 0, 17, "16"),
    Trial("Template, loop steps", lambda n: chat(_PAIRS, messages=HELLO * int(n**0.5)), 100_000, 2**22, "steps"),
    Trial("Template, characters", lambda n: chat(_COPIES, messages=HELLO * (n // MIB), chat_template_kwargs={"text": "a" * MIB}), 0, 65 * MIB, "characters;"),
    Trial("Output, content", lambda n: output("a<" * (n // 2)), 12_000),
    Trial("Output, spaces first", lambda n: output(" " * n), 12_000),
    Trial("Output, reasoning", lambda n: output("<think>" + "é" * (n // 2), stop="a"), 12_000),
    Trial("Output, a call", lambda n: output("<tool_call>" + _OPEN_CALL + "a<" * (n // 2)), 12_000),
    Trial("Output, a call that quotes its end", lambda n: output("<tool_call>" + _OPEN_CALL + "</tool_call>" * (n // 12)), 12_000),
    Trial("Output, a Llama's call", lambda n: output(" " + _OPEN_CALL + "a" * n, "llama"), 12_000),
    Trial("Prompts in one `generate`", inputs.batch, 300),
    Trial("Prompt file, bytes", lambda n: prompts("txt", "a" * min(n, 10 * MIB), n), MIB, 64 * MIB + 1, "64 MiB"),
    Trial("Prompt file, lines", lambda n: prompts("txt", "a\n" * n), 10_000, 100_001, "100000"),
    Trial("Prompt file, JSON items", lambda n: prompts("json", "[" + '"a",' * (n - 1) + '"a"]'), 10_000, 100_001, "100000"),
    Trial("Prompt file, JSON nesting", lambda n: prompts("json", "[" * n), 0, 100_000, "too deeply"),
    Trial("Prompt file, rows", lambda n: prompts("csv", "prompt\n" + "a\n" * n), 10_000, 100_001, "100000"),
    Trial("Prompt file, columns", lambda n: prompts("csv", "prompt" + ",a" * n + "\nb" * n), 5000),
    Trial("Prompt file, blank lines", lambda n: prompts("txt", "\r" * n + "a"), 10_000),
    Trial("Prompt file, fences", lambda n: prompts("jsonl", "```\n" * n + '"a"'), 100_000),
    Trial("GGUF, tokens", lambda n: inputs.gguf(tokens=n), 150_000, 2**21 + 1, "2,097,152"),
    Trial("GGUF, header bytes", lambda n: inputs.gguf(text_bytes=n), 6 * MIB, 64 * MIB, "64 MiB"),
    Trial("GGUF, tensors", lambda n: inputs.gguf(tensors=n), 1000, 65_537, "65,536"),
    Trial("Archive, nodes", lambda n: archive(nodes=n), 100),
    Trial("Archive, JSON bytes", lambda n: archive(json_bytes=n), 0, 512 * MIB + 1, "512 MiB"),
    Trial("Archive, JSON nesting", lambda n: archive(nesting=n // 2), 0, 129, "128 levels"),
    Trial("Archive, unpacked bytes", lambda n: archive(zeros=n), 3 * MIB, 70 * MIB, "unpacks"),
    Trial("Archive, shape expression", lambda n: archive(shape="+ 0".rjust(n)), 900, 10_000, "shape expression"),
    Trial("Archive, exponent", lambda n: archive(shape=f" + 0*9**{n}"), 6, 65, "shape expression"),
    Trial("Archive, nested powers", lambda n: archive(shape=" + 0*" + "(" * n + "9" + "**64)" * n), 0, 3, "shape expression"),
    Trial("Config or tokenizer, bytes", lambda n: partial(read_text, file("config.json", "{}", n)), MIB, 256 * MIB + 1, "256 MiB"),
    Trial("Manifest, bytes", inputs.manifest, 0, 64 * MIB + 1, "64 MiB"),
    Trial("Plan, launches", inputs.launches, 2000),
    Trial("Drafter, taps", lambda n: partial(Config("a", {"taps": [1] * n}).numbers, "taps"), 0, 257, "256"),
    Trial("Drafter, layers", lambda n: partial(windows, Config("a", {"num_hidden_layers": n})), 0, 257, "256"),
    Trial("`--passes`", lambda n: partial(specc.compile, inputs.tiny_model(), passes=["default"] * n), 0, 257, "256"),
    Trial("`--draft-window`", lambda n: partial(Settings, draft_window=n), 0, 2**20 + 1, "1048576"),
    Trial("`--context`", lambda n: partial(Settings, context=n), 0, 2**20 + 1, "1048576"),
    Trial("`--max-sequences`", lambda n: partial(Settings, max_sequences=n), 0, 1025, "1024"),
    Trial("`--max-batch-tokens`", lambda n: partial(Settings, max_batch_tokens=n), 0, 16385, "16384"),
    Trial("`--max-draft-tokens`", lambda n: partial(Settings, max_draft_tokens=n), 0, 64, "63"),
    Trial("`--end-ids`", lambda n: partial(Settings, end_ids=[1] * n), 0, 33, "32"),
    Trial("`--threads`", lambda n: partial(checked_threads, n), 0, 1025, "1024"),
    Trial("`compare`, programs", lambda n: partial(recipes, CompareOptions(["ngram"] * n, ["fused"])), 0, 65, "64"),
    Trial("`compare`, cases", lambda n: partial(CompareOptions, batches=[1] * n), 0, 65, "64"),
    Trial("`compare --batch`", lambda n: partial(CompareOptions, batches=[n]), 0, 17, "16"),
    Trial("`compare --draft-tokens`", lambda n: partial(CompareOptions, draft_tokens=[1] * n), 0, 17, "16"),
]
# fmt: on


class Cost(NamedTuple):
    outcome: str  # "accepted", a refusal, or how it died
    seconds: float = CAP_SECONDS
    megabytes: float = 0.0


def status_bytes(key: str) -> int:
    return int(Path("/proc/self/status").read_text().partition(f"{key}:")[2].split()[0]) << 10


def run_capped(trial: Trial, size: int, results: Connection) -> None:
    call, outcome = trial.prepare(size), "accepted"
    resource.setrlimit(resource.RLIMIT_AS, (status_bytes("VmSize") + CAP_BYTES,) * 2)
    signal.setitimer(signal.ITIMER_PROF, CAP_SECONDS)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, began = status_bytes("VmRSS"), time.process_time()
    try:
        call()
    except SpeccError as error:
        outcome = str(error)
    results.send(Cost(outcome, time.process_time() - began, (status_bytes("VmHWM") - before) / 1e6))


def measure(trial: Trial, size: int) -> Cost:
    reader, writer = multiprocessing.Pipe(duplex=False)
    (
        child := multiprocessing.get_context("fork").Process(target=run_capped, args=(trial, size, writer))
    ).start()
    child.join()
    return reader.recv() if reader.poll() else Cost(f"died with status {child.exitcode}")


def row_of(trial: Trial) -> list[str]:
    cells, faults = [trial.name, "", "", "", "", ""], []
    if trial.refused:
        past = measure(trial, trial.refused)
        cells[1:3] = f"{trial.refused:,}", f"{past.seconds:.2f} s, {past.megabytes:.0f} MB"
        faults += [f"past the limit: {past.outcome}"] * (trial.says not in past.outcome)
        faults += ["a costly refusal"] * (past.seconds > REFUSAL_SECONDS or past.megabytes > MOST_MEGABYTES)
    if trial.usual:
        usual, large = (measure(trial, trial.usual * times) for times in (1, 10))
        cells[3:] = f"{trial.usual:,}", *(f"{x.seconds:.2f} s, {x.megabytes:.0f} MB" for x in (usual, large))
        faults += {each.outcome for each in (usual, large)} - {"accepted"}
        faults += ["time grows too fast"] * (large.seconds > MOST_GROWTH * max(usual.seconds, NOISE_SECONDS))
        faults += ["memory grows too fast"] * (
            large.megabytes > min(MOST_GROWTH * max(usual.megabytes, NOISE_MEGABYTES), MOST_MEGABYTES)
        )
    return [*cells, "; ".join(faults)[:200] or "met"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="the starts of some trials' names")
    starts = tuple(parser.parse_args().only or [""])
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        inputs.tiny_artifact()  # once, for all the children
        archive()()
        completion()()
        rows = [row_of(each) for each in TRIALS if each.name.startswith(starts)]
    print_table(
        ["Input", "Past the limit", "Its refusal", "Usual size", "Its cost", "Ten times that", "Goal"], rows
    )
    sys.exit(any(row[-1] != "met" for row in rows))


if __name__ == "__main__":
    main()
