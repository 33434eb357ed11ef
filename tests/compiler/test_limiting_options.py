"""`--draft-window`, `--draft-vocabulary` and `--threads` are upper limits."""

from itertools import accumulate
from types import SimpleNamespace

import pytest
import tokenizers
import torch
from decoders import Decoder
from kit import VOCABULARY, drafted, greedy, tiny, tokens
from prequantized import BYTES, random_matrix, with_weights
from random_drafters import drafter_of
from tiers import in_tiers

import specc
from specc.compiler.artifacts import compile_artifact
from specc.compiler.defaults import frequent_ids
from specc.compiler.pipeline import build_program
from specc.compiler.settings import Settings
from specc.ir import ops
from specc.ir.attention import Attention
from specc.ir.graph import calls, matrices_of, type_of


@pytest.mark.parametrize(("limit", "windows"), [(40, {8, 40}), pytest.param(5, {5}, marks=pytest.mark.slow)])
def test_a_draft_window_only_narrows(limit, windows):
    drafter = tiny("Qwen2", use_sliding_window=True, sliding_window=8, max_window_layers=1)
    program = build_program(
        tiny(num_hidden_layers=1), drafter, Settings(draft_window=limit, max_draft_tokens=1)
    )
    drafting = [node for node in calls(program.entries["round"], ops.attention) if node.meta.get("drafting")]
    assert {
        each.reach.window for node in drafting for each in node.args if isinstance(each, Attention)
    } == windows


@pytest.mark.slow
def test_a_trimmed_drafter_proposes_its_best_of_the_first_tokens_and_changes_no_output(no_probe):
    target = tiny("GPT2", num_hidden_layers=1, tie_word_embeddings=False)
    target.lm_head.bias = torch.nn.Parameter(torch.randn(VOCABULARY))
    with specc.compile(target, target, draft_vocabulary=60, max_draft_tokens=1, backend="torch") as model:
        result = model.generate(prompt := tokens(5), max_tokens=12, draft_tokens=1)
    assert result.token_ids == greedy(lambda ids: target(ids).logits, prompt, 12)
    best = target(torch.tensor([prompt + result.token_ids])).logits[0, 4:, :60].argmax(1).tolist()
    places = accumulate((each.accepted + 1 for each in result.stats.rounds), initial=1)
    assert drafted(result) == [[best[at]] for at, _ in zip(places, result.stats.rounds, strict=False)]
    assert {each.accepted for each in result.stats.rounds} == {0, 1}


@pytest.mark.parametrize("kind", in_tiers(["small model", "dflash", "dspark"], slow=["dflash"]))
def test_a_trimmed_head_keeps_its_format(kind):
    target = tiny(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    with_weights(target, lambda name, x: random_matrix(BYTES, *x.shape) if "head" in name else None)
    drafter = target if kind == "small model" else drafter_of(kind)
    graph = build_program(target, drafter, Settings(draft_vocabulary=60, max_draft_tokens=2)).entries["round"]
    drafting = [node for node in calls(graph, ops.linear) if node.meta.get("drafting")]
    shapes = {
        (type_of(each).capacity, type_of(each).dtype) for node in drafting for each in matrices_of(node)
    }
    assert (60, BYTES.name) in shapes and VOCABULARY not in dict(shapes)


def test_trimming_keeps_single_characters_and_needs_a_head():
    known = tokenizers.Tokenizer(tokenizers.models.BPE({"the": 0, "of": 1, "rare": 2, "▁": 3, ".": 4}, []))
    source = SimpleNamespace(text=SimpleNamespace(tokenizer_json=known.to_str()))
    assert frequent_ids(source, 2, 5).tolist() == [0, 1, 3, 4]
    with pytest.raises(specc.SpeccError, match=r"^the drafter has no head over every token; leave"):
        build_program(Decoder(layers=1), "ngram", Settings(draft_vocabulary=8))


@pytest.mark.slow
def test_threads_are_limited_while_compiling_only(tmp_path):
    before, seen = torch.get_num_threads(), []

    def progress(*_):
        seen.append(torch.get_num_threads())

    compile_artifact(
        Decoder(layers=1), None, tmp_path / "a", Settings(backend="torch"), progress, threads=before + 1
    )
    assert set(seen[1:]) == {before + 1} and torch.get_num_threads() == before
