"""Says a drafter in the `speculators` format, whichever format it came from.

That format has no word for a window that moves within a block, a full layer that is causal, a soft cap,
an EAGLE with no last norm, or a block drafter's own embedding. Those become their nearest relatives.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from specc.drafters.dflash import DFlash
from specc.drafters.dspark import DSpark
from specc.drafters.eagle3 import Eagle3
from specc.drafters.layers import LayerStyle, Sight, Sizes
from specc.drafters.peagle import PEagle
from specc.drafters.protocol import NEXT_TOKEN

_FORMAT_OF = "0.9.0"
_ARCHITECTURES = {"dflash": "DFlash", "dspark": "DSpark", "eagle3": "Eagle3", "peagle": "PEagle"}


def can_express(drafter: DFlash | Eagle3) -> bool:
    """False if it has no near relative in this format."""
    has_own_mask = isinstance(drafter, DFlash) and drafter.mask_embedding is not None
    return drafter.sizes.style == LayerStyle() and drafter.sizes.sliding is None and not has_own_mask


def config_of(drafter: DFlash | Eagle3, taps: Sequence[int], verifier: Mapping[str, Any]) -> dict[str, Any]:
    sights = drafter.block.sights if isinstance(drafter, DFlash) else drafter.options.sights
    own = _block(drafter, taps) if isinstance(drafter, DFlash) else _eagle(drafter, taps)
    proposal = {"proposal_type": "greedy", "speculative_tokens": drafter.draft_counts()[0]}
    return own | {
        "architectures": [f"{_ARCHITECTURES[drafter.kind]}DraftModel"],
        "speculators_model_type": drafter.kind,
        "speculators_version": _FORMAT_OF,
        "speculators_config": {
            "algorithm": drafter.kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": dict(verifier),
        },
        "draft_vocab_size": drafter.tables.draft_vocabulary,
        "tie_word_embeddings": False,
        "transformer_layer_config": _layers(drafter.sizes, sights, drafter.tables.vocabulary),
    }


def tensors_of(drafter: DFlash | Eagle3, embedding: Tensor, head: Tensor) -> dict[str, Tensor]:
    """`embedding` and `head` are the target's. EAGLE-3's files hold both, even if it borrows them."""
    tensors, ids = dict(drafter.state_dict()), drafter.token_ids()
    tensors.pop("d2t", None)
    if ids is not None:  # columns go in the order of their tokens
        ids, order = ids.sort()
        columns = ("lm_head.weight", "markov_head.markov_w2.weight")
        tensors |= {name: tensors[name][order] for name in columns if name in tensors}
    vocabulary, kept = drafter.tables.vocabulary, drafter.tables.draft_vocabulary
    if kept < vocabulary:
        tensors |= vocabulary_maps(torch.arange(kept) if ids is None else ids, vocabulary)
    if isinstance(drafter, PEagle) and drafter.embed_tokens is None:
        return tensors
    if isinstance(drafter, Eagle3):
        return {"embed_tokens.weight": embedding, "lm_head.weight": head} | tensors
    tensors.pop("embed_tokens.weight", None)
    if kept == vocabulary:
        tensors.pop("lm_head.weight", None)
    # Norms hide the scale of the residual stream, so shrinking what the layers add is as good as
    # stretching the embedding.
    added = [name for name in tensors if ".o_proj." in name or ".down_proj." in name]
    tensors |= {name: tensors[name].float() / drafter.block.embedding_scale for name in added}
    return tensors | {"norm.weight": tensors["norm.weight"].float() * drafter.block.logit_scale}


def vocabulary_maps(ids: Tensor, vocabulary: int) -> dict[str, Tensor]:
    covered = torch.zeros(vocabulary, dtype=torch.bool).index_fill(0, ids, True)
    return {"d2t": ids - torch.arange(len(ids)), "t2d": covered}


def _layers(sizes: Sizes, sights: Sequence[Sight], vocabulary: int) -> dict[str, Any]:
    window = max(sight.window for sight in sights)
    return {
        "model_type": "qwen3" if sizes.head_norms else "llama",
        "vocab_size": vocabulary,
        "hidden_size": sizes.hidden,
        "intermediate_size": sizes.intermediate,
        "num_hidden_layers": len(sights),
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
        "head_dim": sizes.head_size,
        "hidden_act": "silu",
        "rms_norm_eps": sizes.epsilon,
        "attention_bias": sizes.attention_bias,
        "layer_types": ["sliding_attention" if sight.window else "full_attention" for sight in sights],
        "sliding_window": window or None,
        "use_sliding_window": window > 0,
        **sizes.rope_settings,
    }


def _block(drafter: DFlash, taps: Sequence[int]) -> dict[str, Any]:
    config = {
        "aux_hidden_state_layer_ids": list(taps),
        "block_size": drafter.block.size,
        "mask_token_id": drafter.block.mask_token,
        "sample_from_anchor": drafter.slot_layout == NEXT_TOKEN,
        "sliding_window_non_causal": any(sight.window and not sight.causal for sight in drafter.block.sights),
    }
    if isinstance(drafter, DSpark):
        heads = drafter.heads
        config |= {
            "markov_rank": heads.rank,
            "markov_head_type": heads.kind,
            "enable_confidence_head": heads.has_confidence,
            "confidence_head_with_markov": heads.confidence_sees_token and heads.rank > 0,
        }
    return config


def _eagle(drafter: Eagle3, taps: Sequence[int]) -> dict[str, Any]:
    options = drafter.options
    config = {
        "eagle_aux_hidden_state_layer_ids": list(taps),
        "norm_before_fc": options.norm_before_fc,
        "fc_norm": options.fc_norm,
        "norm_before_residual": options.norm_before_residual,
        "norm_output": options.feeds_back_normed,
    }
    if isinstance(drafter, PEagle):
        config |= {
            "mask_token_id": drafter.mask_token,
            "embed_requires_grad": drafter.embed_tokens is not None,
        }
    return config
