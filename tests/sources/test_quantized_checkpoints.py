"""`torch.equal` on finite values compares every bit but the sign of zero."""

import json

import pytest
import torch
from kit import SHARED
from quantized_kit import FORMATS, FP8, block_fp8, is_projection, quantize_folder, quantized_tensors, words
from safetensors.torch import load_file, save_file
from source_kit import assert_refused, edit_json, tiny_model

from specc.frontend.sources.load import load_source
from specc.frontend.sources.quantized import declared_in, join_quantized, read_declared
from specc.ir.lazy import LazyTensor, read
from specc.ir.schemes import scheme_of

SIZES = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32, "num_hidden_layers": 1}
UP = "model.layers.0.mlp.up_proj."


def joined(folder, settings, stored):
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    return join_quantized(stored, folder, "tiny")


def one_matrix(name, *shape):
    return quantized_tensors({"a.weight": torch.empty(shape)}, name, lambda *_: True)


@pytest.mark.parametrize("name", FORMATS)
def test_a_matrix_has_the_values_of_its_library(tmp_path, name):
    stored, twin = one_matrix(name, 96, 160)
    ((key, weight),) = joined(tmp_path, FORMATS[name][0], stored).items()
    for rows in (slice(None), slice(37, 38), slice(29, 70)):
        assert torch.equal(read(weight[rows]), twin[key][rows])
    scheme = weight.slices[0].encoding.scheme
    assert scheme_of(scheme.name) == scheme


def test_a_gptq_zero_point_of_0_borrows_from_its_neighbour(tmp_path):
    second = one_matrix("gptq4-v2", 32, 32)[0] | {"a.qzeros": words(1, 4) & ~0xF0}
    first = second | {"a.qzeros": second["a.qzeros"] - 0x11111111}
    expected = read(joined(tmp_path, FORMATS["gptq4-v2"][0], second)["a.weight"])
    assert torch.equal(read(joined(tmp_path, FORMATS["gptq4"][0], first)["a.weight"]), expected)


def test_a_layer_may_have_bits_of_its_own(tmp_path):
    stored, twin = one_matrix("gptq8", 32, 64)
    settings = FORMATS["gptq4"][0] | {"dynamic": {"+:a": {"bits": 8}, "-:b": {}}}
    assert torch.equal(read(joined(tmp_path, settings, stored)["a.weight"]), twin["a.weight"])


def test_modelopt_gives_the_scales_of_blocks_four_axes(tmp_path):
    stored, values = block_fp8(256, 384, (128, 128))
    stored = {"a.weight": stored["weight"], "a.weight_scale": stored["weight_scale_inv"][:, None, :, None]}
    assert torch.equal(read(joined(tmp_path, {"quant_algo": "fp8_pb_wo"}, stored)["a.weight"]), values)


def test_stacked_experts_may_be_transposed(tmp_path):
    stored, twin = one_matrix("modelopt-nvfp4", 3, 32, 64)
    stored = {key: each.mT if each.ndim == 3 else each for key, each in stored.items()}
    weight = joined(tmp_path, FORMATS["modelopt-nvfp4"][0], stored)["a.weight"]
    assert torch.equal(read(weight), twin["a.weight"].mT)


def saved(folder, family="llama", original=True, **sizes):
    tiny_model(family, **SIZES | sizes).save_pretrained(folder / "model", save_original_format=original)
    return folder / "model"


def assert_same_weights(folder, twin):
    ours, theirs = (load_source(each).model.state_dict() for each in (folder, twin))
    assert ours.keys() == theirs.keys()
    for key, weight in ours.items():
        assert weight.dtype == torch.float32 and torch.equal(read(weight), read(theirs[key]))
        assert isinstance(weight, LazyTensor) or not is_projection(key, weight)


EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@pytest.mark.parametrize(
    ("name", "family", "options"),
    [
        ("gptq4-act-order", "qwen2", {"vocab_size": 4096}),  # most of it is bfloat16
        ("awq", "qwen3_moe", EXPERTS),
        ("fp8-block", "qwen3_moe", EXPERTS | {"original": False}),
        ("modelopt-mixed", "qwen3_moe", EXPERTS | {"original": False}),
        ("mxfp4", "gpt_oss", {"num_local_experts": 3, "num_experts_per_tok": 2}),
    ],
)
def test_a_model_has_the_weights_of_its_twin_and_reads_none(tmp_path, name, family, options):
    folder = saved(tmp_path, family, **options)
    chosen = (lambda key, tensor: tensor.ndim == 3) if name == "mxfp4" else is_projection
    assert_same_weights(folder, quantize_folder(folder, name, chosen))


def test_a_multimodal_checkpoint_may_declare_it_for_its_text_alone(tmp_path):
    import transformers

    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = tiny_model("gemma3_text", **SIZES).config.to_dict()
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(folder := tmp_path / "model")
    twin = quantize_folder(
        folder, "ct-packed4", lambda key, x: x.ndim == 2 and is_projection(key, x) and key.endswith(".weight")
    )
    values = json.loads((folder / "config.json").read_text())
    values["text_config"]["quantization_config"] = values.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(values))
    ours, theirs = (load_source(each).model.state_dict() for each in (folder, twin))
    assert all(torch.equal(read(ours[key]), read(each)) for key, each in theirs.items())


def edit_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors")
    for key, change in changes.items():
        tensors[key] = change(tensors.get(key))
    (folder / "model.safetensors").unlink()
    save_file(
        {key: x.contiguous() for key, x in tensors.items() if x is not None}, folder / "model.safetensors"
    )


