"""A loaded model, with what is known about its text and limits."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.export import ExportedProgram

from specc.frontend.sources.stored_head import StoredHead


@dataclass(frozen=True)
class TextAssets:
    tokenizer_json: str = field(repr=False)
    """A complete `tokenizers` file, with the post-processor that adds BOS."""
    chat_template: str | None
    special_tokens: dict[str, str]
    """`bos_token`, `eos_token` and the like, as chat template variables."""
    eos_id: int | None
    response_template: dict[str, Any] = field(default_factory=dict)
    """transformers' description of an answer's parts, which few models have."""


@dataclass(frozen=True)
class Source:
    name: str
    """A Hub id, base name or class name. It goes into the artifact, so it is never a path."""
    model: nn.Module | ExportedProgram
    """Maps `input_ids[1, T]` to logits, on the CPU. A caller's own module keeps its training mode."""
    context: int | None
    """The positions that the config declares."""
    end_ids: tuple[int, ...]
    text: TextAssets | None
    head: StoredHead | None = None
    """The MTP head that its checkpoint holds or declares."""
    sampling_defaults: dict[str, float] = field(default_factory=dict)
    """What its generation_config.json recommends."""
    note: str | None = None
    """What its checkpoint asks for and is not done."""

    def tensors(self) -> list[Tensor]:
        return list(self.model.parameters())
