"""A Qwen3 config with a `dflash_config`: z-lab's DFlash and DFlash2, SpecForge's DSpark, and DSpine."""

from collections.abc import Container

from specc.drafters.dflash import BlockConfig, DFlash
from specc.drafters.dflash2 import DFlash2
from specc.drafters.dspark import DSpark, DSparkHeads
from specc.drafters.formats import common, dspine
from specc.drafters.formats.config import Config
from specc.drafters.protocol import Drafter

ARCHITECTURES = ("", "DFlashDraftModel", "DFlash2DraftModel", "DSparkDraftModel", "DSpineDraftModel")


def read(config: Config, stored: Container[str]) -> Drafter:
    config = config.overlaid("dflash_config")
    is_dspark = config.architecture == "DSparkDraftModel" or config.values.get("projector_type") == "dspark"
    block = BlockConfig(
        size=config.count("block_size", 16, least=2),
        layout=common.slot_layout(config, from_anchor=is_dspark),
        mask_token=common.mask_token(config),
        taps=common.outputs_of(config.numbers("target_layer_ids") or _evenly_spaced(config)),
        sights=common.moving_sights(config),
        embedding_scale=config.get("input_embedding_scale", float, 1.0),
        logit_scale=config.get("output_multiplier", float, 1.0),
        softcap=common.softcap(config),
        has_mask_embedding="mask_embedding" in stored,
    )
    parts = config.sizes(head_norms=True), common.tables(config, stored), block
    if is_dspark:
        return DSpark(*parts, _heads(config))
    if config.architecture == "DSpineDraftModel" or dspine.BRIDGE in config.values:
        return dspine.read(config, *parts)
    if config.architecture == "DFlash2DraftModel":
        return DFlash2(*parts, common.extras(config))
    return DFlash(*parts)


def _heads(config: Config) -> DSparkHeads:
    """SpecForge has defaults of its own."""
    defaults = {
        "markov_rank": 0,
        "enable_confidence_head": config.get("confidence_head_alpha", float, 0.0) > 0,
        "confidence_head_with_markov": False,
    }
    return common.heads(Config(config.name, defaults | dict(config.values)))


def _evenly_spaced(config: Config) -> list[int]:
    depth, count = config.count("num_target_layers"), len(common.windows(config))
    return [round(1 + i * (depth - 4) / (count - 1)) for i in range(count)] if count > 1 else [depth // 2]
