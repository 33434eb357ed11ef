"""Models whose publisher quantized them: the artifact holds those very codes."""

import pytest
import torch
from kit import VOCABULARY, tiny, tokens
from prequantized import BYTES, GROUPS, NIBBLES, random_matrix, with_weights
from random_drafters import drafter_of
from tiers import beyond_ci

import specc
from specc.cli.inspect import summary_fields
from specc.compiler import pipeline
from specc.compiler.compilation import Compilation
from specc.compiler.formats import matrices_in
from specc.compiler.settings import Settings
from specc.ir import ops
from specc.ir.graph import arguments, calls, type_of
from specc.ir.lazy import lazy, read
from specc.runtime.errors import SpeccError

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
PROMPT = tokens(5)


def dense():
    """Queries and keys agree in format. Gate and up are one tensor, and do not."""

    def replacement(name, values):
        rows, width = values.shape
        if "qkv" in name:
            parts = [random_matrix(NIBBLES, 64, width), random_matrix(NIBBLES, 32, width)]
            return torch.cat([*parts, random_matrix(BYTES, 32, width)])
        if "gate_up" in name:
            return torch.cat([random_matrix(each, rows // 2, width) for each in (NIBBLES, BYTES)])
        if "o_proj" in name:
            return lazy(values.bfloat16()).float()
        return random_matrix(GROUPS, rows, width, reordered=True)

    return with_weights(tiny("Phi3", tie_word_embeddings=True, **SIZES), replacement)


def experts():
    """Gate and up are interleaved, transposed and padded, and each expert has its own column order."""

    def replacement(name, values):
        if name.endswith("gate_up_proj"):
            count, width, outputs = values.shape
            gates = torch.stack([random_matrix(GROUPS, outputs // 2, width, True) for _ in range(count)])
            ups = random_matrix(BYTES, count * outputs // 2, width).view(count, -1, width)
            return torch.stack([gates, ups], 2).flatten(1, 2).mT
        if name.endswith("down_proj"):
            return torch.stack([random_matrix(GROUPS, *each.T.shape, True) for each in values]).mT
        return None if "router" in name or "bias" in name else random_matrix(BYTES, *values.shape)

    sizes = SIZES | {
        "intermediate_size": 48,
        "head_dim": 16,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    }
    return with_weights(tiny("GptOss", **sizes), replacement)


def latent():
    sizes = {"kv_lora_rank": 32, "q_lora_rank": None, "qk_nope_head_dim": 32, "qk_rope_head_dim": 8}
    sizes |= {"v_head_dim": 24, "num_key_value_heads": 4, "first_k_dense_replace": 1}
    model = tiny("DeepseekV3", **SIZES | sizes)
    return with_weights(model, lambda name, values: random_matrix(GROUPS, *values.shape, "kv_b" in name))


def program_of(model, draft="ngram", **options):
    return pipeline.build_program(model, draft, Settings(max_draft_tokens=1, context=64, **options))


def dtypes_of(program):
    return {each.dtype for graph in program.entries.values() for each in matrices_in(graph)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "backend", "floats"),
    [
        (dense, "torch", {"bfloat16"}),
        (experts, "torch", {"float32"}),
        pytest.param(dense, "tvm", {"bfloat16"}, marks=beyond_ci),
        pytest.param(experts, "tvm", {"float32"}, marks=beyond_ci),
        pytest.param(latent, "tvm", {"float32"}, marks=beyond_ci),
    ],
)
def test_the_artifact_has_the_sources_values_bit_for_bit(make, backend, floats, tmp_path):
    model, settings = make(), Settings(backend=backend, max_draft_tokens=2, context=64)
    job = pipeline.run(Compilation(model, "ngram", settings, tmp_path))
    stored = job.lowered.weights.reader(tmp_path)
    assert {each for each in dtypes_of(job.program) if "float" in each} == floats
    assert job.target.site.dtype == "float16"  # of the KV cache
    kept = [read(stored(each)) for each in job.program.weights().values() if each.codes()]
    found = {row.sort().values.numpy().tobytes() for each in kept for row in each}
    for name, parameter in model.named_parameters():
        if type(parameter) is not torch.nn.Parameter and not {"o_proj", "kv_b_proj"} & {*name.split(".")}:
            rows = read(parameter.detach())
            rows = rows.mT.flatten(0, 1) if rows.ndim == 3 else rows
            assert {row.sort().values.numpy().tobytes() for row in rows} <= found, name
    for weight in job.program.weights().values():
        assert read(stored(weight)).equal(weight.exact())
    with specc.load(tmp_path) as compiled:
        summary = dict(summary_fields(compiled.artifact))
        assert "parameters as stored (" in summary["Target"] and "% int4 in groups of 32" in summary["Target"]
        assert summary.get("  note", "")[:8] == ("1 of its" if make is latent else "")
        assert (
            compiled.generate(PROMPT, max_tokens=6).token_ids
            == compiled.generate(PROMPT, max_tokens=6, draft_tokens=0).token_ids
        )


def test_rows_that_agree_are_merged_and_a_gate_may_differ_from_its_partner():
    program = program_of(dense())
    graph = program.entries["plain"]
    found = [
        [(type_of(x).capacity, type_of(x).dtype) for x in arguments(node)[1]]
        for node in calls(graph, ops.linear)
    ]
    assert [(96, NIBBLES.name)] in found and [(32, BYTES.name)] in found
    assert [(96, NIBBLES.name), (96, BYTES.name)] in found
    assert sum(each.type.capacity == VOCABULARY for each in program.weights().values()) == 1  # tied


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int8"}, "already quantized, and int8 would round it twice"),
        ({"device": "cuda", "backend": "tvm"}, "TVM has no GPU kernels for the quantized weights"),
    ],
)
def test_what_would_not_keep_the_codes_is_refused(options, message):
    with pytest.raises(SpeccError, match=message):
        program_of(dense(), **options)


@pytest.mark.slow
@beyond_ci
def test_a_float_precision_widens_the_target_and_a_drafter_may_be_quantized_again():
    drafter = with_weights(tiny(**SIZES), lambda _, values: random_matrix(BYTES, *values.shape))
    assert dtypes_of(program_of(dense(), drafter, weights="f32")) == {"float32", BYTES.name}
    assert "int4" in dtypes_of(program_of(dense(), drafter, draft_weights="int4"))


@pytest.mark.slow
def test_a_drafter_shares_a_quantized_head_unless_a_copy_is_asked_for(monkeypatch):
    monkeypatch.setattr("specc.compiler.defaults._LEAST_QUANTIZED_DRAFTER", 0)

    def heads(scheme, reordered=False, **options):
        target = tiny(tie_word_embeddings=True, num_hidden_layers=1)
        with_weights(target, lambda _, values: random_matrix(scheme, *values.shape, reordered))
        weights = program_of(target, drafter_of("dflash"), **options).weights().values()
        return sorted(each.dtype for each in weights if each.type.capacity == VOCABULARY)

    assert heads(BYTES, reordered=True) == [BYTES.name]
    assert heads(BYTES, draft_head="int4") == ["int4", BYTES.name]
