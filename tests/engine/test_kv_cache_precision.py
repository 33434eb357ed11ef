"""`--kv-cache`."""

import numpy as np
import pytest
from census.instances import tiny_instance
from kit import logits_through, tiny, tokens
from tiers import in_tiers

import specc
from specc.compiler.settings import Settings
from specc.runtime.errors import SpeccError

SOURCES = {
    "windows": lambda: tiny("Qwen2", use_sliding_window=True, sliding_window=20, max_window_layers=1),
    "hybrid": lambda: tiny_instance("qwen3_5_text"),
}
OPTIONS = {"context": 400, "max_batch_tokens": 64, "max_sequences": 2, "max_draft_tokens": 5}


@pytest.mark.usefixtures("no_probe")
@pytest.mark.parametrize("name", in_tiers(SOURCES, quick=[], slow=["windows"]))
def test_an_int8_cache_gives_the_same_bits_with_drafts_and_cached_prefixes(name):
    prompt, options = tokens(6) * 41, {"max_tokens": 30, "top_logprobs": 2, "logit_bias": {3: 30.0, 5: 30.0}}
    options |= {"temperature": 1.5, "seed": 0}
    with specc.compile(SOURCES[name](), kv_cache="int8", **OPTIONS) as model:
        cold, plain, warm = (model.generate(prompt, draft_tokens=x, **options) for x in (5, 0, 5))
        assert model.artifact.metadata.options.kv_cache == "int8"
    assert cold.logprobs == plain.logprobs == warm.logprobs
    assert len(cold.stats.rounds) < len(plain.stats.rounds) and warm.stats.cached_tokens > 0


@pytest.mark.slow
def test_fewer_bits_move_the_logits_further():
    source, logits = tiny(num_hidden_layers=1), []
    for precision in ("float", "int16", "int8"):
        with specc.compile(source, backend="torch", kv_cache=precision) as model:
            logits.append(logits_through(model, tokens(20), [20]))
    fine, coarse = (np.abs(each - logits[0]).max() / logits[0].std() for each in logits[1:])
    assert 0 < 10 * fine < coarse < 0.2


def test_a_gpu_refuses_it():
    with pytest.raises(SpeccError, match="KV cache in int8; leave --kv-cache out"):
        Settings(device="cuda", kv_cache="int8")
