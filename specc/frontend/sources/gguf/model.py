"""Builds the model in a GGUF file, from that file alone."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from specc.frontend.sources.architecture import resolve_architecture
from specc.frontend.sources.config import declared_context, declared_sampling
from specc.frontend.sources.gguf.configs import Settings
from specc.frontend.sources.gguf.container import Container
from specc.frontend.sources.gguf.families import DRAFTERS, FAMILIES, Family
from specc.frontend.sources.gguf.keys import ARCHITECTURE, USE_ORIGINAL, Keys, understanding
from specc.frontend.sources.gguf.matching import Shapes, take_tensors
from specc.frontend.sources.gguf.names import stored_names
from specc.frontend.sources.gguf.vocabulary import end_ids, text_assets
from specc.frontend.sources.messages import one_line, quiet_libraries, refusal
from specc.frontend.sources.modules import as_logits_module
from specc.frontend.sources.pretrained import build_pretrained, check_tensors_fit
from specc.frontend.sources.source import Source, TextAssets
from specc.frontend.sources.stored_head import StoredHead
from specc.ir.lazy import lazy, sources

_AS_A_DRAFTER = "name its target too: specc compile TARGET --draft DRAFTER"
_SAMPLING = {
    **{"temperature": "temp", "repetition_penalty": "penalty_repeat"},
    **{name: name for name in ("top_k", "top_p", "min_p")},
}
_MIXER = "model.hyper_connection_mixer."  # in place of the last norm, with several residual streams
_COPIES = re.compile(r"\.nextn\.(embed_tokens|shared_head_head)\.")  # of the target's own


@dataclass(frozen=True)
class _Plan:
    """The model that a file's keys describe."""

    keys: Keys
    family: Family
    config: Settings
    shapes: Shapes  # under transformers' names

    def take(self, shapes: Shapes) -> tuple[dict[str, Tensor], dict[str, str]]:
        """Those that the file has, and the file's name for each of `shapes`."""
        names = stored_names(self.family.names_of or self.keys.architecture, self.keys.blocks, shapes)
        wanted = {names[name]: shape for name, shape in shapes.items()}
        found = take_tensors(self.keys.file.tensors, wanted, self.family, self.config)
        if any(map(sources, found.values())):  # then the model is float32, or it would round them
            found |= {name: lazy(each).float() for name, each in found.items() if each.ndim > 1}
        return {name: found[stored] for name, stored in names.items() if stored in found}, names


def load_gguf(file: Container, name: str, text: TextAssets | None) -> Source:
    """`text` overrides the file's tokenizer."""
    if file.metadata.get(ARCHITECTURE) in DRAFTERS or is_mtp_alone(file):
        raise refusal(name, "is a drafter, not a target", _AS_A_DRAFTER)
    with understanding(name):
        plan = _plan(file, name)
        head, divisors = _take_head(plan), file.tensors.pop("rope_freqs.weight", None)
        model = build_pretrained(plan.config, _take_model(plan), name)
        if divisors is not None:
            _divide_frequencies(model.base_model.rotary_emb, divisors)
    text, ends = text or text_assets(file.metadata, name), end_ids(file.metadata, name)
    if text is not None and text.eos_id is not None and text.eos_id not in ends:
        ends = (*ends, text.eos_id)
    sampling = {ours: file.metadata.get(f"general.sampling.{key}") for ours, key in _SAMPLING.items()}
    context = declared_context(plan.config, name)
    return Source(name, as_logits_module(model), context, ends, text, head, declared_sampling(sampling))


def is_mtp_alone(file: Container) -> bool:
    has_first_layer = any(name.startswith("blk.0.") for name in file.tensors)
    return not has_first_layer and any(".nextn." in name for name in file.tensors)


def load_head(file: Container, name: str) -> StoredHead | None:
    with understanding(name), quiet_libraries():
        return _take_head(_plan(file, name))


