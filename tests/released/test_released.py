"""What earlier releases wrote still opens, and what programs were written against is still there."""

import json
import shutil
from pathlib import Path

import pytest
from kit import SHARED, drafted
from surface import public_surface
from training_kit import trained, weights_in

import specc
from specc.cli import main
from specc.training.run import Reporter

HERE, OUTSIDE = Path(__file__).parent, SHARED / "released" / "5b3c179"
pytestmark = pytest.mark.filterwarnings("ignore:only .* of first drafts")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    shutil.unpack_archive(HERE / "5b3c179.tar.xz", folder := tmp_path_factory.mktemp("released"))
    return folder


def assert_as_expected(model, stored):
    expected = json.loads((stored / "expected.json").read_bytes())
    result = model.generate(expected["prompt"], **expected["options"])
    assert (result.token_ids, drafted(result)) == (expected["token_ids"], expected["drafts"])


def test_the_public_surface_has_only_grown():
    assert set(json.loads((HERE / "5b3c179.json").read_bytes())) - set(public_surface()) == set()


@pytest.mark.skipif(not OUTSIDE.is_dir(), reason="the released CPU artifacts are not here")
@pytest.mark.parametrize("name", ["dflash-int4-avx2", "eagle3-f32-portable-separate", "ngram-bf16-torch"])
def test_cpu_artifacts_give_their_ids_at_any_draft_length(name, capsys):
    with specc.load(OUTSIDE / name) as model:
        for case in json.loads((OUTSIDE / "expected.json").read_bytes())[name]:
            for drafts in (0, 2, "auto"):
                assert (
                    model.generate(case["prompt"], **case["options"], draft_tokens=drafts).token_ids
                    == case["token_ids"]
                )
        if "torch" not in name:  # whose bits depend on the chunks
            answer = model.generate([1], max_tokens=9, logprobs=True, ignore_eos=True, draft_tokens=0)
            assert model.score([1, *answer.token_ids]) == [each.logprob for each in answer.logprobs]
    assert not any(main(["inspect", str(OUTSIDE / name), *more]) for more in ([], ["--json"], ["--graph"]))


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tvm", "triton"])
def test_a_gpu_artifact_gives_its_ids_and_drafts(stored, backend, gpu):
    if gpu and backend == "triton":
        pytest.skip("its source calls that release's library, so only a real GPU runs it")
    if gpu:
        gpu.adopt(stored / "cuda-tvm")
    try:
        model = specc.load(stored / f"cuda-{backend}")
    except specc.SpeccError as error:
        if "is for sm_90, but" not in str(error):
            raise
        pytest.skip(str(error))
    with model:
        assert_as_expected(model, stored)


def test_a_trained_drafter_gives_its_drafts(stored):
    options = {"backend": "torch", "context": 40, "max_draft_tokens": 2}
    assert_as_expected(specc.compile(stored / "target", stored / "drafter", **options), stored)


def test_an_interrupted_run_goes_on_to_the_same_drafter(stored):
    lines = []
    trained(stored / "target", stored / "interrupted", Reporter(lines.append), steps=8)
    assert lines[0] == "Resuming at step 4."
    for name, expected in weights_in(stored / "drafter").items():
        found = weights_in(stored / "interrupted")[name]
        assert (found - expected).float().norm() <= 0.02 * expected.float().norm(), name  # CPUs round apart
