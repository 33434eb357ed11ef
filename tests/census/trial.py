"""Compiles one instance, and compares it with the untouched model."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from kit import logits_through, tokens
from transformers.models.auto import modeling_auto as auto

import specc

_SAVED_TYPES = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
_PROMPT, _GENERATED, _CHUNKS = 120, 30, (70, 1, 1, 78)
_TOLERANCE = 5e-3  # on any logit, as a share of their standard deviation


@torch.no_grad()
def reference_logits(source, text):
    return source(input_ids=torch.tensor([text]), use_cache=False).logits[0].float().numpy()


def difference(source, **options):
    """What is wrong with the model compiled from a saved copy of `source`, or None."""
    with TemporaryDirectory() as folder:
        source.save_pretrained(saved := Path(folder) / "saved")
        given = saved if source.config.model_type in _SAVED_TYPES else source
        with specc.compile(given, output=Path(folder) / "artifact", **options) as model:
            prompt = tokens(_PROMPT)
            text = prompt + model.generate(prompt, max_tokens=_GENERATED, ignore_eos=True).token_ids
            found = logits_through(model, text, _CHUNKS)
    expected = reference_logits(source, text)
    counted = expected > -1e30  # a model may rule tokens out
    allowed = _TOLERANCE * expected[counted].std()
    errors = np.abs(np.where(counted, found, found > -1e30) - np.where(counted, expected, 0)).max(1)
    if not (errors <= allowed).all():
        return f"logits differ by up to {errors.max():.2g}, from position {(errors <= allowed).argmin()} on"
    for position in range(_PROMPT, len(text)):
        if expected[position - 1, text[position]] < expected[position - 1].max() - allowed / 100:  # not a tie
            return f"the greedy id at position {position} differs"
    return None
