"""DeepSpec's DSpark, DFlash and EAGLE-3. Its blocks predict the next token, DFlash's too."""

from collections.abc import Container
from dataclasses import replace

from specc.drafters.dflash import BlockConfig, DFlash
from specc.drafters.dspark import DSpark
from specc.drafters.eagle3 import Eagle3
from specc.drafters.formats import common
from specc.drafters.formats.config import Config
from specc.drafters.layers import Sizes
from specc.drafters.protocol import Drafter

ARCHITECTURES = ("Qwen3DSparkModel", "Qwen3Eagle3Model", "Gemma4DSparkModel", "Gemma4Eagle3Model")


def read(config: Config, stored: Container[str]) -> Drafter:
    taps = common.outputs_of(config.required_numbers("target_layer_ids"))
    if config.architecture.startswith("Gemma4"):
        sizes = _gemma_sizes(config)
        scale, cap = sizes.hidden**0.5, common.softcap(config)
    else:
        sizes, scale, cap = config.sizes(head_norms=True), 1.0, 0.0
    parts = sizes, common.tables(config, stored)
    if config.architecture.endswith("Eagle3Model"):
        options = common.eagle(config, taps, config.count("ttt_length", 7))
        return Eagle3(*parts, replace(options, embedding_scale=scale, softcap=cap))
    size, layout, heads = config.count("block_size"), common.slot_layout(config, True), common.heads(config)
    sights = common.moving_sights(config)
    block = BlockConfig(size, layout, common.mask_token(config), taps, sights, scale, softcap=cap)
    return DSpark(*parts, block, heads) if heads.rank or heads.has_confidence else DFlash(*parts, block)


def _gemma_sizes(config: Config) -> Sizes:
    """The config is a copy of the target's, and every layer is like the target's global ones."""
    is_shared = config.flag("attention_k_eq_v")
    kv_heads = config.count("num_global_key_value_heads" if is_shared else "num_key_value_heads")
    sizes = config.changed(
        {
            "head_dim": config.count("global_head_dim"),
            "num_key_value_heads": kv_heads,
            "hidden_act": config.get("hidden_activation", str),
        }
    ).sizes(head_norms=True)
    style = replace(
        sizes.style, unscaled_scores=True, value_norm=True, keys_as_values=is_shared, sandwich_norms=True
    )
    return replace(sizes, style=style)
