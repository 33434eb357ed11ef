"""Gemma 4's assistant, against transformers'."""

import numpy as np
import pytest
import torch
import transformers
from drafter_kit import assert_speculation_changes_no_token, later_rounds, observed
from kit import block, rounds_of, tiny, tokens
from tiers import beyond_ci

import specc

VOCABULARY, WINDOW = 104, 11
SHARED = {"vocab_size": VOCABULARY, "sliding_window": WINDOW, "head_dim": 16, "global_head_dim": 32}
SHARED |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "num_key_value_heads": 2}
SHARED |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
TYPES = ["sliding_attention", "full_attention"]


def gemma(**sizes):
    layers = {"num_hidden_layers": 3, "layer_types": ["sliding_attention", *TYPES]}
    return tiny("Gemma4Text", **SHARED | layers | {"tie_word_embeddings": False} | sizes)


def save_assistant(folder, is_ordered):
    text = SHARED | {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 2}
    text |= {"num_hidden_layers": 2, "layer_types": TYPES, "model_type": "gemma4_text"}
    config = transformers.Gemma4AssistantConfig(
        text_config=text,
        backbone_hidden_size=48,
        use_ordered_embeddings=is_ordered,
        num_centroids=13,
        centroid_intermediate_top_k=3,
    )
    torch.manual_seed(2)
    assistant = transformers.Gemma4AssistantForCausalLM(config).eval()
    for parameter in assistant.parameters():
        parameter.data.normal_(float(parameter.ndim == 1), 0.2)
    if is_ordered:
        assistant.masked_embedding.token_ordering.copy_(torch.randperm(VOCABULARY))
    assistant.save_pretrained(folder)
    return assistant


@torch.no_grad()
def reference(target, assistant, text, drafts, width):
    """The best logits after the text, and after each of these drafts in turn."""
    output = target.model(torch.tensor([text[:-1]]), return_shared_kv_states=True, use_cache=False)
    shared = {kind: output.shared_kv_states[kind] for kind in TYPES}
    shared[TYPES[0]] = tuple(each[:, :, -WINDOW:] for each in shared[TYPES[0]])  # as its cache holds them
    state, found = output.last_hidden_state[:, -1:], []
    for token in [text[-1], *drafts]:
        joined = torch.cat([target.model.embed_tokens(torch.tensor([[token]])), state], -1)
        step = assistant(
            inputs_embeds=joined, position_ids=torch.tensor([[len(text) - 1]]), shared_kv_states=shared
        )
        state = step.last_hidden_state
        found.append(step.logits[0, 0])
    return torch.stack(found).topk(width)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_ordered", "options"),
    [
        (True, {"backend": "torch"}),
        pytest.param(True, {}, marks=beyond_ci),
        pytest.param(False, {"fusion": "separate"}, marks=beyond_ci),
    ],
)
def test_it_drafts_as_transformers_does_and_changes_no_token(is_ordered, options, tmp_path, no_probe):
    target, assistant, prompt = gemma(), save_assistant(tmp_path, is_ordered), tokens(29)
    options = options | {"max_draft_tokens": 3, "context": 400, "max_batch_tokens": 64}
    with observed(target, tmp_path, tmp_path / "out", **options) as model:
        for text, drafts, logits in later_rounds(model, prompt, 3):
            expected = reference(target, assistant, text, drafts[:2], logits.shape[1])
            np.testing.assert_allclose(-np.sort(-logits), expected.values, atol=1e-3)
            assert drafts[:3] == expected.indices[:, 0].tolist()
        rounds_of(model).run([block(prompt, 0, 29, range(3), scored=1, draft_steps=2, tree_size=3)])
        lanes = rounds_of(model).memory.live("draft_logits1").copy()
        text = prompt + model.generate(prompt, max_tokens=1).token_ids
        for first, found in zip(
            reference(target, assistant, text, [], 3).indices[0].tolist(), lanes, strict=True
        ):
            expected = reference(target, assistant, text, [first], len(found))
            np.testing.assert_allclose(-np.sort(-found), expected.values[1], atol=1e-3)
        assert_speculation_changes_no_token(model, 3)
        # The target frees the pages behind its window as it passes position 96.
        assert model.artifact.metadata.memory.state_per_sequence
        result, done = model.generate(prompt := tokens(93), max_tokens=9, draft_tokens=1), 1
        for each in result.stats.rounds[:-1]:
            expected = reference(target, assistant, prompt + result.token_ids[:done], [], 1)
            assert list(each.drafted) == expected.indices[0].tolist()
            done += each.accepted + 1


@pytest.mark.slow
@beyond_ci
def test_a_target_whose_cache_does_not_fit_is_refused(tmp_path):
    save_assistant(tmp_path, False)
    with pytest.raises(specc.SpeccError, match="sliding layer with heads of 16, and the target has none"):
        specc.compile(tiny(vocab_size=VOCABULARY), draft=tmp_path, backend="torch")
    with pytest.raises(specc.SpeccError, match="is a drafter whose config does not name its target"):
        specc.compile(tmp_path)


@pytest.mark.gpu
@pytest.mark.slow
@beyond_ci
def test_triton_gives_the_reference_s_trees(gpu, tmp_path, no_probe):
    """A tree's rows then share one position in the target's cache, as no other drafter's do."""
    save_assistant(tmp_path, False)
    options, found = {"draft": tmp_path, "max_draft_tokens": 4, "context": 24}, []
    for place in ({"device": "cuda"}, {"backend": "torch"}):
        with specc.compile(gemma(), **options, **place) as model:
            rounds = rounds_of(model)
            (outcome,) = rounds.run([block(tokens(14), 0, 14, [0], scored=1, draft_steps=3, tree_size=4)])
            found.append((outcome.drafts.tokens, rounds.memory.live("confidences").copy()))
    assert found[0][0] == found[1][0]
    np.testing.assert_allclose(found[0][1], found[1][1], atol=1e-3)
