"""In float32, greedy ids equal Hugging Face's."""

import pytest
import torch
import transformers
from kit import generated, tiny, tokens
from tiers import in_tiers

import specc

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALED = {"rope_theta": 500.0, "original_max_position_embeddings": 40}
FAMILIES = {
    "Llama": {"rope_parameters": LLAMA3 | SCALED, "tie_word_embeddings": True},
    "Mistral": {"sliding_window": 45, "head_dim": 64, "num_key_value_heads": 1},
    "Qwen2": {
        "rope_parameters": {"rope_type": "yarn", "factor": 4.0} | SCALED,
        "use_sliding_window": True,
        "sliding_window": 9,
        "max_window_layers": 1,
    },
    "Qwen3": {"head_dim": 24},
    "GPT2": {},
}


@pytest.mark.parametrize("family", in_tiers(FAMILIES, ["Qwen2", "GPT2"]))
def test_a_family_generates_what_hugging_face_does(family, tmp_path):
    source = tiny(family, **FAMILIES[family])
    source.save_pretrained(tmp_path, max_shard_size="60KB")
    with specc.compile(tmp_path) as model:
        assert model.artifact.manifest["target"]["layers"] == 2
        for length in (1, 2, 7, 8, 9, 60, 150, 159):
            prompt = tokens(length, seed=length)
            expected = generated(source, prompt, min(24, 160 - length))
            for drafts in (0, 7):
                assert model.generate(prompt, max_tokens=24, draft_tokens=drafts).token_ids == expected


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
@pytest.mark.slow
def test_a_real_model_generates_what_hugging_face_does(name):
    try:
        source = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with specc.compile(name, weights="f32") as model:
        for text in ("Why is the sky blue?", "def fibonacci(n):"):
            prompt = tokenizer(text).input_ids
            if tokenizer.chat_template:
                messages = [{"role": "user", "content": text}]
                prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
            result, expected = model.generate(text, max_tokens=40), generated(source, prompt, 40)
            assert result.token_ids == expected
            assert result.text == tokenizer.decode(expected, skip_special_tokens=True)


def test_end_ids_come_from_the_generation_config(tmp_path):
    source, prompt = tiny(num_hidden_layers=1), tokens(5)
    endless = generated(source, prompt, 12)
    source.generation_config.eos_token_id = [100, endless[6]]
    source.save_pretrained(tmp_path)
    with specc.compile(tmp_path, backend="torch") as model:
        result = model.generate(prompt, max_tokens=12)
        assert (result.token_ids, result.finish_reason) == (generated(source, prompt, 12), "stop")
        assert model.generate(prompt, max_tokens=12, ignore_eos=True).token_ids == endless
