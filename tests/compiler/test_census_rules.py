"""One of the census's instances for each rule that real architectures need. `make census` runs them all."""

import pytest
import torch
from census.instances import tiny_instance, tiny_multimodal
from census.trial import difference
from tiers import beyond_ci

import specc


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("deepseek_v32", "tvm"),  # groups of experts, slices that are assigned to, and an indexer
        ("qwen4_moe_text", "torch"),  # hyper-connections, hashed n-grams, and an indexer over groups of keys
        pytest.param("qwen4_moe_text", "tvm", marks=beyond_ci),
        pytest.param("gpt_oss", "tvm", marks=beyond_ci),  # transposed experts with biases
    ],
)
def test_an_instance_equals_the_untouched_model(name, backend):
    assert difference(tiny_instance(name), backend=backend) is None


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("muse_glimmer", marks=pytest.mark.slow),
        *(
            pytest.param(each, marks=beyond_ci)
            for each in (
                "mistral3",
                "qwen2_5_vl",
                "qwen3_vl",
                "qwen3_vl_moe",
                "kimi_k25",
                "gemma4",
                "qwen3_5",
                "glm5_next",
            )
        ),
    ],
)
def test_the_text_model_of_a_saved_multimodal_checkpoint(name):
    assert difference(tiny_multimodal(name), backend="torch") is None


@pytest.mark.slow
def test_a_context_in_which_attention_is_sparse_is_refused():
    source = tiny_instance(
        "deepseek_v32", index_topk=50, num_hidden_layers=1, layer_types=None, mlp_layer_types=None
    )
    with pytest.raises(specc.SpeccError, match=r"sparse attention.*at most 49"):
        specc.compile(source, backend="torch", context=60)


@pytest.mark.slow
def test_the_census_notices_a_difference_late_in_the_text():
    source = tiny_instance("llama")
    late = (torch.arange(150) >= 140)[:, None]
    source.lm_head.register_forward_hook(lambda *given: given[-1] + 0.05 * late)  # which is not saved
    assert difference(source, backend="torch").endswith("from position 140 on")
