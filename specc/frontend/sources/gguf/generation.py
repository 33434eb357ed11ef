"""What a file says in place of generation_config.json."""

from collections.abc import Mapping
from typing import Any

from gguf import TokenType

# Files seldom list every token that ends a turn, so they are known by their text, as in llama.cpp.
_ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "<eos>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>"),
    *("<|end|>", "<|return|>", "<|call|>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
}
_SAMPLING = {
    **{"temperature": "temp", "repetition_penalty": "penalty_repeat"},
    **{name: name for name in ("top_k", "top_p", "min_p")},
}


def generation_settings(metadata: Mapping[str, Any]) -> dict[str, Any]:
    tokens, kinds = (metadata.get(f"tokenizer.ggml.{each}", []) for each in ("tokens", "token_type"))
    ends = {
        token: number
        for number, (token, kind) in enumerate(zip(tokens, kinds, strict=False))
        if token in _ENDS and kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
    }
    if "<|return|>" in ends:
        ends.pop("<|end|>", None)  # it ends one message of several in an answer
    declared = [metadata.get(f"tokenizer.ggml.{each}_token_id", -1) for each in ("eos", "eot", "eom")]
    sampling = {ours: metadata.get(f"general.sampling.{name}") for ours, name in _SAMPLING.items()}
    return sampling | {"eos_token_id": [*declared, *ends.values()]}