def test_modelopt_has_a_file_of_its_own_and_only_its_weights_are_used(tmp_path):
    twin = quantize_folder(folder := saved(tmp_path), "modelopt-fp8")
    edit_json(folder / "config.json", quantization_config=None)
    settings = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    edit_tensors(folder, {"model.layers.0.self_attn.k_proj.k_scale": lambda _: torch.ones(())})
    assert_same_weights(folder, twin)
    assert "not its quantization of activations or the KV cache" in load_source(folder).note
    assert load_source(twin).note is None


def test_the_empty_biases_that_autogptq_adds_are_ignored(tmp_path):
    twin = quantize_folder(folder := saved(tmp_path), "gptq4")
    edit_tensors(folder, {UP + "bias": lambda _: torch.zeros(96)})
    assert_same_weights(folder, twin)
    edit_tensors(folder, {UP + "bias": lambda _: torch.ones(96)})
    assert_refused(folder, "no use for .*up_proj.bias")


@pytest.mark.parametrize(
    ("name", "end", "change", "says"),
    [
        ("fp8-block", "weight_scale_inv", None, "without its scales"),
        ("fp8-block", "weight_scale_inv", lambda x: x[1:], "2 x 2 scales, which fit none"),
        ("fp8-block", "weight_scale_inv", lambda x: x.int(), "scales in int32"),
        ("fp8-block", "weight", lambda x: x.view(torch.float8_e5m2), "codes in float8_e5m2"),
        ("fp8-block", "weight", lambda x: x.flatten(), "no matrix"),
        ("modelopt-nvfp4", "weight_scale_2", None, "without its scale for the whole tensor"),
        ("modelopt-nvfp4", "weight_scale_2", lambda x: x.repeat(2), "2 numbers"),
        ("modelopt-nvfp4", "weight_scale", lambda x: x.view(torch.uint8), "fit none"),
        ("ct-fp8-tensor", "weight_zero_point", lambda _: torch.ones(1).to(FP8), "its codes are floats"),
        ("ct-packed4", "weight_shape", lambda x: x * 10**9, "against its config's bits"),
        ("ct-packed4", "weight", lambda _: torch.zeros(96, 64), "another of the same name"),
        ("ct-packed4-zeros", "weight_zero_point", None, "without its zero points"),
        ("ct-packed4-zeros", "weight_zero_point", lambda x: x[1:], "zero points in the shape"),
        ("awq", "qzeros", lambda x: x[1:], "zero points in the shape"),
        ("gptq4", "qzeros", lambda x: x[:, 1:], "against its config's bits"),
        ("gptq4", "qweight", lambda x: x[4:], "fit none"),
        ("gptq4", "g_idx", lambda x: x[1:], "g_idx in the shape"),
        ("gptq4", "g_idx", lambda x: x * 0, "g_idx does not share"),
        ("gptq4", "g_idx", lambda x: x + 1, "g_idx does not share"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(tmp_path, name, end, change, says):
    stored, key = one_matrix(name, 96, 64)[0], f"a.{end}"
    old = stored.pop(key, None)
    stored |= {key: change(old)} if change else {}
    assert_refused(stored, f"a.weight .*{says}", call=lambda each: joined(tmp_path, FORMATS[name][0], each))


def test_a_scale_beside_unquantized_values_is_refused(tmp_path):
    quantize_folder(folder := saved(tmp_path), "fp8-block")
    edit_tensors(folder, {UP + "weight": lambda x: x.bfloat16()})
    assert_refused(folder, "no use for .*up_proj.weight_scale_inv")


ONLINE = {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("name", "changes", "says"),
    [
        ("awq", {"version": "gemv"}, "version gemv"),
        ("awq", {"group_size": 8}, "group size 8"),
        ("awq", {"group_size": "wide"}, "invalid quantization_config"),
        ("gptq4", {"checkpoint_format": "marlin"}, "format marlin"),
        ("gptq4", {"bits": 5}, "bit count 5"),
        ("gptq4", {"rotation": "hadamard"}, "rotation hadamard"),
        ("modelopt-fp8", {"quant_algo": "NVFP4_AWQ"}, "algorithm NVFP4_AWQ"),
        ("ct-int8", {"format": "marlin-24"}, "format marlin-24"),
        ("ct-int8", {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        ("ct-int8", {"transform_config": ONLINE}, "transform of the input"),
        ("ct-int8", {"config_groups": {"0": {"weights": {"type": "float", "num_bits": 6}}}}, "type float6"),
        ("ct-int8", {"config_groups": [1]}, "invalid quantization_config"),
    ],
)
def test_settings_that_cannot_be_read_exactly_are_refused_by_name(name, changes, says):
    assert_refused({"quantization_config": FORMATS[name][0] | changes}, says, call=declared_in, name="tiny")


def test_a_lora_over_a_quantized_base_is_refused(tmp_path):
    quantize_folder(saved(tmp_path), "awq")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "base_model_name_or_path": "model"}')
    save_file({"a.lora_A.weight": torch.zeros(1, 1)}, tmp_path / "adapter_model.safetensors")
    assert_refused(tmp_path, "LoRA adapter over a base that is quantized with awq")


@pytest.mark.skipif(not SHARED.is_dir(), reason="the released configs are not here")
def test_released_configs_are_accepted():
    declared = [read_declared(each, each.name) for each in (SHARED / "models" / "configs").iterdir()]
    assert {each.method for each in declared if each} >= {"fp8", "mxfp4", "modelopt", "compressed-tensors"}
