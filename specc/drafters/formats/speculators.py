"""The format of the `speculators` package. Its tap ids name a layer's input."""

from collections.abc import Container
from dataclasses import replace

from specc.drafters.dflash import BlockConfig, DFlash
from specc.drafters.dflash2 import DFlash2
from specc.drafters.dspark import DSpark
from specc.drafters.eagle3 import Eagle3
from specc.drafters.formats import common
from specc.drafters.formats.config import SLIDING, Config
from specc.drafters.layers import Sight
from specc.drafters.peagle import PEagle
from specc.drafters.protocol import Drafter
from specc.drafters.xpress import XPress

ALGORITHMS = ("dflash", "dflash2", "dspark", "eagle3", "peagle", "xpress")


def read(config: Config, stored: Container[str]) -> Drafter:
    algorithm, config = config.get("speculators_model_type", str), config.overlaid("transformer_layer_config")
    config = config.changed(_one_rope(config))
    proposal = config.part("speculators_config").part("proposal_methods")
    suggested, tables = proposal.count("speculative_tokens", 0, least=0), common.tables(config, stored)
    if algorithm in ("eagle3", "peagle"):
        sizes = config.sizes(head_norms=config.values.get("model_type") == "qwen3")
        options = common.eagle(config, config.numbers("eagle_aux_hidden_state_layer_ids"), suggested or 7)
        if algorithm == "eagle3":
            return Eagle3(sizes, tables, options)
        if config.get("embed_requires_grad", bool, True):  # then the target's table is no substitute
            tables = replace(tables, has_embedding=True)
        return PEagle(sizes, tables, options, common.mask_token(config))

    size = config.count("block_size", least=2)
    # Where the config is silent, the number of drafts that it suggests gives the layout away.
    layout = common.slot_layout(
        config, suggested == size or (algorithm == "dspark" and suggested != size - 1)
    )
    is_causal = not config.get("sliding_window_non_causal", bool, algorithm == "dflash2")
    sights = [Sight(window, is_causal and window > 0, anchored=True) for window in common.windows(config)]
    taps = config.required_numbers("aux_hidden_state_layer_ids")
    block = BlockConfig(size, layout, common.mask_token(config), taps, sights)
    parts = config.sizes(head_norms=True), tables, block
    if algorithm == "dspark":
        return DSpark(*parts, common.heads(config))
    if algorithm == "xpress":
        return XPress(*parts, config.count("xpress_rank", 256), config.count("xpress_mlp_ratio", 2))
    return DFlash2(*parts, common.extras(config)) if algorithm == "dflash2" else DFlash(*parts)


def _one_rope(config: Config) -> dict[str, object]:
    """Given one for each type of layer, it trains every layer with the sliding type's."""
    sliding = config.get("rope_parameters", dict, {}).get(SLIDING)
    return {} if sliding is None else {"rope_parameters": sliding}
