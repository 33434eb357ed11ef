"""The options of `compile`, checked before any model is read."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from specc.codegen.plan.gpu import ARCHITECTURES
from specc.codegen.portable.emit import FORMATS
from specc.codegen.tvm.isa import ISAS
from specc.drafters.protocol import SLOT_LAYOUTS
from specc.ir.quantization import BITS
from specc.ir.signature import LEAST_ROWS, MAX_DRAFTS, BatchLimits
from specc.passes.pipelines import Pipeline
from specc.passes.round.fuse_round import STRATEGIES
from specc.passes.rules import Pass
from specc.runtime.artifact.tables import MAX_END_IDS
from specc.runtime.errors import SpeccError
from specc.runtime.options import whole_number

PRECISIONS = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"} | {name: name for name in BITS}
MAX_CONTEXT = 1 << 20
_DEFAULT_BATCHES = {"cpu": BatchLimits(32, 288), "cuda": BatchLimits(128, 2048)}
_LARGEST_BATCH = BatchLimits(1024, 16384)
_BACKENDS = {"cpu": ("tvm", "torch"), "cuda": ("triton", "tvm")}  # the default first


@dataclass(frozen=True)
class Settings:
    """None leaves a choice to the models."""

    device: str = "cpu"
    backend: str | None = None
    fusion: str = "fused"
    weights: str | None = None
    draft_weights: str | None = None
    draft_head: str | None = None
    max_draft_tokens: int | None = None
    context: int | None = None
    end_ids: Sequence[int] | None = None
    isa: str | None = None
    arch: str | None = None
    taps: Sequence[int] | None = None
    slot_layout: str | None = None
    draft_window: int | None = None
    passes: str | Sequence[str | Pass] | None = None
    emit: str | None = None
    max_sequences: int | None = None
    max_batch_tokens: int | None = None

    def __post_init__(self) -> None:
        _choose("device", self.device, _BACKENDS)
        _choose("backend", self.backend, [*_BACKENDS[self.device], None], f" on {self.device}")
        _choose("arch", self.arch, [*ARCHITECTURES, None])
        _choose("fusion", self.fusion, STRATEGIES)
        _choose("weights", self.weights, [*PRECISIONS, None])
        _choose("draft_weights", self.draft_weights, [*PRECISIONS, None])
        _choose("draft_head", self.draft_head, ["shared", *BITS, None])
        _choose("isa", self.isa, [*ISAS, None])
        _choose("slot_layout", self.slot_layout, [*SLOT_LAYOUTS, None])
        if self.draft_window is not None:
            whole_number("draft_window", self.draft_window, 1, MAX_CONTEXT)
        if not isinstance(self.taps, list | tuple | None):
            raise SpeccError("taps must be a list of whole numbers")
        for tap in self.taps or ():
            whole_number("a tap", tap, 0)
        if self.max_draft_tokens is not None:
            whole_number("max_draft_tokens", self.max_draft_tokens, 1, MAX_DRAFTS)
        if self.context is not None:
            whole_number("context", self.context, 4, MAX_CONTEXT)
        if self.end_ids is not None and (
            not isinstance(self.end_ids, list | tuple) or len(self.end_ids) > MAX_END_IDS
        ):
            raise SpeccError(f"end_ids must be a list of up to {MAX_END_IDS} token ids")
        if self.isa and (self.backend == "torch" or self.device != "cpu"):
            raise SpeccError("only TVM on a CPU has an instruction set to choose; leave isa out")
        quantized = BITS.keys() & {self.weights, self.draft_weights, self.draft_head}
        if quantized and (self.device, self.backend) == ("cuda", "tvm"):
            raise SpeccError(f"TVM has no GPU kernels for {min(quantized)}; use --backend triton")
        if "fp8" in quantized and self.chosen_backend == "tvm":
            raise SpeccError("a CPU has no kernels for fp8; use int8, or --device cuda")
        if self.max_sequences is not None:
            whole_number("max_sequences", self.max_sequences, 1, _LARGEST_BATCH.sequences)
        if self.max_batch_tokens is not None:
            whole_number("max_batch_tokens", self.max_batch_tokens, LEAST_ROWS, _LARGEST_BATCH.rows)
        if self.batch.sequences > self.batch.rows:
            raise SpeccError(f"{self.batch.sequences} sequences need a token each; raise --max-batch-tokens")
        if self.arch and self.device != "cuda":
            raise SpeccError("arch names a GPU; add --device cuda, or leave it out")
        for name in self.formats:
            _choose("emit", name, FORMATS)
        _ = self.pipeline  # so that a bad one is refused now

    @cached_property
    def pipeline(self) -> Pipeline:
        default = STRATEGIES[self.fusion].pipeline
        return default if self.passes is None else default.changed(self.passes)

    @property
    def batch(self) -> BatchLimits:
        """A limit that is not given leaves room for the other."""
        default = _DEFAULT_BATCHES[self.device]
        sequences = self.max_sequences or min(default.sequences, self.max_batch_tokens or default.rows)
        return BatchLimits(sequences, self.max_batch_tokens or max(default.rows, 2 * sequences))

    @property
    def formats(self) -> list[str]:
        if not isinstance(self.emit, str | None):
            raise SpeccError("emit must be text: mlir, onnx, or both with a comma between")
        return [] if self.emit is None else list(dict.fromkeys(map(str.strip, self.emit.split(","))))

    @property
    def chosen_backend(self) -> str:
        return self.backend or _BACKENDS[self.device][0]


def _choose(name: str, value: Any, choices: Collection[str | None], where: str = "") -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise SpeccError(
            f"{name} {value!r} is not supported{where}; choose {' or '.join(filter(None, choices))}"
        )
