"""Gemma 4's assistants, which transformers itself defines."""

from pathlib import Path
from typing import Any

import torch

from specc.drafters.assistant import Assistant
from specc.drafters.formats.config import Config
from specc.frontend.sources.architecture import resolve_architecture
from specc.frontend.sources.messages import quiet_libraries, refusal
from specc.frontend.sources.pretrained import build_pretrained
from specc.frontend.sources.quantized import join_quantized
from specc.frontend.sources.stand_ins import stand_in
from specc.frontend.sources.tensors import read_tensors


def is_assistant(config: Config) -> bool:
    return "backbone_hidden_size" in config.values


def read_assistant(config: Config, folder: Path) -> Assistant:
    subject = f"the drafter {config.name}"
    with quiet_libraries():
        model = build_pretrained(
            dict(config.values), join_quantized(read_tensors(folder), folder, subject), subject
        )
    if (clusters := model.masked_embedding) is not None:
        is_ordering = torch.equal(
            clusters.token_ordering.long().sort().values, torch.arange(model.vocab_size)
        )
        if not is_ordering or model.vocab_size % clusters.num_centroids:
            raise refusal(
                subject,
                "has a token_ordering that does not share the vocabulary among its clusters",
                "download it again",
            )
    return Assistant(model, config.name)


def stand_in_assistant(config: Config) -> Assistant:
    model: Any = stand_in(*resolve_architecture(dict(config.values), config.name))
    if model.masked_embedding is not None:
        model.masked_embedding.token_ordering = torch.arange(model.vocab_size)
    return Assistant(model, config.name)
