"""A drafter of every kind for one small target, with random weights."""

import torch
from kit import VOCABULARY, tiny

from specc.drafters.formats.config import Config
from specc.drafters.formats.recognise import reader_for, skeleton

LAYER = {"vocab_size": VOCABULARY, "hidden_size": 48, "intermediate_size": 32, "num_hidden_layers": 1}
LAYER |= {"num_attention_heads": 2, "num_key_value_heads": 1}
SLIDING = LAYER | {"layer_types": ["sliding_attention"], "sliding_window": 4}
BLOCK = {"block_size": 3, "mask_token_id": 100, "aux_hidden_state_layer_ids": [0, 1]}
EAGLE = {"eagle_aux_hidden_state_layer_ids": [0, 1], "draft_vocab_size": 40, "mask_token_id": 100}
RELEASED = {
    "dflash": BLOCK | {"transformer_layer_config": SLIDING},
    "dflash2": BLOCK | {"selector_rank": 6, "selector_top_k": 5},
    "dspark": BLOCK | {"markov_rank": 6, "markov_head_type": "rnn", "enable_confidence_head": True},
    "eagle3": EAGLE,
    "peagle": EAGLE,
}


def small_target():
    return tiny(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)


def drafter_of(kind):
    if kind not in RELEASED:
        return {"ngram": "ngram", "small model": small_target()}[kind]
    config = Config(
        kind, {"speculators_model_type": kind, "transformer_layer_config": LAYER} | RELEASED[kind]
    )
    drafter = skeleton(reader_for(config), config, ()).to_empty(device="cpu")
    torch.manual_seed(0)
    for parameter in drafter.parameters():
        parameter.data.normal_(float(parameter.ndim == 1), 0.2)
    if drafter.d2t is not None:
        drafter.d2t.copy_(torch.arange(40))
    return drafter
