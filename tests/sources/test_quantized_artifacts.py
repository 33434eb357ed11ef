"""Quantized checkpoints reach the artifact exactly. The sign of zero is not compared."""

import json

import pytest
import torch
from gguf_blocks import TYPES, random_matrix
from kit import VOCABULARY, generated, tiny, tokens
from quantized_kit import FORMATS, is_projection, quantize_folder, quantized_tensors
from safetensors.torch import load_file, save_file
from tiers import in_tiers
from transformers import AutoModelForCausalLM

import specc
from specc.cli import main
from specc.codegen.weights.file import WeightFile
from specc.compiler import pipeline
from specc.compiler.settings import Settings
from specc.frontend.sources.quantized import join_quantized
from specc.ir.codes import stored_dtype
from specc.ir.lazy import lazy, read
from specc.ir.schemes import Prequantized, is_quantized
from specc.ir.weights import Weight

pytestmark = pytest.mark.filterwarnings("ignore:only .* of first drafts")

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "head_dim": 16}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32, "num_experts": 4}
HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32}
LATENT |= {"v_head_dim": 32, "head_dim": 32, "num_key_value_heads": 4}
PROMPT = tokens(7)


def matrix_and_values(name, folder):
    if name in TYPES:
        return random_matrix(name, 40, 512)
    shape = (1, 160, 64) if name == "mxfp4" else (64, 160)
    stored, twin = quantized_tensors({"a.weight": torch.empty(shape)}, name, lambda *_: True)
    settings = {"quant_method": name} if name == "mxfp4" else FORMATS[name][0]
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    (only,) = join_quantized(stored, folder, name)["a.weight"].slices
    return only.encoding, twin["a.weight"][0].T if name == "mxfp4" else twin["a.weight"]


@pytest.mark.parametrize("name", [*TYPES, *FORMATS, "mxfp4"])
def test_the_weight_file_has_the_values_of_the_library(tmp_path, name):
    source, values = matrix_and_values(name, tmp_path)
    matrix = lazy(Prequantized(source.scheme, source.shape, source.read))
    values = values if source.column_order is None else values[:, source.column_order]
    weight = Weight("a", (matrix,), stored_dtype(matrix))
    assert is_quantized(weight.dtype)
    for is_for_a_gpu in (False, True):
        file = WeightFile()
        file.offset(weight, is_for_a_gpu)
        file.write(tmp_path, lambda _: None)
        assert torch.equal(read(file.reader(tmp_path)(weight)), values)


def is_stacked(key, tensor):
    return tensor.ndim == 3


def is_linear(key, tensor):
    return is_projection(key, tensor) or (key.endswith("fc.weight") and tensor.ndim == 2)


def is_outside_the_latent(key, tensor):
    return is_projection(key, tensor) and "kv_b" not in key


MODELS = {
    "awq": ("Llama", {}, is_projection),
    "gptq4-act-order": ("Qwen2", {}, is_projection),
    "fp8-block": ("Qwen3Moe", EXPERTS, is_projection),
    "modelopt-mixed": ("Qwen3_5Text", HYBRID, is_projection),
    "ct-fp8-short-blocks": ("DeepseekV3", LATENT, is_outside_the_latent),
    "ct-nvfp4": ("Llama", {}, is_projection),
    "ct-packed4-zeros": ("Qwen3Moe", EXPERTS, is_projection),
    "ct-int8": ("Llama", {}, is_projection),
    "mxfp4": ("GptOss", {"num_local_experts": 4, "num_experts_per_tok": 2}, is_stacked),
}


def quantized_elements(model, draft="ngram"):
    weights = pipeline.build_program(model, draft, Settings(max_draft_tokens=1)).weights().values()
    return sum(each.type.capacity * each.type.width for each in weights if each.codes())


def assert_tokens_of_the_twin(folder, twin, draft, **options):
    expected = generated(AutoModelForCausalLM.from_pretrained(twin, dtype=torch.float32), PROMPT, 8)
    assert len(set(expected)) > 2
    with specc.compile(folder, draft, max_draft_tokens=2, **options) as model:
        plain, drafted = (model.generate(PROMPT, max_tokens=8, draft_tokens=count) for count in (0, 2))
    assert plain.token_ids == drafted.token_ids == expected
    assert any(each.drafted for each in drafted.stats.rounds)


@pytest.mark.parametrize("backend", in_tiers(["tvm", "torch"], quick=[], slow=["tvm"]))
@pytest.mark.parametrize("name", in_tiers(MODELS, quick=[], slow=["gptq4-act-order"]))
def test_a_model_keeps_its_codes_and_gives_the_tokens_of_its_twin(tmp_path, name, backend):
    family, sizes, chosen = MODELS[name]
    tiny(family, **SIZES | sizes).save_pretrained(folder := tmp_path / "model")
    count = sum(x.numel() for key, x in load_file(folder / "model.safetensors").items() if chosen(key, x))
    twin = quantize_folder(folder, name, chosen)
    assert quantized_elements(folder) == count
    draft = tiny(**SIZES) if sizes is HYBRID else folder  # a hybrid cannot draft
    assert_tokens_of_the_twin(folder, twin, draft, backend=backend)


def save_with_head(folder):
    tiny("Qwen3", **SIZES).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    head = {key.replace("model.", "mtp."): x.clone() for key, x in tensors.items() if ".layers." in key}
    head |= {
        f"mtp.{each}.weight": torch.ones(64)
        for each in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    }
    save_file(tensors | head | {"mtp.fc.weight": torch.randn(64, 128) * 0.1}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


@pytest.mark.parametrize("head", in_tiers(["quantized", "bfloat16"], quick=[], slow=[]))
def test_an_mtp_head_may_be_quantized_or_not(tmp_path, head):
    def chosen(key, tensor):
        return is_linear(key, tensor) and (head == "quantized" or "mtp" not in key)

    save_with_head(folder := tmp_path / "model")
    count = sum(x.numel() for key, x in load_file(folder / "model.safetensors").items() if chosen(key, x))
    twin = quantize_folder(folder, "fp8-block", chosen)
    assert quantized_elements(folder, "mtp") == count
    assert_tokens_of_the_twin(folder, twin, "mtp", backend="torch")


@pytest.mark.slow
def test_a_released_drafter_may_be_quantized_and_compile_says_what_it_ignores(tmp_path, capsys):
    from specc.drafters.formats.config import Config
    from specc.drafters.formats.recognise import reader_for, skeleton

    layer = SIZES | {"vocab_size": VOCABULARY, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = {"speculators_model_type": "dflash", "transformer_layer_config": layer, "block_size": 3}
    config |= {"mask_token_id": 100, "aux_hidden_state_layer_ids": [0, 1]}
    shapes = skeleton(reader_for(Config("draft", config)), Config("draft", config), ()).state_dict()
    (draft := tmp_path / "draft").mkdir()
    save_file({key: torch.randn(x.shape) for key, x in shapes.items()}, draft / "model.safetensors")
    (draft / "config.json").write_text(json.dumps(config))
    quantize_folder(draft, "ct-packed4", is_linear)
    tiny(**SIZES).save_pretrained(folder := tmp_path / "model")
    quantize_folder(folder, "fp8-block")
    count = sum(x.numel() for key, x in shapes.items() if is_linear(key, x))
    assert quantized_elements(folder, draft) - quantized_elements(folder) >= count  # keys and values twice
    main(["compile", str(folder), "--draft", str(draft), "--backend", "torch", "-o", str(tmp_path / "out")])
    assert "not its quantization of activations" in " ".join(capsys.readouterr().out.split())
