"""Builds the tokenizer, chat template and end ids that a GGUF file's keys describe.

The defaults, and the tokens that are known by their spelling, are llama.cpp's (src/llama-vocab.cpp).
"""

from collections.abc import Mapping
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE
from transformers.tokenization_utils_base import generate_merges

from specc.frontend.sources.gguf.pre_tokenizers import PRE_TOKENIZERS
from specc.frontend.sources.messages import one_line, refusal, refusing
from specc.frontend.sources.source import TextAssets
from specc.frontend.sources.templates import joined_templates

_PREFIX = "tokenizer.ggml."
_OVERRIDE = "give --tokenizer the original model's Hub id or folder"
_SPACE = "\u2581"

_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SENTENCEPIECE_IDS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_ENDS = (
    "<|eot_id|> <|eom_id|> <|eot|> <|im_end|> <|ifm|im_end|> <|end|> <|return|> <|call|> <|calls|> <|flush|> "
    "<|endoftext|> <|end_of_text|> <end_of_turn> <end_of_utterance> </s> <eos> <turn|> <|tool_response> "
    "<EOT> _<EOT> [EOT] [EOS] [e~[ <\uff5cend\u2581of\u2581sentence\uff5c>"
)
# The roles that end an answer, and how each is spelled in a file that gives no id for it.
_END_ROLES = {
    "eos": "",
    "eot": "",
    "eom": "",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}


def text_assets(metadata: Mapping[str, Any], name: str) -> TextAssets | None:
    """None if the file has no vocabulary."""
    keys = _tokenizer_keys(metadata)
    if keys.get("model", "none") in ("none", "no_vocab"):
        return None
    with refusing(name, "has a tokenizer that does not load", _OVERRIDE):
        tokens = _tokens(keys)
        backend, add_bos = _backend(keys, tokens, name)
        _add_whole_tokens(backend, keys, tokens, str(metadata.get("general.name", "")))
        ids = {role: id_ for role, key in _ROLES.items() if (id_ := _id_of(keys, key)) is not None}
        before = [ids["bos_token"]] if add_bos else []
        after = [ids["eos_token"]] if keys.get("add_eos_token") else []
        if before or after:
            backend.post_processor = processors.TemplateProcessing(
                single=["bos"] * len(before) + ["$A"] + ["eos"] * len(after),
                special_tokens=[
                    {"id": role, "ids": each, "tokens": [tokens[id_] for id_ in each]}
                    for role, each in (("bos", before), ("eos", after))
                ],
            )
        template = joined_templates(
            metadata.get("tokenizer.chat_template", ""), metadata.get("tokenizer.chat_template.tool_use")
        )
    special = {role: tokens[id_] for role, id_ in ids.items()}
    return TextAssets(backend.to_str(), template, special, ids.get("eos_token"))


def end_ids(metadata: Mapping[str, Any], name: str) -> tuple[int, ...]:
    """The ids that end an answer, EOS first. They hold even where the tokenizer is one we do not know."""
    with refusing(name, "has a damaged vocabulary", "download or convert it again"):
        return tuple(_end_ids(_tokenizer_keys(metadata)))


def _tokenizer_keys(metadata: Mapping[str, Any]) -> dict[str, Any]:
    keys = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
    return _SENTENCEPIECE_IDS | keys if keys.get("model") == "llama" else keys


def _tokens(keys: dict[str, Any]) -> list[str]:
    tokens = [token or f"[EMPTY_{id_}]" for id_, token in enumerate(keys["tokens"])]
    if len(set(tokens)) < len(tokens):
        raise ValueError("a token is listed twice")
    return tokens


def _id_of(keys: dict[str, Any], role: str) -> int | None:
    id_ = keys.get(f"{role}_token_id")
    return int(id_) if id_ is not None and 0 <= id_ < len(keys.get("tokens", ())) else None


