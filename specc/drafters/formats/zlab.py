"""z-lab's DFlash: a Qwen3 config with a `dflash_config`. It borrows the target's embedding and head."""

from pathlib import Path

from specc.drafters.dflash import BlockOptions, DFlash
from specc.drafters.formats.checkpoint import MAX_LAYERS, Config, filled
from specc.drafters.protocol import Drafter


def read(config: Config, folder: Path) -> Drafter:
    config = Config(config.name, {**config.values, **config.get("dflash_config", dict)})
    for key in ("projector_type", "use_swa"):
        if config.values.get(key):
            raise config.unsupported(key)
    if "DFlash2DraftModel" in config.get("architectures", list, []):
        raise config.unsupported("DFlash2")
    if (folder / "mask_embedding.pt").exists():
        raise config.unsupported("mask_embedding.pt")
    sizes, layers = config.sizes(), config.count("num_hidden_layers", most=MAX_LAYERS)
    block = BlockOptions(
        size=config.count("block_size", least=2),
        mask_token=config.count("mask_token_id", least=0),
        masks=_masks(config, layers),
        embedding_scale=config.get("input_embedding_scale", float, 1.0),
        logit_scale=config.get("output_multiplier", float, 1.0),
        softcap=config.get("final_logit_softcapping", float, 0.0),
    )
    taps = [layer + 1 for layer in _tapped_layers(config, layers)]  # the ids name a layer's output
    drafter = filled(lambda: DFlash(sizes, taps, block), folder, config.name)
    drafter.target_layers = config.count("num_target_layers", 0, least=0) or None
    return drafter


def _masks(config: Config, layers: int) -> list[tuple[int, bool]]:
    kinds = config.get("layer_types", list, ["full_attention"] * layers)
    if len(kinds) != layers or any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
        raise config.refusal("has layer_types that do not describe its layers")
    windows = [config.count("sliding_window") if kind == "sliding_attention" else 0 for kind in kinds]
    return [(window, config.get("is_causal", bool, window > 0)) for window in windows]


def _tapped_layers(config: Config, layers: int) -> list[int]:
    if config.values.get("target_layer_ids") is not None:
        return config.numbers("target_layer_ids")
    depth = config.count("num_target_layers")
    return [round(1 + i * (depth - 4) / (layers - 1)) for i in range(layers)] if layers > 1 else [depth // 2]
