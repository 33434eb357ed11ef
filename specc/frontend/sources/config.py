"""Reads config.json, and the context and end ids that it declares."""

import math
from pathlib import Path
from typing import Any

from specc.frontend.sources.files import is_present, read_json_object
from specc.frontend.sources.layout import CONFIG
from specc.frontend.sources.messages import one_line, refusal

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "n_ctx")
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def read_config(folder: Path) -> dict[str, Any]:
    if not is_present(folder / CONFIG):
        raise refusal(folder, f"has no {CONFIG}", "put the model's config there, as save_pretrained does")
    return read_json_object(folder / CONFIG)


def declared_context(config: dict[str, Any], name: str) -> int | None:
    config = _text_part(config)
    key = next((key for key in _CONTEXT_KEYS if config.get(key) is not None), None)
    if key is None:
        return None
    positions = config[key]
    if type(positions) is not int or positions < 1:
        raise refusal(name, f"has {key} = {one_line(repr(positions))}", "set it to a positive integer")
    return max(positions, _yarn_context(config))


def declared_sampling(generation: dict[str, Any]) -> dict[str, float]:
    given: dict[str, Any] = {key: generation.get(key) for key in _SAMPLING_KEYS}
    numbers = {key: x for key, x in given.items() if type(x) in (int, float) and abs(x) < math.inf}
    return numbers | {"temperature": 0.0} if generation.get("do_sample") is False else numbers


def declared_end_ids(generation: dict[str, Any], config: dict[str, Any], name: str) -> tuple[int, ...]:
    for settings in (generation, config, _text_part(config)):
        declared = settings.get("eos_token_id")
        if declared is None:
            continue
        ids = declared if isinstance(declared, list | tuple) else [declared]
        if any(type(token) is not int for token in ids):
            raise refusal(
                name, f"has eos_token_id = {one_line(repr(declared))}", "set it to an id or a list of ids"
            )
        # Some configs say "none" with -1.
        if usable := tuple(dict.fromkeys(token for token in ids if token >= 0)):
            return usable
    return ()


def _text_part(config: dict[str, Any]) -> dict[str, Any]:
    return config["text_config"] if isinstance(config.get("text_config"), dict) else config


def _yarn_context(config: dict[str, Any]) -> int:
    """YaRN is often switched on without raising max_position_embeddings."""
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    if not isinstance(rope, dict) or rope.get("rope_type", rope.get("type")) != "yarn":
        return 0
    factor, original = rope.get("factor"), rope.get("original_max_position_embeddings")
    is_usable = isinstance(factor, int | float) and isinstance(original, int) and 1 <= factor < 1e6
    return int(rope["factor"] * original) if is_usable else 0
