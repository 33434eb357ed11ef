"""The host's time for a round at a GPU's batch sizes. A tiny model stands in, whose time is left out."""

import argparse
import time
from collections.abc import Sequence

import transformers
from report import print_table, spread

import specc
from specc.runtime.engine.request import Request
from specc.runtime.engine.rounds import Executor, Extent

ROUNDS, WARM_UP = 20, 4


class Stopwatch:
    def __init__(self, executor: Executor) -> None:
        self._executor, self.seconds = executor, 0.0

    def run(self, schedule: Sequence[str], extent: Extent, rounds: int = 1) -> tuple[float, float]:
        began = time.thread_time()
        result = self._executor.run(schedule, extent, rounds)
        self.seconds = time.thread_time() - began
        return result

    def close(self) -> None:
        self._executor.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 32, 128])
    given = parser.parse_args()
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model("llama", num_attention_heads=1, **sizes)
    target = transformers.AutoModelForCausalLM.from_config(config)
    limits = {"max_sequences": max(given.sequences), "max_batch_tokens": 2048, "context": 256}
    with specc.compile(target, max_draft_tokens=3, **limits) as model:
        engine = model._engine
        engine.rounds.executor = device = Stopwatch(engine.rounds.executor)

        def milliseconds(sequences: int, drafts: int) -> str:
            engine.reset()
            for number in range(sequences):
                engine.submit(Request([number % 64] * (4 + number % 32), 200, draft_tokens=drafts))
            times = []
            for _ in range(WARM_UP + ROUNDS):
                began = time.thread_time()
                engine.step()
                times.append(1e3 * (time.thread_time() - began - device.seconds))
            return spread(times[WARM_UP:])

        table = [[count, milliseconds(count, 0), milliseconds(count, 3)] for count in given.sequences]
    print_table(["Sequences", "Plain, ms", "Up to 3 drafts, ms"], table)


if __name__ == "__main__":
    main()
