"""Writes what a release must leave readable, as `NAME.tar.xz`, and its public surface, as `NAME.json`.

Run it from that release's checkout: PYTHONPATH=.:tests:tests/training python store.py NAME
"""

import json
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from random_drafters import small_target
from surface import public_surface
from training_kit import trained

import specc
from specc.training import run

PROMPT, OPTIONS = [3, 14, 15, 9], {"max_tokens": 5, "temperature": 0.9, "seed": 5, "draft_tokens": 2}


def interrupt(text, fraction):
    if text == "Training" and fraction > 0.5:
        raise KeyboardInterrupt


def store(folder):
    small_target().save_pretrained(target := folder / "target")
    trained(target, folder / "drafter", steps=8)
    shutil.rmtree(folder / "drafter" / "run")
    run._LEAST_SECONDS_BETWEEN_SAVES = 0
    with suppress(KeyboardInterrupt):
        trained(target, folder / "interrupted", run.Reporter(bar=interrupt), steps=8)
    options = {"draft": folder / "drafter", "context": 40, "max_draft_tokens": 2}
    for backend, arch in (("tvm", "sm_90"), ("triton", "sm_90")):
        specc.compile(
            target, output=folder / f"cuda-{backend}", device="cuda", backend=backend, arch=arch, **options
        )
    result = specc.compile(target, backend="torch", **options).generate(PROMPT, **OPTIONS)
    drafts = [each.drafted for each in result.stats.rounds]
    expected = {"prompt": PROMPT, "options": OPTIONS, "token_ids": result.token_ids, "drafts": drafts}
    (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    name = Path(__file__).with_name(sys.argv[1])
    name.with_suffix(".json").write_text(json.dumps(public_surface(), indent=0) + "\n")
    with tempfile.TemporaryDirectory() as temporary:
        store(Path(temporary))
        for picture in Path(temporary).rglob("*.png"):
            picture.unlink()
        shutil.make_archive(str(name), "xztar", temporary)
