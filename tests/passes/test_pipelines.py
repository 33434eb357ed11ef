"""Pipelines as text, passes from outside, and the checks around them."""

import random
from pathlib import Path

import pytest
from kit import drafted, generated, tiny, tokens
from random_drafters import drafter_of, small_target
from tiers import in_tiers

import specc
from specc.passes.pipelines import BUILT_IN
from specc.passes.round.fuse_round import STRATEGIES
from specc.toolkit import arguments, ops, rewrite

pytestmark = pytest.mark.usefixtures("no_probe")

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_pass.py"
DEFAULT = [each.name for each in STRATEGIES["fused"].pipeline.passes]


def reference(model=None, **options):
    return specc.compile(model or small_target(), backend="torch", context=24, **options)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("", []),
        (" raise_norm , raise_norm,", ["raise_norm"] * 2),
        ("-cache_latent", DEFAULT[1:]),
        ("raise_rope,default,-cache_latent", ["raise_rope", *DEFAULT[1:]]),
        ("specc.passes.model.raise_norm:raise_norm", ["raise_norm"]),
    ],
)
def test_a_pipeline_is_spelled_as_text(text, names):
    assert [each.name for each in STRATEGIES["fused"].pipeline.changed(text).passes] == names


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        ("fuse", "no pass 'fuse'; choose among cache_latent"),
        ("-fuse", "no pass 'fuse'"),
        ("missing.py:own", "cannot import missing.py: FileNotFoundError"),
        (f"{EXAMPLE}:GAINS", "has no pass 'GAINS'"),
        ("default," * 300, "give at most 256"),
        ([3], "must be text, or a list"),
    ],
)
def test_a_bad_pipeline_is_refused_before_the_model_is_read(passes, message):
    with pytest.raises(specc.SpeccError, match=message):
        specc.compile(object(), passes=passes)


def test_the_example_adds_a_pass_and_the_dumps_show_it(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "999-from-before.ir").touch()
    model = reference(passes=f"default,{EXAMPLE}:fold_gain_into_weights", check_passes=True, dump_ir=tmp_path)
    assert len(EXAMPLE.read_text().splitlines()) < 40
    assert model.generate([3, 4], max_tokens=8).token_ids == generated(small_target(), [3, 4], 8)
    assert {
        "name": "fold_gain_into_weights",
        "matches": 3,
        "preserves_bits": False,
    } in model.artifact.manifest["passes"]
    (dump,) = tmp_path.glob("*fold_gain_into_weights.ir")
    assert dump.read_text().startswith("# the target, after fold_gain_into_weights with 3 matches\ninput ")
    assert "f32[rows, 48] = norm(%0, 48, 1e-06, False, $0, [])" in dump.read_text()
    assert (tmp_path / "notes.txt").exists() and not (tmp_path / "999-from-before.ir").exists()


@rewrite(ops.rope, preserves_bits=True)
def drop_rope(out):
    return lambda g: g.call(ops.pointwise, ("operand", 0), [arguments(out)[0]])


@rewrite(ops.rope, preserves_bits=True)
def never_ends(out):
    return lambda g: g.call(ops.rope, *arguments(out))


@pytest.mark.parametrize(
    ("own", "checks", "message"),
    [
        (drop_rope, True, "the pass drop_rope failed on the target, after .*changed the values"),
        (drop_rope, False, "logits differ .* --check-passes names it"),
        (never_ends, False, "the pass never_ends failed .* keeps matching its own result"),
    ],
)
def test_a_wrong_pass_is_caught(own, checks, message):
    with pytest.raises(specc.SpeccError, match=message):
        reference(passes=["default", own], check_passes=checks)


@pytest.mark.parametrize("seed", in_tiers(range(4)))
def test_random_pipelines_over_random_decoders_give_the_reference_s_rounds(seed):
    chooser = random.Random(seed)
    family, kind = [("Qwen3", "peagle"), ("GPT2", "dspark"), ("Gemma2", "eagle3"), ("Llama", "dflash")][seed]
    sizes = {"num_hidden_layers": chooser.randint(1, 2), "num_attention_heads": chooser.choice([2, 4])}
    source, prompt = (
        tiny(family, seed, **sizes | ({} if family == "GPT2" else {"head_dim": 8})),
        tokens(5, seed),
    )
    pipelines = [[], ["default"], *(chooser.choices(list(BUILT_IN), k=20) for _ in range(2))]
    results = [
        reference(
            source,
            draft=drafter_of(kind),
            max_draft_tokens=2,
            fusion=chooser.choice(list(STRATEGIES)),
            passes=passes,
            check_passes=bool(passes),
        ).generate(prompt, max_tokens=6, draft_tokens=2)
        for passes in pipelines
    ]
    assert all(each.token_ids == generated(source, prompt, 6) for each in results)
    assert all(drafted(each) == drafted(results[0]) for each in results)
