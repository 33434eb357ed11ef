"""Whether `serve` keeps a GPU busy while it streams. A tiny model and a sleep stand in for the GPU."""

import argparse
import asyncio
import gc
import json
import multiprocessing
import os
import random
import signal
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from itertools import pairwise

import tokenizers
import torch
import transformers
from host_time import StandIn
from report import print_table

import specc
from specc.runtime.engine.overlapped import OverlappedEngine
from specc.runtime.engine.rounds import Executor, Extent, Rounds
from specc.runtime.server.app import Server, ServerOptions
from specc.runtime.server.listening import bind, listen

WARM_UP_SECONDS = 3


class Sleeper(StandIn):
    def __init__(self, executor: Executor, seconds: float) -> None:
        super().__init__(executor)
        self._seconds, self.starts = seconds, list[tuple[float, int]]()

    def run_beside(
        self, schedule: Sequence[str], extent: Extent, masks: object, meanwhile: Callable[[], None]
    ) -> tuple[float, float]:
        self.starts.append((began := time.perf_counter(), extent.sequences))
        self._executor.run(schedule, extent)
        meanwhile()
        time.sleep(max(began + self._seconds - time.perf_counter(), 0))
        return 0.0, 0.0


async def client(port: int, chooser: random.Random) -> None:
    """It parses nothing, since it shares the machine."""
    while True:
        message = {"role": "user", "content": "".join(chooser.choices("abcdefgh ", k=32))}
        options = {"stream": True, "temperature": 0, "max_tokens": chooser.randint(1, 800)}
        body = json.dumps({"messages": [message], **options})
        head = "Host: localhost\r\nConnection: close\r\nContent-Type: application/json"
        head += f"\r\nContent-Length: {len(body)}"
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        if b" 200 " not in (status := await reader.readline()):
            raise SystemExit(status + await reader.read())
        while await reader.read(1 << 16):
            pass
        writer.close()


def load(port: int, clients: int) -> None:
    async def everyone() -> None:
        await asyncio.gather(*(client(port, random.Random(seed)) for seed in range(clients)))

    asyncio.run(everyone())


def tiny_model(sequences: int, folder: str) -> specc.Model:
    letters = "abcdefghijklmnopqrstuvwxyzĠ"
    words = tokenizers.Tokenizer(tokenizers.models.BPE({each: i for i, each in enumerate(letters)}, []))
    words.pre_tokenizer, words.decoder = (
        tokenizers.pre_tokenizers.ByteLevel(),
        tokenizers.decoders.ByteLevel(),
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.chat_template = "{% for each in messages %}{{ each.content }}{% endfor %}"
    sizes = {"vocab_size": len(letters), "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(
        "mistral", num_attention_heads=1, num_key_value_heads=1, sliding_window=16, eos_token_id=None, **sizes
    )
    torch.manual_seed(0)
    limits = {"max_sequences": sequences, "max_batch_tokens": 2048, "context": 1024}
    target = transformers.AutoModelForCausalLM.from_config(config)
    tokenizer.save_pretrained(folder)
    specc.compile(target, tokenizer=folder, output=f"{folder}/artifact", **limits).close()
    return specc.load(f"{folder}/artifact", threads=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=128)
    parser.add_argument("--draft-tokens", type=int, default=0)
    parser.add_argument("--round-ms", type=float, default=12.0)
    parser.add_argument("--seconds", type=float, default=10.0)
    given = parser.parse_args()
    folder = tempfile.TemporaryDirectory()
    own = (model := tiny_model(given.clients, folder.name))._engine.rounds
    device = Sleeper(own.executor, given.round_ms / 1e3)
    engine = OverlappedEngine(Rounds(own.plan, own.memory, device), device, 64)
    server = Server(model.artifact, engine, ServerOptions(draft_tokens=given.draft_tokens))
    gc.freeze()  # a real server has not imported torch
    gc.set_threshold(100_000)  # as the command line does
    tokens: list[int] = []
    with bind("127.0.0.1", 0) as listener:
        clients = multiprocessing.Process(target=load, args=(listener.getsockname()[1], given.clients))

        def note() -> None:
            tokens.append(engine.totals.generated_tokens)

        def stop() -> None:
            note()
            clients.kill()
            os.kill(os.getpid(), signal.SIGTERM)

        clients.start()
        threading.Timer(WARM_UP_SECONDS, note).start()
        threading.Timer(WARM_UP_SECONDS + given.seconds, stop).start()
        listen(server.app, listener, 1, lambda: None)
    server.scheduler.close()
    starts = [each for each in device.starts if each[0] > device.starts[0][0] + WARM_UP_SECONDS]
    waits = [1e3 * (later - earlier) - given.round_ms for (earlier, _), (later, _) in pairwise(starts)]
    busy = given.round_ms / (given.round_ms + statistics.fmean(waits))
    sequences = statistics.median(count for _, count in starts)
    row = [sequences, f"{statistics.median(waits):.2f}", f"{statistics.fmean(waits):.2f}", f"{busy:.0%}"]
    rate = f"{(tokens[1] - tokens[0]) / given.seconds:.0f}"
    print_table(
        ["Sequences a round", "The GPU waits, ms: median", "Mean", "Busy", "Tokens/s"], [[*row, rate]]
    )


if __name__ == "__main__":
    main()
