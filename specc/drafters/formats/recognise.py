"""Tells the formats apart by their configs. A near relative of one is refused, never loaded as it."""

from collections.abc import Callable, Container

import torch

from specc.drafters.formats import deepspec, flat, speculators, zlab
from specc.drafters.formats.config import Config
from specc.drafters.protocol import Drafter

Reader = Callable[[Config, Container[str]], Drafter]
_DRAFTER_ENDINGS = ("DraftModel", "DSparkModel", "Eagle3Model", "Eagle3", "Speculator")


def reader_for(config: Config) -> Reader | None:
    """None for an ordinary language model."""
    reader, architecture = _reader(config), config.architecture
    if reader is None and architecture.endswith(_DRAFTER_ENDINGS):
        raise config.unsupported(f"the architecture {architecture} in this format")
    projector = config.values.get("projector_type") or config.part("dflash_config").values.get(
        "projector_type"
    )
    if reader is not None and projector and (reader, projector) != (zlab.read, "dspark"):
        raise config.unsupported(f"projector_type {projector}")
    return reader


def _reader(config: Config) -> Reader | None:
    values, architecture = config.values, config.architecture
    if "speculators_model_type" in values:
        if (algorithm := config.get("speculators_model_type", str)) not in speculators.ALGORITHMS:
            raise config.unsupported(f"the algorithm {algorithm}")
        return speculators.read
    if "dflash_config" in values and architecture in zlab.ARCHITECTURES:
        return zlab.read
    if architecture in deepspec.ARCHITECTURES:
        return deepspec.read
    if architecture == "PEagleDraftModel":
        return flat.read
    if values.keys() & {"ptd_token_id", "draft_vocab_size", "dflash_config"}:
        if architecture in ("", "LlamaForCausalLM", "LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM"):
            return flat.read
        raise config.unsupported(f"the architecture {architecture} in this format")
    return None


def named_target(config: Config) -> str | None:
    verifier = config.part("speculators_config").part("verifier")
    return verifier.get("name_or_path", str, "") or config.get("target_model_name_or_path", str, "") or None


def skeleton(reader: Reader, config: Config, stored: Container[str]) -> Drafter:
    """A drafter with no values yet, for a checkpoint that has tensors of these names."""
    with torch.device("meta"):
        drafter = reader(config, stored).eval()
    drafter.name, drafter.target_name = config.name, named_target(config)
    drafter.target_layers = config.count("num_target_layers", 0, least=0) or None
    return drafter
