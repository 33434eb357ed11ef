import torch
from source_kit import assert_refused, assert_same_logits, save_tokenizer, tiny_model
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from specc.frontend.sources.load import load_source
from specc.frontend.sources.source import Source


def test_a_plain_module_is_passed_through_in_its_own_mode():
    module = nn.Embedding(4, 4)
    assert load_source(module) == Source("Embedding", module, None, (), None)
    assert module.training


def test_a_hugging_face_model_is_wrapped_and_left_unchanged():
    model = tiny_model().train()
    model.generation_config.eos_token_id = [5, 6]
    config = model.config.to_dict()
    source = load_source(model)
    assert (source.name, source.context, source.end_ids) == ("LlamaForCausalLM", 64, (5, 6))
    assert_same_logits(source, model)
    assert all(module.training for module in source.model.modules())
    assert model.config.to_dict() == config


def test_a_model_object_finds_the_tokenizer_it_was_saved_with(tmp_path):
    model = tiny_model()
    model.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    assert load_source(type(model).from_pretrained(tmp_path)).text.eos_id == 2


def test_a_users_own_pretrained_class_is_called_as_it_is():
    class Own(PreTrainedModel):
        def forward(self, tokens):
            return tokens

    model = Own(PreTrainedConfig(max_position_embeddings=9))
    assert load_source(model) == Source("Own", model, 9, (), None)


def test_wrappers_are_removed():
    module = nn.Embedding(4, 4)
    assert load_source(nn.DataParallel(torch.compile(module, backend="eager"))).model is module


def test_an_exported_program_is_passed_through():
    program = torch.export.export(nn.Embedding(4, 4), (torch.zeros(1, 3, dtype=torch.long),))
    assert load_source(program).model is program


def test_objects_that_cannot_be_served():
    assert_refused({"w": torch.ones(1)}, "a dict is not a model")
    assert_refused(nn.Linear(2, 2, device="meta"), "weight on the meta device")
    model = tiny_model()
    assert_refused(model.model, "LlamaModel is not a causal language model")
    model.config._attn_implementation = "flex_attention"
    assert_refused(model, "flex_attention")
