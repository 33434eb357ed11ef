"""z-lab's DFlash and DFlash2: a Qwen3 config with a `dflash_config`."""

from collections.abc import Container

from specc.drafters.dflash import BlockConfig, DFlash
from specc.drafters.dflash2 import DFlash2
from specc.drafters.formats import common
from specc.drafters.formats.config import Config
from specc.drafters.protocol import FILL_IN, Drafter


def read(config: Config, stored: Container[str]) -> Drafter:
    config = config.overlaid("dflash_config")
    block = BlockConfig(
        size=config.count("block_size", 16, least=2),
        layout=FILL_IN,
        mask_token=common.mask_token(config),
        taps=common.outputs_of(config.numbers("target_layer_ids") or _evenly_spaced(config)),
        sights=common.moving_sights(config),
        embedding_scale=config.get("input_embedding_scale", float, 1.0),
        logit_scale=config.get("output_multiplier", float, 1.0),
        softcap=max(config.get("final_logit_softcapping", float, 0.0), 0.0),
    )
    parts = config.sizes(head_norms=True), common.tables(config, stored), block
    return (
        DFlash2(*parts, common.extras(config))
        if config.architecture == "DFlash2DraftModel"
        else DFlash(*parts)
    )


def _evenly_spaced(config: Config) -> list[int]:
    depth, count = config.count("num_target_layers"), len(common.windows(config))
    return [round(1 + i * (depth - 4) / (count - 1)) for i in range(count)] if count > 1 else [depth // 2]
