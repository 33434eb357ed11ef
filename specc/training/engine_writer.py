"""The writer that uses specc's own engine."""

import tempfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from specc.compiler.artifacts import compile_artifact
from specc.compiler.settings import Settings
from specc.drafters.ngram import Ngram
from specc.runtime.engine.engine import Engine
from specc.runtime.engine.request import Request, SamplingParams
from specc.runtime.engine.rounds import Block
from specc.runtime.errors import SpeccError
from specc.runtime.loading import open_engine
from specc.training.states import States, StateStore
from specc.training.teacher import Teacher
from specc.training.writers import CHUNK, WritingJob


class EngineWriter:
    """It compiles the target when first asked.

    With a `store`, it keeps the states that it computes on the way, which saves a second pass of the target.
    """

    def __init__(self, teacher: Teacher, context: int, store: StateStore | None = None) -> None:
        self._teacher, self._context, self._resources = teacher, context, ExitStack()
        self._engine: Engine | None = None
        self._store, self._norm = store, store and teacher.final_norm()
        self._taps = (*store.taps, teacher.layers) if store and self._norm else ()
        self._rows: dict[Request, list[Tensor]] = defaultdict(list)
        self._picks: dict[Request, list[int]] = defaultdict(list)
        self.chunk = CHUNK

    def write(self, jobs: Sequence[WritingJob], seed: int) -> list[list[int]]:
        engine, end_ids = self._opened(), self._teacher.source.end_ids
        requests = [
            Request(
                job.prompt,
                job.max_tokens,
                SamplingParams(job.temperature, seed=seed + i),
                end_ids,
                draft_tokens=0,
            )
            for i, job in enumerate(jobs)
        ]
        answers = {each for each, job in zip(requests, jobs, strict=True) if job.is_answer and self._taps}
        for request in requests:
            engine.submit(request)
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # its threads spin after each op, on the cores that the engine's need
        try:
            while blocks := engine.step():
                if answers:
                    self._note(engine, blocks, answers)
        finally:
            torch.set_num_threads(threads)
        if error := next((each.error for each in requests if each.error), None):
            raise SpeccError(error)
        return [request.token_ids for request in requests]

    def close(self) -> None:
        self._resources.close()

    def _note(self, engine: Engine, blocks: Sequence[Block], answers: set[Request]) -> None:
        memory = engine.rounds.memory
        taps = np.concatenate([memory.live(f"tap{i}") for i in range(len(self._taps))], 1)
        rows = (
            torch.from_numpy(taps).to(self._teacher.head.dtype).split([len(each.tokens) for each in blocks])
        )
        picks = iter(memory.live("logits").argmax(1).tolist())
        for block, own in zip(blocks, rows, strict=True):
            request, pick = block.request, [next(picks)] if block.scored else []
            if request in answers:
                self._rows[request].append(own)
                self._picks[request] += pick
                if request.finish_reason:
                    self._keep(request)

    @torch.no_grad()
    def _keep(self, request: Request) -> None:
        assert self._store and self._norm
        rows, hidden, start = torch.cat(self._rows.pop(request)), self._teacher.hidden, len(request.prompt)
        taps = functional.pad(rows[:, :-hidden], (0, 0, 0, 1))  # nothing reads the last token's
        picks = torch.tensor(self._picks.pop(request)[1:], dtype=torch.long)
        tokens = np.array([*request.prompt, *request.token_ids])
        self._store.put(tokens, start, States(taps, self._norm(rows[start:, -hidden:]), picks))

    def _opened(self) -> Engine:
        if self._engine is None:
            folder = Path(self._resources.enter_context(tempfile.TemporaryDirectory(prefix="specc-"))) / "a"
            reader = Ngram()  # it never drafts here, but between separate stages the host sees its taps
            reader.taps = self._taps
            settings = Settings(
                device=self._teacher.device.type,
                context=self._context,
                fusion="separate" if self._taps else "fused",
            )
            artifact, _ = compile_artifact(self._teacher.source, reader, folder, settings)
            self._engine = open_engine(artifact, torch.get_num_threads())
            self._resources.callback(self._engine.close)
        return self._engine
