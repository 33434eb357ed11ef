"""The frozen target, as training sees it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.nn import functional

from specc.frontend.sources.modules import Logits, pretrained_inside
from specc.frontend.sources.pretrained import read_weights
from specc.frontend.sources.source import Source
from specc.ir.lazy import read, sources
from specc.runtime.errors import SpeccError
from specc.training.ranks import Ranks

HEAD_KEYS = ("num_attention_heads", "num_key_value_heads", "head_dim")


class Teacher(ABC):
    layers: int
    context: int | None
    attention_heads: dict[str, int | None]  # by HEAD_KEYS; None where it does not say
    architectures: list[str]

    def __init__(self, source: Source, ranks: Ranks, embedding: Tensor, head: Tensor, hidden: int) -> None:
        self.source, self.device, self.embedding, self.head = source, ranks.device, embedding, head
        self.vocabulary, self.hidden = head.shape
        if embedding.shape != head.shape or hidden != self.hidden:
            raise SpeccError(
                f"a drafter borrows its target's embedding and head, but those of {source.name} differ in "
                "shape from each other or from its layers; draft for it with a small model or ngram"
            )

    def fingerprint(self) -> str:
        """Of the start of every tensor, which tells a model from its fine-tunes."""
        starts = torch.cat([read(each.detach().flatten()[:256]).float() for each in self.source.tensors()])
        return xxhash.xxh3_64_hexdigest(starts.numpy().tobytes())

    @abstractmethod
    def read(self, tokens: Tensor, taps: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The tapped states side by side, and the states that the head reads.

        Padding goes on the right. Nothing may use the last position's states.
        """

    @abstractmethod
    def logits(self, finals: Tensor, head: Tensor, ids: Tensor) -> Tensor:
        """Of those tokens. `head` has their rows."""

    @abstractmethod
    def picks(self, finals: Tensor) -> Tensor:
        """Its greedy choices."""

    def final_norm(self) -> nn.Module | None:
        """The module that makes what the head reads, if one alone does."""
        return None

    def close(self) -> None:  # noqa: B027
        """Frees what it holds besides memory."""


def language_model_of(source: Source) -> Any | None:
    """The transformers model that it is."""
    model: Any = pretrained_inside(source.model.model) if isinstance(source.model, Logits) else None
    return None if model is None or model.get_output_embeddings() is None else model


class TransformersTeacher(Teacher):
    def __init__(self, source: Source, ranks: Ranks) -> None:
        model: Any = language_model_of(source)
        dtype = None if ranks.has_bfloat16 else torch.float32
        if is_quantized := any(map(sources, model.parameters())):
            dtype = dtype or torch.bfloat16
        else:
            read_weights(model)
        if is_quantized or dtype not in (None, model.dtype) or ranks.device.type != "cpu":
            # A shallow copy: the source's own tensors stay where the compiler can read them.
            moved = {
                id(each): nn.Parameter(read(each.detach()).to(ranks.device, dtype), False)
                for each in model.parameters()
            }
            model = copy.deepcopy(model, moved).to(ranks.device)
        self.model, config = model.eval(), model.config.get_text_config()
        embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
        super().__init__(source, ranks, embedding.detach(), head.detach(), config.hidden_size)
        self.layers, self.context = config.num_hidden_layers, source.context
        stated = config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config
        self.attention_heads = {key: getattr(stated, key, None) for key in HEAD_KEYS}
        self.architectures = [type(model).__name__]
        self._softcap = getattr(config, "final_logit_softcapping", None)
        self._scale = 1.0 if self._softcap else self._logit_scale()

    @torch.no_grad()
    def read(self, tokens: Tensor, taps: Sequence[int]) -> tuple[Tensor, Tensor]:
        output = self.model.base_model(tokens, output_hidden_states=True, use_cache=False)
        return torch.cat([output.hidden_states[tap] for tap in taps], -1), output.last_hidden_state

    def final_norm(self) -> nn.Module | None:
        made: list[tuple[nn.Module, Any]] = []
        leaves = (each for each in self.model.base_model.modules() if not list(each.children()))
        hooks = [
            each.register_forward_hook(lambda module, _, out: made.append((module, out))) for each in leaves
        ]
        finals = self.read(torch.arange(2, device=self.device)[None], [0])[1]
        for hook in hooks:
            hook.remove()
        module, output = made[-1]
        return module if "norm" in type(module).__name__.lower() and output.equal(finals) else None

    def logits(self, finals: Tensor, head: Tensor, ids: Tensor) -> Tensor:
        logits = functional.linear(finals, head).float()
        if self._softcap:
            return self._softcap * torch.tanh(logits / self._softcap)
        return logits if self._scale == 1 else logits * self._scale

    def picks(self, finals: Tensor) -> Tensor:
        """A few rows at a time, since the vocabulary is large."""
        return torch.cat([functional.linear(rows, self.head).argmax(-1) for rows in finals.split(2048)])

    @torch.no_grad()
    def _logit_scale(self) -> float:
        """Some families multiply their logits, each under its own name in the config."""
        tokens = torch.arange(2, device=self.device)[None]
        plain = functional.linear(self.read(tokens, [0])[1], self.head).float()
        scale = float((self.model(tokens, use_cache=False).logits * plain).sum() / plain.square().sum())
        return 1.0 if abs(scale - 1) < 0.02 else scale
