"""DSpine's settings, inside z-lab's format. Of the variants that they can describe, one is served."""

from dataclasses import replace

from specc.drafters.dflash import BlockConfig
from specc.drafters.dspine import BridgeConfig, DSpine
from specc.drafters.formats.config import Config
from specc.drafters.layers import Sizes
from specc.drafters.protocol import FILL_IN
from specc.drafters.tables import Tables

BRIDGE = "selected_prefix_code_bridge"
_REQUIRED = {
    "draft_block_causal": True,
    "selected_prefix_terminal": False,
    "selected_prefix_feature_writes": True,
    "selected_prefix_feature_write_mode": "independent",
}
_REFUSED = (
    "selected_prefix_feature_reliability",
    "selected_prefix_feature_next_token_rows",
    "conv_kernel_size",
)


def read(config: Config, sizes: Sizes, tables: Tables, block: BlockConfig) -> DSpine:
    refinement, second_pass = map(
        config.part, ("selected_prefix_last_write_refine", "code_bridge_second_pass")
    )
    layers = [number - 1 for number in config.required_numbers("selected_prefix_feature_layers")]
    departures = {
        **{
            f"another {key} than {value}": config.values.get(key) != value for key, value in _REQUIRED.items()
        },
        **{key: config.values.get(key) for key in _REFUSED},
        "another kind of refinement": refinement.get("kind", str, "exact_sender") != "exact_sender"
        or second_pass.get("mode", str, "serial_table") != "serial_table",
        "no message after its last layer": len(block.sights) - 1 not in layers,
        "a head of its own": tables.has_head,
        "sample_from_anchor": block.layout != FILL_IN,
    }
    if found := next((what for what, departs in departures.items() if departs), None):
        raise config.unsupported(f"DSpine with {found}")
    own = config.part(BRIDGE)
    bridge = BridgeConfig(
        code_size=own.count("code_size"),
        rank=own.count("rank"),
        epsilon=own.get("eps", float),
        layers=layers,
        candidates=refinement.changed(second_pass.values).count("head_topk", most=min(64, tables.vocabulary)),
        residual_rank=config.count("selected_prefix_terminal_residual_rank", 0, least=0),
    )
    sights = [sight._replace(causal=True) for sight in block.sights]
    return DSpine(sizes, tables, replace(block, sights=sights), bridge)
