"""Small trained tokenizers of the styles that real models have, and a Model that plays back ids in them."""

from functools import cache

from scripted import ScriptedEngine, seal_as
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from specc import Model
from specc.runtime.artifact import open_artifact, staged

STYLES = ("byte_level", "llama_legacy", "llama", "unigram")
SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
END = SPECIAL.index("</s>")
CORPUS = ["The capital of France is Paris.", "def f(x):\n    return x", "user system <|/>_ tool_call think"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text }}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if tools %}{{ tools | tojson }}{% endif %}<turn>{{ cue }}"
)


@cache
def trained(style):
    letters = sorted(set("".join(CORPUS).replace(" ", "▁")))
    pieces = ["▁▁", "▁▁▁▁", "▁i", "▁is", "▁P", "▁Pa", "re", "▁re"]
    if style == "byte_level":
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=280, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
        )
        backend.train_from_iterator([*CORPUS, "한한 한"], trainer)
    elif style == "unigram":
        backend = Tokenizer(models.Unigram([(each, -1.0) for each in SPECIAL + letters + pieces], 0))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    else:
        tokens = SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)] + letters + pieces
        merges = [("▁", "▁"), ("▁▁", "▁▁"), ("▁", "i"), ("▁i", "s"), ("▁", "P"), ("▁P", "a"), ("r", "e")]
        vocabulary = {token: id_ for id_, token in enumerate(tokens)}
        backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
        if style == "llama":
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        else:
            backend.normalizer = normalizers.Sequence(
                [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
            )
        backend.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(
        [AddedToken(each, normalized=False, rstrip=each == "<|im_end|>") for each in SPECIAL]
    )
    backend.add_tokens(
        [AddedToken(each, normalized=False) for each in ("<turn>", "<think>", "</think>", "<b>")]
    )
    return backend


def playing_model(folder, style, template=CHATML + "{# <think> #}"):
    """Returns the engine too, whose `script` is the answer."""
    with staged(folder / style) as staging:
        trained(style).save(str(staging / "tokenizer.json"))
        (staging / "chat_template.jinja").write_text(template)
        seal_as(staging, context=1024, vocabulary=trained(style).get_vocab_size(), end_ids=(END,))
    engine = ScriptedEngine()
    return Model(open_artifact(folder / style), engine), engine
