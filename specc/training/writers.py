"""Continuing many prompts at once: what a writer is, and the one that uses transformers."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer

from specc.frontend.sources.messages import refusal, refusing
from specc.training.teacher import Teacher, TransformersTeacher

CHUNK, _LARGEST_CHUNK = 256, 32768  # a kill loses a chunk
_GPU_FILLS = 12
_PREFILL_TOKENS = 1 << 16
_CPU_CACHE_BYTES = 4 << 30
_LOGIT_BYTES = 16  # for each token of the vocabulary, over the copies that sampling makes


@dataclass(frozen=True)
class WritingJob:
    prompt: list[int]
    max_tokens: int
    temperature: float
    is_answer: bool = False  # so training will want its states


class Writer(Protocol):
    chunk: int  # jobs that are worth giving it at once

    def write(self, jobs: Sequence[WritingJob], seed: int) -> list[list[int]]:
        """Each continuation, with the end id that stopped it."""

    def close(self) -> None: ...


class _ReservedLayer(DynamicLayer):
    """A cache that is written in place. The usual one copies itself at every step."""

    def __init__(self, like: DynamicLayer, rows: int, length: int) -> None:
        super().__init__()
        examples: Any = like.keys, like.values
        self.stores = [each.new_empty(rows, each.shape[1], length, each.shape[3]) for each in examples]
        self.is_initialized = True
        self._show(examples[0].shape[2])

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        start = self.get_seq_length()
        self.fill(slice(None), start, keys, values)
        self._show(start + keys.shape[2])
        return self.keys, self.values

    def fill(self, rows: slice, start: int, *entries: Any) -> None:
        for store, each in zip(self.stores, entries, strict=True):
            store[rows, :, start : start + each.shape[2]] = each

    def batch_select_indices(self, indices: Tensor) -> None:
        self.stores = [each[indices] for each in self.stores]
        self._show(self.get_seq_length())

    def _show(self, length: int) -> None:
        self.keys, self.values = (each[:, :, :length] for each in self.stores)


class TransformersWriter:
    """Batches as large as memory allows, which on a GPU is thousands of prompts.

    A batch has no padding, and so no mask: all rows start at the shortest prompt's end, and a row whose
    prompt is longer takes its next token from the prompt.
    """

    def __init__(self, teacher: Teacher, context: int) -> None:
        if not isinstance(teacher, TransformersTeacher):
            raise refusal(teacher.source.name, "is not a transformers model", "use --writer specc")
        self._teacher, self._is_cuda = teacher, teacher.device.type == "cuda"
        # transformers is renaming this argument.
        known = inspect.signature(teacher.model.forward).parameters
        self._cache_name = "cache" if "cache" in known else "past_key_values"
        with refusing(teacher.source.name, "has no plain cache of keys and values", "use --writer specc"):
            layers: Any = self._prefill(torch.zeros(1, 1, dtype=torch.long, device=teacher.device)).layers
            self._token_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)
        self.chunk = CHUNK
        if self._is_cuda:  # enough to fill several batches with prompts of like length
            fitting = torch.cuda.mem_get_info()[1] // (self._token_bytes * context)
            self.chunk = min(max(_GPU_FILLS * fitting, CHUNK), _LARGEST_CHUNK)

    @torch.no_grad()
    def write(self, jobs: Sequence[WritingJob], seed: int) -> list[list[int]]:
        generator, written = torch.Generator(self._teacher.device).manual_seed(seed), dict[int, list[int]]()
        for batch in self._batches(jobs):
            written |= dict(zip(batch, self._write([jobs[i] for i in batch], generator), strict=True))
            self.close()
        return [written[i] for i in range(len(jobs))]

    def close(self) -> None:
        if self._is_cuda:
            torch.cuda.empty_cache()

    def _batches(self, jobs: Sequence[WritingJob]) -> Iterator[list[int]]:
        teacher, batch, longest = self._teacher, list[int](), 0
        room = 0.7 * torch.cuda.mem_get_info()[0] if self._is_cuda else _CPU_CACHE_BYTES
        for i in sorted(range(len(jobs)), key=lambda i: len(jobs[i].prompt)):
            length = len(jobs[i].prompt) + jobs[i].max_tokens
            row_bytes = max(longest, length) * self._token_bytes + teacher.vocabulary * _LOGIT_BYTES
            # On a CPU a step costs more than the same rows would in a prefill.
            is_uneven = batch and not self._is_cuda and len(jobs[i].prompt) > 2 * len(jobs[batch[0]].prompt)
            if batch and ((len(batch) + 1) * row_bytes > room or is_uneven):
                yield batch
                batch, longest = [], 0
            batch.append(i)
            longest = max(longest, length)
        if batch:
            yield batch

    @torch.no_grad()
    def _prefill(self, tokens: Tensor) -> Cache:
        cache = DynamicCache()
        self._teacher.model.base_model(tokens, use_cache=True, **{self._cache_name: cache})
        return cache

    def _cache(self, tokens: Tensor, length: int) -> Cache:
        if not tokens.shape[1]:
            return DynamicCache()
        layers: list[Any] = []
        step = max(_PREFILL_TOKENS // tokens.shape[1], 1)
        for first in range(0, len(tokens), step):
            read: Any = self._prefill(tokens[first : first + step]).layers
            layers = layers or [_ReservedLayer(each, len(tokens), length) for each in read]
            for layer, each in zip(layers, read, strict=True):
                layer.fill(slice(first, first + step), 0, each.keys, each.values)
        return Cache(layers=layers)

    def _write(self, jobs: list[WritingJob], generator: torch.Generator) -> list[list[int]]:
        model, device = self._teacher.model, self._teacher.device
        starts = torch.tensor([len(job.prompt) for job in jobs], device=device)
        ends = starts + torch.tensor([job.max_tokens for job in jobs], device=device)
        temperatures = torch.tensor([[job.temperature] for job in jobs], device=device)
        end_ids = torch.tensor(self._teacher.source.end_ids, dtype=torch.long, device=device)
        first, length = int(starts.min()), int(ends.max())
        texts = torch.tensor([job.prompt + [0] * (length - len(job.prompt)) for job in jobs], device=device)
        cache, live = self._cache(texts[:, : first - 1], length), torch.arange(len(jobs), device=device)
        for position in range(first, length):
            last = texts[live, position - 1, None]
            logits = model(last, use_cache=True, **{self._cache_name: cache}).logits[:, -1]
            noise = torch.empty(logits.shape, device=device).exponential_(generator=generator)
            picks = noise.clamp_(1e-30).log_().mul_(-temperatures[live]).add_(logits).argmax(-1)
            is_writing = (starts[live] <= position) & (position < ends[live])
            texts[live, position] = torch.where(is_writing, picks, texts[live, position])
            ends[live] = torch.where(is_writing & torch.isin(picks, end_ids), position + 1, ends[live])
            if position % 16 == 0:
                kept = (ends[live] > position + 1).nonzero()[:, 0]
                if not len(kept):
                    break
                if len(kept) < 0.8 * len(live):
                    cache.batch_select_indices(kept)
                    live = live[kept]
        spans = zip(texts.tolist(), starts.tolist(), ends.tolist(), strict=True)
        return [text[start:end] for text, start, end in spans]
