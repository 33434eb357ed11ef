"""DeepSpec's DSpark, DFlash and EAGLE-3. Its blocks predict the next token, DFlash's too."""

from collections.abc import Container

from specc.drafters.dflash import BlockConfig, DFlash
from specc.drafters.dspark import DSpark
from specc.drafters.eagle3 import Eagle3
from specc.drafters.formats import common
from specc.drafters.formats.config import Config
from specc.drafters.protocol import NEXT_TOKEN, Drafter


def read(config: Config, stored: Container[str]) -> Drafter:
    taps = common.outputs_of(config.required_numbers("target_layer_ids"))
    parts = config.sizes(head_norms=True), common.tables(config, stored)
    if config.architecture == "Qwen3Eagle3Model":
        return Eagle3(*parts, common.eagle(config, taps, config.count("ttt_length", 7)))
    size, heads = config.count("block_size"), common.heads(config)
    block = BlockConfig(size, NEXT_TOKEN, common.mask_token(config), taps, common.moving_sights(config))
    return DSpark(*parts, block, heads) if heads.rank or heads.has_confidence else DFlash(*parts, block)
