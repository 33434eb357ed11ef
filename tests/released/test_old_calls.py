"""`torch` artifacts of format 1 call ops that have since merged, or changed their arguments."""

import json
import shutil
from pathlib import Path

import pytest
from store_torch import KINDS, generated

import specc


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch")
    shutil.unpack_archive(Path(__file__).with_name("5b3c179-torch.tar.xz"), folder)
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_they_give_their_ids_and_drafts(stored, kind):
    with specc.load(stored / kind) as model:
        assert generated(model) == json.loads((stored / f"{kind}.json").read_bytes())


def test_they_hold_every_call_that_is_respelled(stored):
    plans = (json.loads((stored / kind / "program.json").read_bytes()) for kind in KINDS)
    called = {step["op"] for plan in plans for step in plan["entries"]["round"]}
    assert called >= {"accepted_rows", "unread_rows", "block_rows", "extended_rows", "take_and_concat"}
    assert called >= {"attention", "write_cache", "move_entries"}