def _end_ids(keys: dict[str, Any]) -> list[int]:
    ids = {token: id_ for id_, token in enumerate(keys.get("tokens", ()))}
    ends = []
    for role, spellings in _END_ROLES.items():
        declared = _id_of(keys, role)
        ends += [ids[each] for each in spellings.split() if each in ids] if declared is None else [declared]
    ends += [ids[each] for each in _ENDS.split() if each in ids]
    if ids.keys() & {"<|call|>", "<|calls|>"} and ids.keys() & {"<|return|>", "<|flush|>"}:
        ends = [id_ for id_ in ends if id_ != ids.get("<|end|>")]  # it closes a channel, not the answer
    if "<|tool_response>" in ids:
        ends = [id_ for id_ in ends if id_ != ids.get("</s>")]  # an HTML tag
    return list(dict.fromkeys(ends))


def _backend(keys: dict[str, Any], tokens: list[str], name: str) -> tuple[Tokenizer, bool]:
    """The tokenizer without its whole tokens, and whether it puts BOS first."""
    vocabulary = {token: id_ for id_, token in enumerate(tokens)}
    model, pre = keys["model"], keys.get("pre")
    if model == "llama":
        scores = dict(zip(tokens, keys.get("scores", [0.0] * len(tokens)), strict=True))
        merges = generate_merges(vocabulary, scores)
        backend = _sentencepiece(vocabulary, merges, keys.get("add_space_prefix", True))
        return backend, keys.get("add_bos_token", True)
    if model == "gemma4" or (model, pre) == ("gpt2", "gemma4"):
        return _sentencepiece(vocabulary, _merges(keys), space_prefix=False), True  # whatever the file says
    if model != "gpt2":
        raise refusal(name, f"has a tokenizer of an unknown kind, '{one_line(model)}'", _OVERRIDE)
    if pre is None:
        raise refusal(name, "does not name its pre-tokenizer", f"convert it again, or {_OVERRIDE}")
    if (rule := PRE_TOKENIZERS.get(pre)) is None:
        raise refusal(name, f"has an unknown pre-tokenizer, '{one_line(pre)}'", _OVERRIDE)
    backend = Tokenizer(BPE(vocabulary, _merges(keys), ignore_merges=rule.ignore_merges))
    splits = [pre_tokenizers.Split(Regex(each), "isolated") for each in rule.splits]
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    backend.decoder = decoders.ByteLevel()
    return backend, keys.get("add_bos_token", rule.add_bos)


def _merges(keys: dict[str, Any]) -> list[tuple[str, str]]:
    return [(merge[: (gap := merge.index(" ", 1))], merge[gap + 1 :]) for merge in keys["merges"]]


def _sentencepiece(
    vocabulary: dict[str, int], merges: list[tuple[str, str]], space_prefix: bool
) -> Tokenizer:
    backend = Tokenizer(BPE(vocabulary, merges, byte_fallback=True))
    prefix = [normalizers.Prepend(_SPACE)] if space_prefix else []
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    strip = [decoders.Strip(" ", left=1)] if space_prefix else []
    backend.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    return backend


def _add_whole_tokens(backend: Tokenizer, keys: dict[str, Any], tokens: list[str], model_name: str) -> None:
    """These are matched before any splitting. Control tokens and ends are also left out of decoded text."""
    ends = set(_end_ids(keys))
    # The format has no key for this, so llama.cpp too goes by the name.
    swallows_spaces = "phi3" in model_name.lower().replace("-", "")
    types = keys.get("token_type", [TokenType.NORMAL] * len(tokens))
    whole = []
    for id_, (token, kind) in enumerate(zip(tokens, types, strict=True)):
        special = kind in (TokenType.CONTROL, TokenType.UNKNOWN) or id_ in ends
        if token == "</s>" and id_ not in ends:
            continue
        if special or kind == TokenType.USER_DEFINED:
            rstrip = swallows_spaces and token not in ("<unk>", "<s>", "<|endoftext|>")
            whole.append(AddedToken(token, special=special, normalized=False, rstrip=rstrip))
    backend.add_tokens(whole)
