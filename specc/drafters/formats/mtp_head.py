"""Builds an MTP head from its checkpoint's tensors, as a one-layer model of the target's class."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from specc.drafters.formats.transformers_target import transformers_model
from specc.drafters.mtp import Mtp, MtpJoin
from specc.frontend.sources.messages import quiet_libraries, refusal, refusing
from specc.frontend.sources.pretrained import build_pretrained, check_tensors_fit
from specc.frontend.sources.quantized import refuse_quantized_tensors
from specc.frontend.sources.source import Source
from specc.frontend.sources.stand_ins import stand_in, with_stand_ins
from specc.frontend.sources.stored_head import StoredHead

_WAY_OUT = "choose another drafter, such as --draft ngram"
_LAYER = re.compile(r"\blayers\.(\d+)\.(.*)")
_OWN_LAYER, _LAST_NORM = "model.layers.0.", "model.norm."
# DeepSeek and GLM store every part inside a further layer. Qwen's are beside its layer, under `mtp.`.
_PARTS = {
    **{"enorm.": "enorm.", "hnorm.": "hnorm.", "eh_proj.": "eh_proj.", "shared_head.norm.": _LAST_NORM},
    **{"mtp.pre_fc_norm_embedding.": "enorm.", "mtp.pre_fc_norm_hidden.": "hnorm."},
    **{"mtp.fc.": "eh_proj.", "mtp.norm.": _LAST_NORM},
}
_COPIES = ("embed_tokens.weight", "shared_head.head.weight")  # of the target's, which serve in their place


def read_head(target: Source) -> Mtp:
    if target.head is None:
        raise refusal(
            target.name, "has no MTP head", f"name the folder of a checkpoint that has one, or {_WAY_OUT}"
        )
    if not target.head.tensors:
        raise refusal(
            target.name,
            "declares an MTP head in its config, but its files hold none",
            f"use a release that keeps the head, or {_WAY_OUT}",
        )
    subject = f"the MTP head of {target.name}"
    with refusing(subject, "cannot be built from the target's classes", _WAY_OUT), quiet_libraries():
        return _built(transformers_model(target, "an MTP head"), target.head, subject)


def _built(model: Any, head: StoredHead, subject: str) -> Mtp:
    tensors = _renamed(head.tensors)
    refuse_quantized_tensors(tensors, subject)
    own = {name: each for name, each in tensors.items() if name.startswith("model.")}
    join = _join(model)
    _load(join, {name: each for name, each in tensors.items() if name not in own}, subject, own)
    like = _most_alike(_contents(own)[0], _contents(head.target_names), model.config.num_hidden_layers)
    unused = torch.zeros(1, model.config.hidden_size, dtype=model.dtype)
    own |= {"model.embed_tokens.weight": unused, "lm_head.weight": unused.clone()}
    decoder = build_pretrained(_one_layer(model.config, like), own, subject).base_model
    return _assembled(model, join, decoder)


def stand_in_head(target: Source) -> Mtp:
    """With random weights, and a layer like the target's largest that has attention."""
    model = transformers_model(target, "an MTP head")
    ranks = [
        (hasattr(layer, "self_attn"), sum(each.numel() for each in layer.parameters()), number)
        for number, layer in enumerate(model.base_model.layers)
    ]
    config = type(model.config).from_dict(_one_layer(model.config, max(ranks)[-1]))
    # Seeded again under other names, or it would share the weights of the target's first layer.
    whole: Any = stand_in(type(model), config)
    return _assembled(model, with_stand_ins(_join(model)), with_stand_ins(whole.base_model))


def _assembled(model: Any, join: MtpJoin, decoder: Any) -> Mtp:
    decoder.set_input_embeddings(None)
    return Mtp(model.base_model.norm, join, decoder)


def _join(model: Any) -> MtpJoin:
    """Its norms are of the target's kind, which may multiply by 1 + w."""
    norm = model.base_model.norm
    return MtpJoin(copy.deepcopy(norm), copy.deepcopy(norm), model.config.hidden_size)


def _load(join: MtpJoin, tensors: dict[str, Tensor], subject: str, others: Mapping[str, Tensor]) -> None:
    wanted = join.state_dict()
    shapes = ((name, tensors[name].shape, each.shape) for name, each in wanted.items() if name in tensors)
    check_tensors_fit(
        subject,
        missing=[*wanted.keys() - tensors.keys(), *([] if 0 in _contents(others) else ["a layer"])],
        unused=tensors.keys() - wanted.keys(),
        misshapen=[each for each in shapes if each[1] != each[2]],
        way_out=f"only heads of Qwen3.5's or DeepSeek-V3's form are supported, so {_WAY_OUT}",
    )
    join.load_state_dict(tensors, assign=True)


def _renamed(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Under the names that `MtpJoin` and a one-layer model give them. Only the first layer is kept."""
    first, tensors = min(_contents(stored), default=0), {}
    for name, tensor in stored.items():
        if match := _LAYER.search(name):
            if int(match[1]) != first or match[2] in _COPIES:
                continue
            name = match[2]
        if part := next(filter(name.startswith, _PARTS), None):
            name = _PARTS[part] + name.removeprefix(part)
        elif match:
            name = _OWN_LAYER + name
        tensors[name] = tensor
    return tensors


def _contents(names: Iterable[str]) -> dict[int, set[str]]:
    """Each layer's modules, two levels deep: below that, one checkpoint may store experts in two ways."""
    contents = defaultdict(set)
    for match in filter(None, map(_LAYER.search, names)):
        contents[int(match[1])].add(".".join(match[2].split(".")[:2]))
    return dict(contents)


def _most_alike(ours: set[str], theirs: Mapping[int, set[str]], layers: int) -> int:
    """No config describes the head's layer, so it is taken for the target's last with the same modules."""
    return min(reversed(range(layers)), key=lambda layer: len(ours ^ theirs.get(layer, set())))


def _one_layer(config: Any, layer: int) -> dict[str, Any]:
    """The target's config with that layer alone, and no vocabulary."""
    values, layers = config.to_dict(), config.num_hidden_layers
    values |= {
        key: [value[layer]]
        for key, value in values.items()
        if isinstance(value, list) and len(value) == layers and key.endswith(("_types", "_pattern"))
    }
    # The other ways in which a config says which layers have experts.
    if isinstance(dense := values.get("first_k_dense_replace"), int):
        values["first_k_dense_replace"] = int(layer < dense)
    if isinstance(step := values.get("decoder_sparse_step"), int):
        is_dense = layer in (values.get("mlp_only_layers") or ()) or (layer + 1) % step
        values |= {"decoder_sparse_step": 1, "mlp_only_layers": [0] if is_dense else []}
    unneeded = dict.fromkeys(("architectures", "pad_token_id", "bos_token_id", "eos_token_id"))
    return values | unneeded | {"num_hidden_layers": 1, "vocab_size": 1, "tie_word_embeddings": False}
