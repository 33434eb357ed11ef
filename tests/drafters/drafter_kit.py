"""Compiling the drafter fixtures, and watching a drafter's logits."""

import json
import shutil

import numpy as np
from kit import FIXTURES, rounds_of
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import specc
from specc.compiler.artifacts import compile_artifact
from specc.compiler.settings import Settings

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
