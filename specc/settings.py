"""The options of `compile`, checked before any model is read."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from specc.codegen.tvm.isa import ISAS, best_isa
from specc.drafters.protocol import SLOT_LAYOUTS
from specc.ir.fields import MAX_END_IDS
from specc.ir.signature import MAX_DRAFTS
from specc.passes.fuse_round import STRATEGIES
from specc.runtime.errors import SpeccError
from specc.runtime.machine import cpu_features
from specc.runtime.options import whole_number

PRECISIONS = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"}
MAX_CONTEXT = 1 << 20


@dataclass(frozen=True)
class Settings:
    """None leaves a choice to the models."""

    device: str = "cpu"
    backend: str | None = None
    fusion: str = "fused"
    weights: str | None = None
    draft_weights: str | None = None
    max_draft_tokens: int | None = None
    context: int | None = None
    end_ids: Sequence[int] | None = None
    isa: str | None = None
    taps: Sequence[int] | None = None
    slot_layout: str | None = None
    draft_window: int | None = None

    def __post_init__(self) -> None:
        _choose("device", self.device, ["cpu"])
        _choose("backend", self.backend, ["tvm", "torch", None])
        _choose("fusion", self.fusion, STRATEGIES)
        _choose("weights", self.weights, [*PRECISIONS, None])
        _choose("draft_weights", self.draft_weights, [*PRECISIONS, None])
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
        if self.isa and self.backend == "torch":
            raise SpeccError("the torch back end has no instruction set to choose; leave isa out")

    @property
    def chosen_backend(self) -> str:
        return self.backend or "tvm"

    @property
    def chosen_isa(self) -> str | None:
        return None if self.backend == "torch" else self.isa or best_isa(cpu_features()).name


def _choose(name: str, value: Any, choices: Collection[str | None]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise SpeccError(f"{name} {value!r} is not supported; choose {' or '.join(filter(None, choices))}")
