"""A checkpoint's own MTP head through Triton, against the reference back end."""

import pytest
from kit import drafted
from test_mtp import save_with_head
from tiers import in_tiers

import specc

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:only .* of first drafts")]


@pytest.mark.parametrize("kind", in_tiers(["qwen", "qwen hybrid", "deepseek"], [], ["qwen"]))
def test_a_head_gives_the_reference_s_ids_and_drafts(gpu, kind, tmp_path):
    folder = save_with_head(kind, tmp_path)
    options, prompts = {"draft": "mtp", "max_draft_tokens": 2, "context": 12}, [[4, 9, 4], [7]]
    with (
        specc.compile(folder, output=tmp_path / "ours", device="cuda", **options) as model,
        specc.compile(folder, output=tmp_path / "theirs", backend="torch", **options) as reference,
    ):
        sampling = {"temperature": 0.8, "seed": 3, "tree": True}
        ours, theirs = (
            x.generate(prompts, max_tokens=3, draft_tokens=2, **sampling) for x in (model, reference)
        )
    assert all(map(drafted, ours))
    assert [(x.token_ids, drafted(x)) for x in ours] == [(x.token_ids, drafted(x)) for x in theirs]
