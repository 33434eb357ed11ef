"""Settings that several formats spell alike."""

from collections.abc import Container

from specc.drafters.dflash2 import Extras
from specc.drafters.dspark import MARKOV_KINDS, DSparkHeads
from specc.drafters.eagle3 import Eagle
from specc.drafters.formats.config import FULL, LAYER_TYPES, SLIDING, Config
from specc.drafters.layers import Sight
from specc.drafters.protocol import FILL_IN, NEXT_TOKEN
from specc.drafters.tables import Tables

MAX_LAYERS = 256


def tables(config: Config, stored: Container[str]) -> Tables:
    vocabulary = config.count("vocab_size")
    columns = config.count("draft_vocab_size", vocabulary, most=vocabulary)
    is_reduced = columns < vocabulary
    has_head, has_offsets = (is_reduced or name in stored for name in ("lm_head.weight", "d2t"))
    return Tables(vocabulary, columns, "embed_tokens.weight" in stored, has_head, has_offsets)


def mask_token(config: Config, key: str = "mask_token_id") -> int:
    return config.count(key, least=0, most=config.count("vocab_size") - 1)


def windows(config: Config) -> list[int]:
    """For each layer; 0 where it sees everything. `use_swa` makes all slide, unless some already do."""
    slides = _sliding_layers(config)
    if config.flag("use_swa") and not any(slides):
        slides = [True] * len(slides)
    key = "sliding_window" if config.values.get("swa_window_size") is None else "swa_window_size"
    return [config.count(key) if each else 0 for each in slides]


def moving_sights(config: Config) -> list[Sight]:
    """A layer whose type is sliding is causal in the block, and others are not, unless the config says."""
    return [
        Sight(window, config.get("is_causal", bool, config.get("causal", bool, slides)))
        for window, slides in zip(windows(config), _sliding_layers(config), strict=True)
    ]


def _sliding_layers(config: Config) -> list[bool]:
    layers = config.count("num_hidden_layers", most=MAX_LAYERS)
    kinds = config.get("layer_types", list, [FULL] * layers)
    if len(kinds) != layers or any(kind not in LAYER_TYPES for kind in kinds):
        raise config.refusal("has layer_types that do not describe its layers")
    return [kind == SLIDING for kind in kinds]


def slot_layout(config: Config, from_anchor: bool) -> str:
    """`from_anchor` is the format's default."""
    return NEXT_TOKEN if config.get("sample_from_anchor", bool, from_anchor) else FILL_IN


def softcap(config: Config) -> float:
    return max(config.get("final_logit_softcapping", float, 0.0), 0.0)


def heads(config: Config) -> DSparkHeads:
    if (kind := config.get("markov_head_type", str, "vanilla")) not in MARKOV_KINDS:
        raise config.unsupported(f"the Markov head {kind}")
    rank, has_confidence = config.count("markov_rank", least=0), config.flag("enable_confidence_head")
    return DSparkHeads(rank, kind, has_confidence, config.get("confidence_head_with_markov", bool, True))


def extras(config: Config) -> Extras:
    group, vocabulary = config.count("conv_group_size", 16), config.count("vocab_size")
    if config.count("hidden_size") % group:
        raise config.refusal("has a conv_group_size that does not divide its hidden_size")
    if config.count("draft_vocab_size", vocabulary) != vocabulary:
        raise config.unsupported("DFlash2 with a reduced vocabulary")
    reach, candidates = (
        config.count("conv_kernel_size", 2, most=16),
        config.count("selector_top_k", 16, most=min(256, vocabulary)),
    )
    return Extras(reach, group, config.count("selector_rank", 256), candidates)


def eagle(config: Config, taps: list[int] | None, drafts: int = 7) -> Eagle:
    flags = map(config.flag, ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output"))
    return Eagle(taps, [Sight(window) for window in windows(config)], drafts, *flags)


def outputs_of(layers: list[int]) -> list[int]:
    """Taps for ids that name a layer's output, not its input."""
    return [layer + 1 for layer in layers]
