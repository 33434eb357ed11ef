"""Writes `NAME-torch.tar.xz`: `torch` artifacts, whose plans name ops, and what they generate.

Run it from that release's checkout: PYTHONPATH=.:tests python store_torch.py NAME
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from kit import drafted
from random_drafters import drafter_of, small_target

import specc

KINDS = ("small model", "dflash", "peagle")  # between them, every way to lay out and gather rows


def generated(model):
    prompts, options = [[3, 14, 15, 9, 3, 14], [7]], {"temperature": 0.9, "seed": 5, "tree": True}
    results = model.generate(prompts, max_tokens=12, draft_tokens=2, **options)
    return [{"token_ids": each.token_ids, "drafts": drafted(each)} for each in results]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for kind in KINDS:
            options = {"backend": "torch", "weights": "bf16", "context": 24, "max_draft_tokens": 2}
            with specc.compile(small_target(), drafter_of(kind), Path(folder, kind), **options) as model:
                Path(folder, f"{kind}.json").write_text(json.dumps(generated(model)))
        shutil.make_archive(str(Path(__file__).with_name(f"{sys.argv[1]}-torch")), "xztar", folder)
