"""Builds an MTP head from its checkpoint's tensors, as a shallow model of the target's class."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from specc.drafters.mtp import Mtp, MtpJoin, StreamsJoin
from specc.frontend.sources.messages import quiet_libraries, refusal, refusing
from specc.frontend.sources.modules import Logits, pretrained_inside
from specc.frontend.sources.pretrained import build_pretrained, check_tensors_fit
from specc.frontend.sources.quantized import refuse_quantized_tensors
from specc.frontend.sources.source import Source
from specc.frontend.sources.stand_ins import stand_in, with_stand_ins
from specc.frontend.sources.stored_head import StoredHead

_WAY_OUT = "choose another drafter, such as --draft ngram"
_LAYER = re.compile(r"\blayers\.(\d+)\.(.*)")
# DeepSeek, GLM and Nemotron store these parts inside a layer. Qwen's are beside its layer, under `mtp.`.
_JOIN_PARTS = {
    **{"enorm.": "enorm.", "hnorm.": "hnorm.", "eh_proj.": "eh_proj."},
    **{"mtp.pre_fc_norm_embedding.": "enorm.", "mtp.pre_fc_norm_hidden.": "hnorm."},
    **{"mtp.fc.": "eh_proj.", "mtp.fc_embedding.": "e_proj.", "mtp.fc_hidden.": "h_proj."},
}
_ENDINGS = ("shared_head.norm.", "final_layernorm.", "mtp.norm.", "mtp.hyper_connection_mixer.")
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
        return _built(_decoder_of(target), target.head, subject)


def _built(theirs: Any, head: StoredHead, subject: str) -> Mtp:
    refuse_quantized_tensors(dict(head.tensors), subject)
    joining, own = _renamed(head.tensors, _ending(theirs))
    join, layers = _join(theirs), _contents(own)
    _load(join, joining, subject, has_layers=bool(layers))
    stored, count = _contents(head.target_names), theirs.config.num_hidden_layers
    like = [_most_alike(layers[number], stored, count) for number in sorted(layers)]
    # What the class needs in order to load, and `_assembled` takes out again.
    unused = {f"{_table(theirs)}.weight": torch.zeros(1, theirs.config.hidden_size, dtype=theirs.dtype)}
    for number, layer in enumerate(like):
        for name, module in _hyper_connections(theirs.layers[layer]).items():
            unused |= module.state_dict(prefix=f"layers.{number}.{name}.")
    decoder = build_pretrained(_with_layers(theirs.config, like), own | unused, subject, type(theirs))
    return _assembled(join, decoder)


def stand_in_head(target: Source) -> Mtp:
    """With random weights, and the kinds of layer that its config lists, or else one with attention.

    Each is like the target's largest of its kind, which has the experts and an indexer of its own.
    """
    theirs = _decoder_of(target)
    kinds = getattr(theirs.config, "layer_types", None) or [""] * len(theirs.layers)
    sizes = [sum(each.numel() for each in layer.parameters()) for layer in theirs.layers]
    ranked = sorted(range(len(sizes)), key=sizes.__getitem__)
    attending = [number for number in ranked if kinds[number] != "linear_attention"]
    listed = getattr(theirs.config, "mtp_layers_block_type", None) or [kinds[attending[-1]]]
    like = [[number for number in ranked if kinds[number] == kind][-1] for kind in listed]
    config = type(theirs.config).from_dict(_with_layers(theirs.config, like))
    # Seeded under other names than the target's layers, so it shares no weight with them.
    return _assembled(with_stand_ins(_join(theirs)), stand_in(type(theirs), config))


def _decoder_of(target: Source) -> Any:
    model = pretrained_inside(target.model.model) if isinstance(target.model, Logits) else None
    if model is None or not hasattr(model.get_decoder(), "layers"):
        raise refusal(target.name, "is not a transformers model with `layers` for an MTP head", _WAY_OUT)
    return model.get_decoder()


def _table(decoder: Any) -> str:
    return next(name for name, each in decoder.named_children() if each is decoder.get_input_embeddings())


def _ending(decoder: Any) -> str:
    """The last module with weights but the layers: a norm, or a mixer of residual streams."""
    return [name for name, each in decoder.named_children() if name != "layers" and list(each.parameters())][
        -1
    ]


def _assembled(join: MtpJoin | StreamsJoin, decoder: Any) -> Mtp:
    decoder.set_input_embeddings(None)
    if isinstance(join, StreamsJoin):
        mixer = getattr(decoder, ending := _ending(decoder))
        setattr(decoder, ending, nn.Identity())
        decoder.config.hc_count = 1  # copies of its input, which holds every stream already
        return Mtp(join, decoder, mixer)
    for layer in decoder.layers:
        for name in _hyper_connections(layer):
            setattr(layer, name, _PlainResidual())
            decoder.config.hc_mult = 1
    return Mtp(join, decoder)


def _hyper_connections(layer: nn.Module) -> dict[str, nn.Module]:
    """Those that a head with one residual stream lacks, though its target's layers have them."""
    return {name: each for name, each in layer.named_children() if hasattr(each, "hc_mult")}


