"""How each byte-level vocabulary splits text before merging. A GGUF file only names the rule.

The names are llama.cpp's (src/llama-vocab.cpp), and the expressions are the publishers'.
"""

from typing import NamedTuple

from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS as _KNOWN


class PreTokenizer(NamedTuple):
    splits: tuple[str, ...]
    """Each splits the pieces that the one before it left."""
    ignore_merges: bool = False
    """Whether a piece that is in the vocabulary is taken whole."""
    add_bos: bool = False
    """For a file that does not say."""


_LLAMA3, _QWEN2, _TEKKEN, _GPT4O = (_KNOWN[name] for name in ("llama3", "qwen2", "tekken", "gpt-4o"))
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK3 = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_HAN_AND_KANA = r"[\u4e00-\u9fa5\u3040-\u30ff]+"
_ASIAN_SCRIPTS = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
_CASED_WORD = (  # the letters that have a case, less those that DeepSeek's list leaves out
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab68"
    r"\x{10570}-\x{105bc}\x{16e40}-\x{1df2a}]]+"
)
_KIMI = r"\p{Han}+|" + _GPT4O.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]").replace(r"[\r\n/]", r"[\r\n]")

_RULES = {
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2": PreTokenizer((_LLAMA3,), True, True),
    "glm4 glm5": PreTokenizer((_LLAMA3,), ignore_merges=True),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_LLAMA3,)),
    "minicpm5": PreTokenizer((_THREE_DIGITS, _LLAMA3.replace("{1,3}", "+")), ignore_merges=True),
    "qwen2 deepseek-r1-qwen kormo megrez stablelm2 hunyuan solar-open grok-2": PreTokenizer((_QWEN2,)),
    "qwen35": PreTokenizer((_KNOWN["qwen35"],)),
    "laguna": PreTokenizer((r"[^\n]+|\n+", _QWEN2)),
    "bailingmoe bailingmoe2": PreTokenizer((_QWEN2.replace(r"\s*[\r\n]+", r"\s*[\r\n]"),)),
    "seed-coder": PreTokenizer((_QWEN2.replace(r"[\r\n]*", ""),)),
    "tekken pixtral": PreTokenizer((_TEKKEN,), True, True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": PreTokenizer((_GPT4O,)),
    "kimi-k2": PreTokenizer((_KIMI,)),
    "gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4 mpt olmo jais trillion": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((_DIGIT, _GPT2)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": PreTokenizer((_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK3)),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN_SCRIPTS, _DIGIT)),
    "deepseek-llm": PreTokenizer(
        (
            r"[\r\n]",
            _CASED_WORD,
            r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+$",
            _ASIAN_SCRIPTS,
            r"\p{N}+",
        )
    ),
}
PRE_TOKENIZERS = {name: rule for names, rule in _RULES.items() for name in names.split()}
