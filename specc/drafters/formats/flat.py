"""A plain Llama config: the original EAGLE-3, SpecForge's EAGLE-3 and P-EAGLE, and Amazon's P-EAGLE."""

from collections.abc import Container
from dataclasses import replace

from specc.drafters.eagle3 import Eagle, Eagle3
from specc.drafters.formats import common
from specc.drafters.formats.config import FULL, Config
from specc.drafters.peagle import UNSTATED, PEagle
from specc.drafters.protocol import Drafter

_TAPS = "eagle_aux_hidden_state_layer_ids"


def read(config: Config, stored: Container[str]) -> Drafter:
    # SpecForge's nested ids name a layer's output, and the top-level ones its input.
    taps = config.numbers(_TAPS) or common.outputs_of(config.part("eagle_config").numbers(_TAPS) or [])
    options = common.eagle(config, taps or None)
    if config.architecture == "PEagleDraftModel":
        return _specforge_peagle(config, stored, options)
    sizes, tables = (
        config.sizes(head_norms=config.values.get("model_type") == "qwen3"),
        common.tables(config, stored),
    )
    if "ptd_token_id" in config.values:
        # It trains the mask's embedding, so the target's table is no substitute.
        return PEagle(
            sizes, replace(tables, has_embedding=True), options, common.mask_token(config, "ptd_token_id")
        )
    if config.architecture == "LlamaForCausalLMEagle3":  # SpecForge gives `norm_output` a meaning of its own
        options = replace(
            options, feeds_back_normed=False, norm_before_head=config.get("norm_output", bool, True)
        )
    return Eagle3(sizes, tables, options)


def _specforge_peagle(config: Config, stored: Container[str], options: Eagle) -> PEagle:
    """It trains with no norms on heads and no RoPE scaling, whatever its config says."""
    theta = config.rope_parameters(FULL).get("rope_theta", config.values.get("rope_theta"))
    sizes = config.changed({"rope_theta": theta, "rope_scaling": None, "rope_parameters": None}).sizes(False)
    config = config.changed(config.part("dflash_config").values)
    mask_token = UNSTATED if config.values.get("mask_token_id") is None else common.mask_token(config)
    return PEagle(sizes, replace(common.tables(config, stored), has_embedding=True), options, mask_token)
