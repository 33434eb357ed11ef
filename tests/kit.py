"""Tiny models, and ways to drive an artifact one round at a time."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from specc.runtime.engine.request import Request
from specc.runtime.engine.rounds import Block

VOCABULARY = 101
SHARED = Path(os.environ.get("SPECC_SHARED", Path(__file__).parents[2] / "shared"))
FIXTURES = SHARED / "drafters" / "fixtures"
needs_fixtures = pytest.mark.skipif(not FIXTURES.is_dir(), reason="the drafter fixtures are not here")


def tiny(family="Llama", seed=0, **overrides):
    """Random weights, large enough that attention and positions decide the output."""
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 160,
        "initializer_range": 0.2,
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    if family != "GPT2":
        sizes |= {"intermediate_size": 72, "num_key_value_heads": 2}
    torch.manual_seed(seed)
    config = getattr(transformers, f"{family}Config")(**sizes | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    return model


def tokens(count, seed=0, vocabulary=VOCABULARY):
    return np.random.default_rng(seed).integers(vocabulary, size=count).tolist()


@torch.no_grad()
def greedy(module, prompt, count):
    """For a module with no cache."""
    text = list(prompt)
    for _ in range(count):
        text.append(int(module(torch.tensor([text]))[0, -1].argmax()))
    return text[len(prompt) :]


def generated(model, prompt, count):
    ids = torch.tensor([prompt])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    return output[0, len(prompt) :].tolist()


def rounds_of(model):
    model._engine.state.forget_prefixes()  # tests write on whichever pages they like
    return model._engine.rounds


def block(text, start, stop, pages, **options):
    """Rows `start:stop` of a text, all scored unless told otherwise."""
    options = {
        "request": Request(list(text), max_tokens=1000, top_logprobs=0),
        "scored": stop - start,
    } | options
    return Block(pages=pages, start=start, tokens=text[start:stop], **options)


def logits_through(model, text, chunks, pages=(0, 1, 2, 3, 4)):
    rounds, start, parts = rounds_of(model), 0, []
    for size in chunks:
        rounds.run([block(text, start, start + size, pages)])
        parts.append(rounds.memory.live("logits").copy())
        start += size
    return np.concatenate(parts)


def mask(allowed):
    return np.packbits(allowed, bitorder="little")


def drafted(result):
    return [each.drafted for each in result.stats.rounds]
