"""Compiling the drafter fixtures, and watching a drafter's logits."""

import json
import shutil

import numpy as np
from kit import FIXTURES, block, rounds_of, tokens
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import specc
from specc.compiler.artifacts import compile_artifact
from specc.compiler.settings import Settings
from specc.runtime.engine.request import Request

NAMES = sorted(path.parent.name for path in FIXTURES.glob("*/expected.safetensors"))


def expected_of(name):
    with safe_open(FIXTURES / name / "expected.safetensors", "np") as file:
        keys = file.keys()
        return {key: file.get_tensor(key) for key in keys}, FIXTURES / file.metadata()["target"]


def observed(target, drafter, output, **options):
    compile_artifact(target, drafter, output, Settings(**options), observed=True)
    return specc.load(output)


def draft_logits(model, drafts):
    """`[sequences, drafts, columns]`, from the last round."""
    return np.stack([rounds_of(model).memory.live(f"draft_logits{step}") for step in range(drafts)], 1)


def later_rounds(model, prompt, count):
    """Prefills in two chunks, then verifies drafts that are all right, all wrong, and right only at first.

    After each of those, yields the text up to the anchor, the `count` new drafts, and their logits.
    """
    text = prompt + model.generate(prompt, max_tokens=count + 6, draft_tokens=0, ignore_eos=True).token_ids
    rounds, start, common = (
        rounds_of(model),
        len(prompt),
        {"request": Request(prompt, 99), "draft_steps": count},
    )
    rounds.run([block(text, 0, 9, range(3), scored=0, **common)])
    (outcome,) = rounds.run([block(text, 9, start, range(3), scored=1, **common)])
    for accepted in (count, 0, 1):
        yield text[: start + 1], list(outcome.drafts.tokens), draft_logits(model, count)[0]
        stop = start + accepted + 1
        rows = text[:stop] + [int(text[stop] == 0)] * (count - accepted)
        (outcome,) = rounds.run([block(rows, start, len(rows), range(3), **common)])
        assert outcome.committed == text[start + 1 : stop + 1]
        start = stop
    yield text[: start + 1], list(outcome.drafts.tokens), draft_logits(model, count)[0]


def assert_speculation_changes_no_token(model, count):
    for options in ({}, {"temperature": 0.9, "seed": 5}):
        plain, *others = (
            [
                each.token_ids
                for each in model.generate([[5], tokens(29)], max_tokens=8, draft_tokens=n, **options)
            ]
            for n in (0, count, "auto")
        )
        assert others == [plain, plain]


def changed_copy(name, folder, config=None, tensors=None):
    """A value of None drops its key. A dict is merged into the one that is there."""
    shutil.copytree(FIXTURES / name, folder, copy_function=shutil.copyfile)
    settings = json.loads((folder / "config.json").read_text())
    for key, value in (config or {}).items():
        settings[key] = (settings.get(key) or {}) | value if isinstance(value, dict) else value
    (folder / "config.json").write_text(json.dumps({k: v for k, v in settings.items() if v is not None}))
    if tensors:
        weights = load_file(FIXTURES / name / "model.safetensors") | tensors
        save_file({k: v for k, v in weights.items() if v is not None}, folder / "model.safetensors")
    return folder
