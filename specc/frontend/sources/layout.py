"""Which files of a folder or Hub repository make up a model."""

import re
from collections.abc import Collection

from specc.frontend.sources.messages import refusal, some_of

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
TOKENIZER = "tokenizer.json"
CHAT_TEMPLATE = "chat_template.jinja"
PROCESSOR_TEMPLATE = "chat_template.json"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
SENTENCEPIECE = "tokenizer.model"
TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
VOCABULARIES = (TOKENIZER, "vocab.json", SENTENCEPIECE)
TOKENIZER_FILES = (*VOCABULARIES, "merges.txt", *TOKENIZER_SETTINGS)
TEMPLATE_FILES = (CHAT_TEMPLATE, PROCESSOR_TEMPLATE, TOOL_TEMPLATE)
MASK_EMBEDDING = "mask_embedding.pt"  # of some drafters
_CONFIGS = (CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG, MODELOPT_CONFIG)
SMALL_FILES = (*_CONFIGS, MASK_EMBEDDING, *TOKENIZER_FILES, *TEMPLATE_FILES)

INDEX_SUFFIX = ".index.json"
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pt2", ".pth", ".ckpt")
# Both in order of preference.
MODEL_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

USE_UNQUANTIZED = "name the original f32, bf16 or f16 checkpoint"

_TRAINER_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state)\b|rng_state_")
_SHARD = re.compile(r"-\d+-of-\d+\.")


def first_of(wanted: Collection[str], names: Collection[str]) -> str | None:
    return next((name for name in wanted if name in names), None)


def choose_weights(names: Collection[str], where: object) -> str:
    """The file, or shard index, that holds the weights: the standard one, else the only candidate."""
    if standard := first_of(MODEL_WEIGHTS, names):
        return standard
    candidates = [name for name in names if name.endswith(WEIGHT_SUFFIXES) and not _TRAINER_STATE.match(name)]
    if shards := [name for name in candidates if _SHARD.search(name)]:
        raise refusal(where, f"has shards ({some_of(shards)}) but no {INDEX_SUFFIX} file", "add their index")
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        raise refusal(where, f"has several weight files ({some_of(candidates)})", "name one as a local file")
    if ggufs := [name for name in names if name.endswith(".gguf")]:
        raise refusal(where, f"has only GGUF weights ({some_of(ggufs)})", "name the file itself")
    raise refusal(where, "has no weights", "name a model that has model.safetensors or pytorch_model.bin")
