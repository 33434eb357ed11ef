"""The frozen target, as training sees it."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.nn import functional

from specc.frontend.sources.modules import Logits, pretrained_inside
from specc.frontend.sources.pretrained import read_weights
from specc.frontend.sources.source import Source
from specc.runtime.errors import SpeccError
from specc.training.ranks import Ranks


class Teacher:
    def __init__(self, source: Source, ranks: Ranks) -> None:
        model: Any = pretrained_inside(source.model.model) if isinstance(source.model, Logits) else None
        if model is None or model.get_output_embeddings() is None:
            raise SpeccError(
                f"training reads hidden states through transformers, and {source.name} is not one of its "
                "language models; give a Hub id or a folder with a config.json"
            )
        read_weights(model)
        is_emulated = model.dtype != torch.float32 and not ranks.has_bfloat16
        if is_emulated or ranks.device.type != "cpu":
            # A shallow copy: the source's own tensors stay where the compiler can read them.
            moved = {
                id(each): nn.Parameter(each.to(ranks.device, torch.float32 if is_emulated else None), False)
                for each in model.parameters()
            }
            model = copy.deepcopy(model, moved).to(ranks.device)
        self.source, self.model, self.device = source, model.eval(), ranks.device
        self.config = model.config.get_text_config()
        self.embedding: Tensor = model.get_input_embeddings().weight.detach()
        self.head: Tensor = model.get_output_embeddings().weight.detach()
        self.vocabulary, self.hidden = self.head.shape
        if self.embedding.shape != self.head.shape or self.config.hidden_size != self.hidden:
            raise SpeccError(
                f"a drafter borrows its target's embedding and head, but those of {source.name} differ in "
                "shape from each other or from its layers; draft for it with a small model or ngram"
            )
        self.layers: int = self.config.num_hidden_layers
        self._softcap = getattr(self.config, "final_logit_softcapping", None)
        self._scale = 1.0 if self._softcap else self._logit_scale()

    def fingerprint(self) -> str:
        """Of the start of every tensor, which tells a model from its fine-tunes."""
        starts = torch.cat([each.detach().flatten()[:256].float() for each in self.source.tensors()])
        return xxhash.xxh3_64_hexdigest(starts.numpy().tobytes())

    @torch.no_grad()
    def read(self, tokens: Tensor, taps: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The tapped states side by side, and the states that the head reads. Padding goes on the right."""
        output = self.model.base_model(tokens, output_hidden_states=True, use_cache=False)
        return torch.cat([output.hidden_states[tap] for tap in taps], -1), output.last_hidden_state

    def final_norm(self) -> nn.Module | None:
        """The module that makes what the head reads, if one alone does."""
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

    def logits(self, finals: Tensor, head: Tensor) -> Tensor:
        """Under some rows of its head."""
        logits = functional.linear(finals, head).float()
        if self._softcap:
            return self._softcap * torch.tanh(logits / self._softcap)
        return logits if self._scale == 1 else logits * self._scale

    def picks(self, finals: Tensor) -> Tensor:
        """Its greedy choices, a few rows at a time since the vocabulary is large."""
        return torch.cat([functional.linear(rows, self.head).argmax(-1) for rows in finals.split(2048)])

    @torch.no_grad()
    def _logit_scale(self) -> float:
        """Some families multiply their logits, each under its own name in the config."""
        tokens = torch.arange(2, device=self.device)[None]
        plain = functional.linear(self.read(tokens, [0])[1], self.head).float()
        scale = float((self.model(tokens, use_cache=False).logits * plain).sum() / plain.square().sum())
        return 1.0 if abs(scale - 1) < 0.02 else scale
