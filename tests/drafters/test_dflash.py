"""DFlash against the outputs of z-lab's own code."""

import json
import shutil

import numpy as np
import pytest
import torch
from kit import FIXTURES, drafted, needs_fixtures, rounds_of, tiny
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import specc
from specc.compiler import compile_artifact
from specc.runtime.request import Request

pytestmark = needs_fixtures


@pytest.mark.parametrize("build", [{"backend": "tvm"}, {"backend": "torch", "fusion": "separate"}], ids=str)
@pytest.mark.parametrize("name", ["dflash_zlab", "dflash_zlab_sliding"])
def test_logits_match_upstream_in_every_round(name, build, tmp_path):
    with safe_open(FIXTURES / name / "expected.safetensors", "np") as file:
        expected, target = {key: file.get_tensor(key) for key in file.keys()}, file.metadata()["target"]  # noqa: SIM118
    compile_artifact(
        FIXTURES / target, draft=FIXTURES / name, output=tmp_path / "out", observed=True, **build
    )
    with specc.load(tmp_path / "out") as model:
        prompt, (rounds, drafts) = expected["prompt"].tolist(), expected["draft_tokens"].shape
        request, memory = Request(prompt, 100, draft_tokens=drafts), rounds_of(model).memory
        model._engine.submit(request)
        model._engine.step()
        for i in range(rounds):
            logits = np.concatenate([memory.live(f"draft_logits{step}") for step in range(drafts)])
            np.testing.assert_allclose(logits, expected["draft_logits"][i], atol=2e-4, rtol=0)
            model._engine.step()
            np.testing.assert_allclose(memory.live("logits"), expected["target_logits"][i], atol=2e-4, rtol=0)
        model._engine.cancel(request)
        assert [each.drafted for each in request.verifications] == expected["draft_tokens"].tolist()
        assert [each.accepted for each in request.verifications] == expected["accepted"].tolist()
        assert prompt + request.token_ids == expected["tokens"].tolist()

        options = {"max_tokens": 12, "temperature": 0.9, "seed": 5, "ignore_eos": True}
        prompts = [prompt[:3], (prompt * 60)[:300], prompt]
        for each, result in zip(prompts, model.generate(prompts, draft_tokens=3, **options), strict=True):
            assert result.token_ids == model.generate(each, draft_tokens=0, **options).token_ids
            assert drafted(result) == drafted(model.generate(each, draft_tokens=3, **options))


def changed_copy(folder, config=None, tensors=None):
    source = FIXTURES / "dflash_zlab"
    shutil.copytree(source, folder, copy_function=shutil.copyfile)
    settings = json.loads((source / "config.json").read_text())
    settings["dflash_config"] |= config or {}
    (folder / "config.json").write_text(json.dumps(settings))
    weights = load_file(source / "model.safetensors") | (tensors or {})
    save_file(
        {key: value for key, value in weights.items() if value is not None}, folder / "model.safetensors"
    )
    return folder


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tensors": {"extra.weight": torch.zeros(2)}}, "has no use for extra.weight"),
        ({"tensors": {"norm.weight": None}}, "lacks norm.weight"),
        ({"config": {"projector_type": "dspark"}}, "uses projector_type"),
        ({"config": {"block_size": "16"}}, "block_size that is not of type int"),
        ({"config": {"target_layer_ids": [1, 3, 8]}}, "after 9 layers, but the target has 8"),
        ({"config": {"mask_token_id": 320}}, "mask token 320"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(change, cause, tmp_path):
    with pytest.raises(specc.SpeccError, match=cause):
        specc.compile(FIXTURES / "target_qwen3", draft=changed_copy(tmp_path / "drafter", **change))


def test_another_target_is_refused():
    with pytest.raises(specc.SpeccError, match="trained for a target of 8 layers, not 2"):
        specc.compile(tiny(), draft=FIXTURES / "dflash_zlab")
