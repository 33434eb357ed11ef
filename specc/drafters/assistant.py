"""Gemma 4's assistant: a narrow model with no keys or values of its own, which attends to the target's.

Every step's query has the anchor's position, and sees the positions before the anchor.
"""

from typing import Any

import torch
from torch import Tensor, nn

from specc.drafters.formats.transformers_target import transformers_model
from specc.drafters.protocol import Drafter
from specc.drafters.stage import Stage
from specc.frontend.sources.source import Source
from specc.ir.lazy import read

_SLIDING = "sliding_attention"


class Assistant(Drafter):
    target_norm: nn.Module
    embedding_scale: float

    def __init__(self, model: Any, name: str) -> None:
        """`model` is transformers' own."""
        super().__init__()
        self.model, self.name, self.target_vocabulary = model, name, model.vocab_size
        attentions = (layer.self_attn for layer in model.model.layers)
        self.head_sizes: dict[str, int] = {each.layer_type: each.head_dim for each in attentions}
        self.clusters = None if model.masked_embedding is None else TokenClusters(model)

    def fit_target(self, target: Source) -> None:
        model = transformers_model(target, "an assistant")
        self.target_norm = model.base_model.norm
        self.embedding_scale = float(getattr(model.get_input_embeddings(), "embed_scale", 1))

    def choose_taps(self, target_layers: int) -> tuple[int, ...]:
        return self.taps or (target_layers,)

    def tensors(self) -> list[Tensor]:
        return list(self.model.parameters())

    def propose(self, stage: Stage, drafts: int) -> None:
        accepted, taps = stage.accepted(self.model.backbone_hidden_size)
        last, rows = accepted, stage.step()
        states = stage.run(self._normed, rows, stage.at(taps[0], accepted, rows, -1))
        head_sizes = {kind == _SLIDING: size for kind, size in self.head_sizes.items()}
        for step in range(drafts):
            if step:
                last, rows = rows, stage.step()
                states = stage.at(states, last, rows, -1)
            before_anchor = stage.at(accepted, accepted, rows, -1 - step)
            inputs = stage.embed(stage.tokens(rows)), states
            normed, states = stage.run_on_target_cache(self.decode, before_anchor, head_sizes, *inputs)
            if self.clusters is None:
                stage.draft(rows, stage.run(self._head, rows, normed))
            else:
                logits, ids = stage.run(self.clusters.score, rows, normed)
                stage.draft(rows, logits, ids=stage.as_ids(ids))

    def decode(self, positions: Tensor, embeddings: Tensor, states: Tensor, *entries: Tensor) -> list[Tensor]:
        """What the head reads, and the next step's state. `entries` are each layer type's keys and values."""
        model, dtype = self.model, self.model.dtype
        shared = {
            kind: tuple(
                each.to(dtype).unflatten(-1, (-1, size)).transpose(1, 2) for each in entries[2 * i :][:2]
            )
            for i, (kind, size) in enumerate(self.head_sizes.items())
        }
        behind = positions[:, None, :, None] - positions[:, None, None, :]
        is_seen, is_near = behind >= 0, behind < model.model.config.sliding_window
        joined = torch.cat([embeddings * self.embedding_scale, states], -1).to(dtype)
        normed = model.model(
            inputs_embeds=model.pre_projection(joined),
            attention_mask={kind: is_seen & is_near if kind == _SLIDING else is_seen for kind in shared},
            position_ids=positions + 1,
            shared_kv_states=shared,
            use_cache=False,
        ).last_hidden_state
        return [normed.float(), model.post_projection(normed).float()]

    def _normed(self, positions: Tensor, states: Tensor) -> Tensor:
        return self.target_norm(states).float()

    def _head(self, positions: Tensor, states: Tensor) -> Tensor:
        return self.model.lm_head(states.to(self.model.dtype)).float()


class TokenClusters(nn.Module):
    """Scores only the tokens of the likeliest clusters. A cluster's rows of the head are like an expert."""

    ids: Tensor

    def __init__(self, model: Any) -> None:
        super().__init__()
        own = model.masked_embedding
        self.centroids, self.chosen = own.centroids, own.centroid_intermediate_top_k
        self.register_buffer("ids", own.token_ordering.long().view(own.num_centroids, -1))
        self.rows = nn.Parameter(read(model.lm_head.weight.detach())[self.ids], requires_grad=False)

    def score(self, positions: Tensor, states: Tensor) -> list[Tensor]:
        """Logits, and the token of each."""
        states = states.to(self.rows.dtype)
        clusters = self.centroids(states).topk(self.chosen).indices
        repeated = states[0, :, None].expand(-1, self.chosen, -1).flatten(0, 1)
        logits = torch.bmm(self.rows[clusters.flatten()], repeated[..., None])
        ids = self.ids[clusters].flatten(2)
        return [logits.view(ids.shape).float(), ids]
