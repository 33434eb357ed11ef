"""Reading checkpoints: defaults, overrides, and what is refused."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from drafter_kit import changed_copy, draft_logits, expected_of, observed
from kit import FIXTURES, block, needs_fixtures, rounds_of, tiny, tokens
from safetensors.torch import load_file

import specc
from specc.cli import main
from specc.drafters.reading import read_pair

pytestmark = [needs_fixtures, pytest.mark.filterwarnings("ignore:only .* of first drafts")]
QWEN = FIXTURES / "target_qwen3"
TAPS = "eagle_aux_hidden_state_layer_ids"
SILENT = {"sample_from_anchor": None}


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("dflash_zlab", {"tensors": {"extra.weight": torch.zeros(2)}}, "has no use for extra.weight"),
        ("dflash_zlab", {"tensors": {"norm.weight": None}}, "lacks norm.weight"),
        ("dflash_zlab", {"config": {"intermediate_size": 81}}, "wrong shape for layers.0.mlp"),
        (
            "dflash_zlab",
            {"config": {"dflash_config": {"projector_type": "domino"}}},
            "uses projector_type domino",
        ),
        ("dflash_zlab", {"config": {"dflash_config": {"use_swa": True}}}, "has no sliding_window"),
        ("dflash_zlab", {"config": {"dflash_config": {"mask_token_id": 320}}}, "mask_token_id of 320"),
        ("dflash_zlab", {"config": {"block_size": "16"}}, "block_size that is not of type int"),
        ("dflash_zlab", {"config": {"partial_rotary_factor": 0.5}}, "uses partial_rotary_factor"),
        ("dflash_zlab", {"config": {"architectures": ["DominoDraftModel"]}}, "DominoDraftModel"),
        ("dspark_deepspec", {"config": {"architectures": ["Gemma5DSparkModel"]}}, "Gemma5DSparkModel"),
        ("dspark_deepspec", {"config": {"markov_head_type": "lstm"}}, "Markov head lstm"),
        ("dspark_deepspec", {"config": {"dspark_block_size": 5}}, "built into its target"),
        ("eagle3_deepspec", {"config": {"architectures": ["Gemma5Eagle3Model"]}}, "Gemma5Eagle3Model"),
        ("eagle3_specforge", {"config": {"architectures": ["PEagleDraftModel"]}}, "lacks .*mask_hidden"),
        ("eagle3_specforge", {"tensors": {"d2t": None}}, "lacks d2t"),
        ("eagle3_specforge", {"tensors": {"d2t": torch.full((128,), 200)}}, "d2t whose offsets"),
        ("eagle3_speculators", {"config": {"speculators_model_type": "mtp"}}, "the algorithm mtp"),
        ("eagle3_speculators", {"config": {"target_hidden_size": 128}}, "target_hidden_size"),
        ("peagle_speculators", {"tensors": {"embed_tokens.weight": None}}, "lacks embed_tokens.weight"),
    ],
)
def test_a_variant_is_refused_by_name(read, name, changes, cause):
    with pytest.raises(specc.SpeccError, match=cause) as caught:
        read(name, **changes)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "config", "layout"),
    [
        ("dspark_speculators", SILENT, "next-token"),
        ("dspark_speculators_fillin", SILENT, "fill-in"),
        ("dspark_speculators_fillin", SILENT | {"speculators_config": None}, "next-token"),
        ("dflash_speculators", {"speculators_config": None}, "fill-in"),
    ],
)
def test_a_silent_config_s_layout_is_worked_out(read, name, config, layout):
    assert read(name, config=config).slot_layout == layout


@pytest.mark.parametrize(
    ("name", "config", "taps"),
    [
        ("eagle3_specforge", {}, (2, 18, 33)),
        ("eagle3_specforge", {TAPS: [1, 2, 3]}, (1, 2, 3)),
        ("eagle3_specforge", {"eagle_config": {TAPS: [1, 17, 32]}}, (2, 18, 33)),
        ("dflash_zlab_sliding", {"dflash_config": {"target_layer_ids": [-1, 0, 1, 2]}}, (0, 1, 2, 3)),
    ],
)
def test_tap_ids_follow_their_format(read, name, config, taps):
    assert read(name, config=config).choose_taps(36) == taps


def test_null_z_lab_taps_are_spread_over_the_target(read):
    config = {"dflash_config": {"target_layer_ids": None}, "num_target_layers": 36}
    assert read("dflash_zlab", config=config, tensors={"fc.weight": torch.zeros(64, 128)}).taps == (2, 34)


def test_rope_scaling_is_read_in_either_spelling(read):
    yarn = {"factor": 4.0, "original_max_position_embeddings": 1024}
    unscaled = read("dflash_zlab").sizes
    old = read("dflash_zlab", config={"rope_scaling": yarn | {"type": "yarn"}}).sizes
    new = {"rope_theta": None, "rope_parameters": yarn | {"rope_type": "yarn", "rope_theta": 1e6}}
    new = read("dflash_zlab", config=new).sizes
    assert torch.equal(old.frequencies, new.frequencies)
    assert old.rope_gain == new.rope_gain == pytest.approx(1 + 0.1 * np.log(4))
    assert (old.frequencies / unscaled.frequencies)[[0, -1]].tolist() == pytest.approx([1, 0.25])


def test_a_checkpoint_s_python_is_never_run(tmp_path, target):
    folder = changed_copy("dflash_zlab", tmp_path / "drafter")
    (folder / "dflash.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert read_pair(target, folder, None, True)[1].kind == "dflash"
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_drafter_alone_finds_the_target_that_it_names(tmp_path, capsys):
    assert main(["compile", str(FIXTURES / "peagle_speculators"), "-o", str(tmp_path / "out")]) == 0
    output = capsys.readouterr()
    assert re.search(r"Target +target_qwen3", output.out) and re.search(
        r"Acceptance +(\d+% ){7}by position", output.out
    )
    assert re.search(
        r"warning: only \d+% of first drafts.* likely cause is the tap ids \(--taps 1,3,4 or", output.err
    )


def test_a_drafter_alone_that_names_no_target_here_is_refused(tmp_path):
    with pytest.raises(specc.SpeccError, match="does not name its target; name both"):
        specc.compile(FIXTURES / "dflash_zlab")
    with pytest.raises(specc.SpeccError, match="is a drafter, not a target"):
        specc.compile(FIXTURES / "dflash_zlab", draft=QWEN)
    elsewhere = {"speculators_config": {"verifier": {"name_or_path": str(tmp_path / "gone")}}}
    with pytest.raises(specc.SpeccError, match=r"names the target .*gone.*name both"):
        specc.compile(changed_copy("peagle_speculators", tmp_path / "drafter", elsewhere))


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("dflash_zlab_sliding", {}, "vocabulary of 384, not 320"),
        ("dflash_zlab", {"taps": [1, 2, 9]}, "after 9 layers, but the target has 8"),
        ("dflash_zlab", {"taps": [1, 2]}, "reads 3 states, not 2"),
        ("dflash_zlab", {"max_draft_tokens": 16}, "at most 15"),
        ("eagle3_specforge", {"slot_layout": "fill-in"}, "no block of slots"),
    ],
)
def test_what_does_not_fit_the_target_is_refused(name, options, cause):
    with pytest.raises(specc.SpeccError, match=cause):
        specc.compile(QWEN, draft=FIXTURES / name, **options)


def test_a_target_of_another_depth_or_width_is_refused():
    with pytest.raises(specc.SpeccError, match="target of 8 layers, not 2"):
        specc.compile(tiny(), draft=FIXTURES / "dflash_zlab")
    with pytest.raises(specc.SpeccError, match="64 wide, but the target's are 48"):
        specc.compile(tiny(vocab_size=320), draft=FIXTURES / "peagle_speculators", taps=[0, 1, 2])


@pytest.mark.slow
def test_overrides_mend_a_wrong_config(tmp_path):
    expected, target = expected_of("dspark_speculators")
    wrong = {"sample_from_anchor": False, "aux_hidden_state_layer_ids": [1, 3, 5]}
    drafter = changed_copy("dspark_speculators", tmp_path / "drafter", wrong)
    arguments = [
        "--draft",
        str(drafter),
        "--taps",
        "2,4,6",
        "--slot-layout",
        "next-token",
        "-o",
        str(tmp_path / "out"),
    ]
    assert main(["compile", str(target), *arguments]) == 0
    result = specc.load(tmp_path / "out").generate(expected["prompt"], max_tokens=16, draft_tokens=8)
    assert [each.drafted for each in result.stats.rounds][:4] == expected["draft_tokens"].tolist()


@pytest.mark.slow
def test_a_window_that_is_set_equals_one_that_is_declared(tmp_path):
    sliding = {"layer_types": ["sliding_attention"], "sliding_window": 6}
    builds = [
        (FIXTURES / "eagle3_specforge", 6),
        (changed_copy("eagle3_specforge", tmp_path / "d", sliding), None),
    ]
    logits = []
    for drafter, window in [*builds, (FIXTURES / "eagle3_specforge", None)]:
        with observed(
            QWEN, drafter, tmp_path / "out", draft_window=window, backend="torch", max_draft_tokens=2
        ) as model:
            rounds_of(model).run([block(tokens(20), 0, 20, [0], scored=1, draft_steps=2)])
            logits.append(draft_logits(model, 2))
    assert np.array_equal(logits[0], logits[1]) and np.abs(logits[0] - logits[2]).max() > 0.1


@pytest.mark.slow
def test_memory_follows_the_compiled_sizes_and_copies_are_stored_once(tmp_path):
    def compiled(drafter, **options):
        return specc.compile(QWEN, draft=drafter, context=64, **options).artifact.manifest["memory"]

    own = json.loads((FIXTURES / "dflash_deepspec" / "config.json").read_text())
    copies = compiled(FIXTURES / "dflash_deepspec", max_draft_tokens=2)
    borrowing = changed_copy(
        "dflash_deepspec",
        tmp_path / "drafter",
        {"max_position_embeddings": 1_000_000},
        {"embed_tokens.weight": None, "lm_head.weight": None},
    )
    assert compiled(borrowing, max_draft_tokens=2) == copies
    longer = compiled(borrowing, max_draft_tokens=own["block_size"])
    assert (
        longer["workspace"] > copies["workspace"] and longer["cache_per_token"] == copies["cache_per_token"]
    )


@pytest.mark.slow
def test_a_bfloat16_checkpoint_keeps_its_precision(tmp_path):
    expected, target = expected_of("dspark_speculators")
    tensors = load_file(FIXTURES / "dspark_speculators" / "model.safetensors")
    rounded = {key: value.bfloat16() for key, value in tensors.items() if value.is_floating_point()}
    drafter = changed_copy("dspark_speculators", tmp_path / "drafter", tensors=rounded)
    with observed(target, drafter, tmp_path / "out") as model:
        shutil.rmtree(drafter)
        assert model.artifact.manifest["options"]["draft_weights"] == "bf16"
        prompt = expected["prompt"].tolist()
        rounds_of(model).run([block(prompt, 0, len(prompt), [0, 1], scored=1, draft_steps=8)])
        np.testing.assert_allclose(draft_logits(model, 1)[0, 0], expected["draft_logits"][0, 0], atol=0.25)