def load_assistant(file: Container, name: str) -> Any:
    plan = _plan(file, name)
    return build_pretrained(plan.config, _take_model(plan), name)


def _plan(file: Container, name: str) -> _Plan:
    """Allocates no weight, whatever sizes the keys claim."""
    keys = Keys(file, name)
    if (kind := file.metadata.get("general.type", "model")) != "model":
        raise refusal(name, f"is a GGUF file of type {one_line(kind)}, not a model", "name the model's file")
    if (family := FAMILIES.get(keys.architecture)) is None:
        cause = f"has the architecture {one_line(keys.architecture)}, which specc cannot read from GGUF"
        raise refusal(name, cause, USE_ORIGINAL)
    if "token_embd.weight" not in file.tensors:
        raise refusal(name, "lacks token_embd.weight", "name a file that has the model's weights")
    config: Settings = {
        "model_type": family.model_type,
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in file.tensors,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
        **family.config(keys),
    }
    keys.expect("attention.causal", True)
    keys.refuse_unread()
    model_class, parsed = resolve_architecture(config, name)
    with torch.device("meta"):
        shapes = {key: each.shape for key, each in model_class(parsed).state_dict().items()}
    if config["tie_word_embeddings"]:
        del shapes["lm_head.weight"]
    return _Plan(keys, family, config, shapes)


def _take_model(plan: _Plan) -> dict[str, Tensor]:
    tensors, names = plan.take(plan.shapes)
    shapes = ((names[key], each.shape, plan.shapes[key]) for key, each in tensors.items())
    # Layers that reuse another's keys and values may still have their own projections.
    sharing = range(plan.keys.blocks - plan.config.get("num_kv_shared_layers", 0), plan.keys.blocks)
    idle = {f"blk.{layer}.attn_{part}.weight" for layer in sharing for part in ("k", "v", "k_norm")}
    check_tensors_fit(
        plan.keys.name,
        missing=[names[key] for key in plan.shapes.keys() - tensors.keys()],
        unused=plan.keys.file.tensors.keys() - idle,
        misshapen=[each for each in shapes if each[1] != each[2]],
        way_out=USE_ORIGINAL,
    )
    return tensors


def _take_head(plan: _Plan) -> StoredHead | None:
    """The first MTP block, as a further layer. Its reader says if it is faulty, and the model still runs."""
    layers, stored = plan.config["num_hidden_layers"], plan.keys.file.tensors
    if layers == plan.keys.blocks:
        return None
    like = [name for name in plan.shapes if ".self_attn." in name][-1].partition("self_attn.")[0]
    own = f"model.layers.{layers}."
    shapes = {name.replace(like, own): each for name, each in plan.shapes.items() if name.startswith(like)}
    mixer = [name.replace("model.", "mtp.") for name in plan.shapes if name.startswith(_MIXER)]
    parts = ["eh_proj.weight", "enorm.weight", "hnorm.weight", *(mixer or ["shared_head.norm.weight"])]
    tensors, _ = plan.take(shapes | {own + part: () for part in parts})
    if mixer and f"{own}eh_proj.weight" in tensors:
        halves = tensors.pop(f"{own}eh_proj.weight").chunk(2, 1)
        tensors[f"{own}mtp.fc_embedding.weight"], tensors[f"{own}mtp.fc_hidden.weight"] = halves
    blocks = tuple(f"blk.{number}." for number in range(layers, plan.keys.blocks))
    rest = {name: stored.pop(name) for name in list(stored) if name.startswith(blocks)}
    unknown = [name for name in rest if name.startswith(blocks[0]) and not _COPIES.search(name)]
    return StoredHead(tensors | {name: rest[name] for name in unknown}, tuple(plan.shapes))


def _divide_frequencies(rotary: Any, divisors: Tensor) -> None:
    """Llama 3's scaling, which the file has as a divisor for each frequency."""
    rotary.inv_freq = rotary.original_inv_freq = rotary.inv_freq / divisors.view_as(rotary.inv_freq)