class _PlainResidual(nn.Module):
    def forward(self, streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The weights of a block's output and of the one stream, and the block's input."""
        return streams.new_ones(1), streams.new_ones(1, 1), streams.squeeze(-2)


def _join(decoder: Any) -> MtpJoin | StreamsJoin:
    """Its norms are of the target's kind, which may multiply by 1 + w."""
    ending, hidden = getattr(decoder, _ending(decoder)), decoder.config.hidden_size
    if norm := getattr(ending, "hc_norm", None):
        return StreamsJoin(type(norm)(hidden, eps=norm.eps), copy.deepcopy(norm), hidden, ending.hc_count)
    return MtpJoin(copy.deepcopy(ending), copy.deepcopy(ending), hidden)


def _load(join: nn.Module, tensors: dict[str, Tensor], subject: str, has_layers: bool) -> None:
    wanted = join.state_dict()
    shapes = ((name, tensors[name].shape, each.shape) for name, each in wanted.items() if name in tensors)
    check_tensors_fit(
        subject,
        missing=[*wanted.keys() - tensors.keys(), *([] if has_layers else ["a layer"])],
        unused=tensors.keys() - wanted.keys(),
        misshapen=[each for each in shapes if each[1] != each[2]],
        way_out=f"heads of that form are not supported, so {_WAY_OUT}",
    )
    join.load_state_dict(tensors, assign=True)


def _renamed(stored: Mapping[str, Tensor], ending: str) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The join's tensors and the decoder's, under their names there.

    Of several heads the first is kept: its layers end with the first that holds a last norm, if any does.
    """
    matches = list(filter(None, map(_LAYER.search, stored)))
    first = min((int(each[1]) for each in matches), default=0)
    last = min((int(each[1]) for each in matches if each[2].startswith(_ENDINGS)), default=first)
    joining, own = {}, {}
    for name, tensor in stored.items():
        if match := _LAYER.search(name):
            if int(match[1]) > last or match[2] in _COPIES:
                continue
            name = match[2]
        if part := next(filter(name.startswith, _ENDINGS), None):
            own[f"{ending}.{name.removeprefix(part)}"] = tensor
        elif part := next(filter(name.startswith, _JOIN_PARTS), None):
            joining[_JOIN_PARTS[part] + name.removeprefix(part)] = tensor
        elif match:
            own[f"layers.{int(match[1]) - first}.{name}"] = tensor
        else:
            joining[name] = tensor  # to be refused by its name
    return joining, own


def _contents(names: Iterable[str]) -> dict[int, set[str]]:
    """Each layer's modules, two levels deep: below that, one checkpoint may store experts in two ways."""
    contents = defaultdict(set)
    for match in filter(None, map(_LAYER.search, names)):
        contents[int(match[1])].add(".".join(match[2].split(".")[:2]))
    return dict(contents)


def _most_alike(ours: set[str], theirs: Mapping[int, set[str]], layers: int) -> int:
    """Few configs describe a head's layer, so it is taken for the target's last with the same modules."""
    return min(reversed(range(layers)), key=lambda layer: len(ours ^ theirs.get(layer, set())))


def _with_layers(config: Any, kept: Sequence[int]) -> dict[str, Any]:
    """The target's config with those layers alone, and no vocabulary."""
    values, layers = config.to_dict(), config.num_hidden_layers
    values |= {
        key: [value[layer] for layer in kept]
        for key, value in values.items()
        if isinstance(value, list) and len(value) == layers and key.endswith(("_type", "_types", "_pattern"))
    }
    # The other ways in which a config says which layers have experts, or embeddings of their own.
    if isinstance(dense := values.get("first_k_dense_replace"), int):
        values["first_k_dense_replace"] = sum(layer < dense for layer in kept)
    if isinstance(step := values.get("decoder_sparse_step"), int):
        listed = values.get("mlp_only_layers") or ()
        plain = [number for number, layer in enumerate(kept) if layer in listed or (layer + 1) % step]
        values |= {"decoder_sparse_step": 1, "mlp_only_layers": plain}
    if values.get("ple_layer_ids"):
        values["ple_layer_ids"] = []
    unneeded = dict.fromkeys(("architectures", "pad_token_id", "bos_token_id", "eos_token_id"))
    return values | unneeded | {"num_hidden_layers": len(kept), "vocab_size": 1, "tie_word_embeddings": False}
