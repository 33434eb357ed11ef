"""The options of `compile`, declared once for Python and the command line. Imports no torch."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from specc.codegen.plan.architectures import ARCHITECTURES
from specc.codegen.tvm.isa import ISAS
from specc.ir.limits import LEAST_ROWS, MAX_DRAFTS, BatchLimits
from specc.runtime.artifact.tables import MAX_END_IDS
from specc.runtime.errors import SpeccError
from specc.runtime.options import whole_number

QUANTIZED = ("fp8", "int8", "int4")
PRECISIONS = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"} | {name: name for name in QUANTIZED}
STORED = "stored"  # the default for a quantized checkpoint: each matrix keeps its publisher's format
KV_CACHE_BITS = {"float": 0, "int16": 16, "int8": 8}
EMIT_FORMATS = ("mlir", "onnx")
MAX_CONTEXT = 1 << 20
_DEFAULT_BATCHES = {"cpu": BatchLimits(32, 288), "cuda": BatchLimits(128, 2048)}
_BACKENDS = {"cpu": ("tvm", "torch"), "cuda": ("triton", "tvm")}  # the default first


@dataclass(frozen=True)
class OptionSpec:
    help: str
    metavar: str | None = None
    choices: Collection[str] = ()
    span: tuple[int, int] | None = None  # of a whole number
    is_list: bool = False  # of whole numbers


def _option(help: str, metavar: str | None = None, *, default: Any = None, **kind: Any) -> Any:
    return field(default=default, metadata={"spec": OptionSpec(help, metavar, **kind)})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """None leaves a choice to `defaults.py`, which sees the models."""

    device: str = _option("Where the model will run. By default, cpu.", default="cpu", choices=_BACKENDS)
    arch: str | None = _option(
        f"{', '.join(ARCHITECTURES)}. By default, this GPU's.", "sm_90", choices=ARCHITECTURES
    )
    tuning: str | None = _option(
        "Triton's tiles and fusions. By default conservative, since the others have not been timed.",
        choices=("conservative", "aggressive"),
    )
    backend: str | None = _option("By default, tvm on a CPU and triton on CUDA.", "tvm|triton|torch")
    fusion: str = _option(
        "One call a round (the default), three, or one for several rounds.",
        default="fused",
        choices=("fused", "separate", "looped"),
    )
    weights: str | None = _option("The target's precision. By default, as stored.", choices=PRECISIONS)
    draft_weights: str | None = _option(
        "The drafter's precision. By default, the fastest.", choices=PRECISIONS
    )
    draft_head: str | None = _option(
        "For a drafter that borrows the target's head: that, or a cheaper copy.",
        choices=("shared", *QUANTIZED),
    )
    draft_vocabulary: int | None = _option(
        "Draft only the first N token ids, and ASCII characters, so that the drafter's head is cheaper.",
        "N",
        span=(1, MAX_CONTEXT),
    )
    kv_cache: str | None = _option(
        "The KV cache's precision. By default, int16 on an x86 CPU unless the weights are f32.",
        choices=KV_CACHE_BITS,
    )
    max_draft_tokens: int | None = _option(
        "The most drafts that a round can verify.", "K", span=(1, MAX_DRAFTS)
    )
    context: int | None = _option(
        "The most tokens in a prompt and its output together.", "N", span=(4, MAX_CONTEXT)
    )
    max_sequences: int | None = _option(
        "The most requests in a batch. By default, 32 on a CPU and 128 on a GPU.", "N", span=(1, 1024)
    )
    max_batch_tokens: int | None = _option(
        "The most tokens in a round. By default, 288 on a CPU and 2,048 on a GPU.",
        "N",
        span=(LEAST_ROWS, 16384),
    )
    tokenizer: Any = _option("Where to find a tokenizer, in place of the model's own.", "T")
    end_ids: Sequence[int] | None = _option("EOS ids, in place of the model's own.", "1,2", is_list=True)
    isa: str | None = _option(f"{', '.join(ISAS)}. By default, this CPU's best.", "NAME", choices=ISAS)
    taps: Sequence[int] | None = _option(
        "The target's hidden states that the drafter reads: each after that many layers.",
        "2,10,18",
        is_list=True,
    )
    slot_layout: str | None = _option(
        "Which token a block's slot predicts. By default, as its format says.",
        choices=("fill-in", "next-token"),
    )
    draft_window: int | None = _option(
        "The furthest back that the drafter attends. Its narrower windows stay.", "N", span=(1, MAX_CONTEXT)
    )
    passes: str | Sequence[Any] | None = _option(
        "Passes in order: NAME, default, -NAME, or FILE.py:NAME, which runs that file.", "LIST"
    )
    check_passes: bool = _option("Run each graph after each pass, and compare the numbers.", default=False)
    dump_ir: str | os.PathLike[str] | None = _option(
        "Write each graph as text, after each pass that changes it.", "DIR"
    )
    emit: str | None = _option("Also write prefill and the round for other toolchains.", "mlir|onnx")
    trust_code: bool = _option(
        "Load a pickled model. This runs code from the file: only if you trust it.", default=False
    )

    def __post_init__(self) -> None:
        for name, spec in OPTIONS.items():
            if (value := getattr(self, name)) is not None or DEFAULTS[name] is not None:
                _check(name, value, spec)
        _choose("backend", self.chosen_backend, _BACKENDS[self.device], f" on {self.device}")
        for name in self.formats:
            _choose("emit", name, EMIT_FORMATS)
        if len(self.end_ids or ()) > MAX_END_IDS:
            raise SpeccError(f"end_ids must be a list of up to {MAX_END_IDS} token ids")
        self._check_combinations()

    def _check_combinations(self) -> None:
        if self.isa and (self.backend == "torch" or self.device != "cpu"):
            raise SpeccError("only TVM on a CPU has an instruction set to choose; leave isa out")
        if self.arch and self.device != "cuda":
            raise SpeccError("arch names a GPU; add --device cuda, or leave it out")
        if self.tuning and self.chosen_backend != "triton":
            raise SpeccError("tuning chooses among Triton's kernels; add --device cuda, or leave it out")
        quantized = {*QUANTIZED} & {self.weights, self.draft_weights, self.draft_head}
        if quantized and (self.device, self.backend) == ("cuda", "tvm"):
            raise SpeccError(f"TVM has no GPU kernels for {min(quantized)}; use --backend triton")
        if KV_CACHE_BITS.get(self.kv_cache or "") and self.device != "cpu":
            raise SpeccError(f"a GPU has no kernels for a KV cache in {self.kv_cache}; leave --kv-cache out")
        if self.batch.sequences > self.batch.rows:
            raise SpeccError(f"{self.batch.sequences} sequences need a token each; raise --max-batch-tokens")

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
        return _BACKENDS[self.device][0] if self.backend is None else self.backend


OPTIONS: dict[str, OptionSpec] = {each.name: each.metadata["spec"] for each in fields(Settings)}
DEFAULTS: dict[str, Any] = {each.name: each.default for each in fields(Settings)}


def _check(name: str, value: Any, spec: OptionSpec) -> None:
    if spec.choices:
        _choose(name, value, spec.choices)
    if spec.span:
        whole_number(name, value, *spec.span)
    if spec.is_list:
        if not isinstance(value, list | tuple):
            raise SpeccError(f"{name} must be a list of whole numbers")
        for each in value:
            whole_number(f"each of {name}", each, 0)


def _choose(name: str, value: Any, choices: Collection[str], where: str = "") -> None:
    if not isinstance(value, str) or value not in choices:
        raise SpeccError(f"{name} {value!r} is not supported{where}; choose {' or '.join(choices)}")
