"""The typed manifest and plan: what reading them refuses, and the upgrade from format 1."""

import json
import random
import shutil
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import pytest
from scripted import MANIFEST, write_artifact

from specc.runtime.artifact import PLAN_FILE, open_artifact, seal, sealing
from specc.runtime.artifact.chat_format import ChatFormat
from specc.runtime.artifact.manifest import Manifest
from specc.runtime.artifact.plan import DrafterTraits, GpuPlan, plan_from_json
from specc.runtime.artifact.records import RecordError, from_json, to_json
from specc.runtime.errors import SpeccError
from specc.runtime.text.markup import HERMES, THINK


@pytest.fixture(scope="module")
def format_1(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(Path(__file__).parents[1] / "released" / "5b3c179.tar.xz", folder)
    return open_artifact(folder / "cuda-tvm")


def places(value, path=()):
    """The path to every value below this one."""
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, each in items:
        yield (*path, key)
        yield from places(each, (*path, key))


def test_format_1_gains_the_facts_that_it_left_unstated(format_1):
    plan, options = format_1.plan, format_1.metadata.options
    assert isinstance(plan, GpuPlan) and plan.loop is None
    assert plan.drafter == DrafterTraits(max_steps=2, drafts_in_blocks=True, reads_states=True)
    assert (options.max_sequences, options.max_batch_tokens) == (32, 288)
    assert format_1.metadata.inputs_key is None
    assert format_1.manifest == json.loads((format_1.path / "manifest.json").read_bytes())


def test_records_survive_json(format_1):
    assert plan_from_json(json.loads(to_json(format_1.plan))) == format_1.plan
    manifest = replace(format_1.metadata, inputs_key="abc")
    assert from_json(Manifest, json.loads(to_json(manifest))) == manifest


@pytest.mark.parametrize("seed", range(4))
def test_a_value_of_another_type_is_refused_by_its_path(format_1, seed):
    manifest = replace(MANIFEST, chat_format=ChatFormat(THINK, calls=HERMES))
    chooser, record = random.Random(seed), [format_1.plan, manifest][seed % 2]
    document = json.loads(to_json(record))
    paths = [each for each in places(document) if "special_tokens" not in each[:-1]]
    for *parents, key in chooser.sample(paths, 25):
        holder = document
        for each in parents:
            holder = holder[each]
        before, holder[key] = holder[key], chooser.choice([[[1.5]], {"": [[1.5]]}])
        if isinstance(before, dict | list):
            holder[key] = 1.5
        with pytest.raises(RecordError) as refusal:
            from_json(type(record), document)
        assert refusal.value.path[: len(parents)] == tuple(parents)
        holder[key] = before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda plan: plan.update(page_size="32"), "in program.json, page_size is '32', not a whole number;"),
        (lambda plan: plan.pop("drafter"), "in program.json, drafter is missing;"),
        (lambda plan: plan.update(executor="tpu"), "executor is not cpu, gpu or torch;"),
        (lambda plan: plan["columns"]["row"].append("lane"), "columns.row has the unknown column lane;"),
    ],
)
def test_a_sealed_plan_that_is_not_valid_is_one_line(tmp_path, change, message):
    folder = write_artifact(tmp_path / "model")
    change(plan := json.loads((folder / PLAN_FILE).read_bytes()))
    (folder / PLAN_FILE).write_text(json.dumps(plan))
    seal(folder, MANIFEST)
    with pytest.raises(SpeccError, match=message):
        open_artifact(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _, plan: plan["buffers"]["rows"].update(dtype="O"), "buffers.rows is not a matrix"),
        (lambda _, plan: plan["buffers"]["rows"].update(pitch=0), "buffers.rows is not a matrix"),
        (lambda _, plan: plan["buffers"]["rows"].update(capacity=2**40), "buffers.rows does not lie in"),
        (lambda _, plan: plan["buffers"].pop("page_table"), "buffers.page_table is missing"),
        (lambda _, plan: plan["counts"].update(rows=-4), "counts.rows does not lie in"),
        (lambda _, plan: plan["state"]["history"].update(extent=None), "state.history does not lie in"),
        (lambda _, plan: plan["entries"].pop("round"), "entries.round is missing"),
        (lambda _, plan: plan.update(page_bytes=0), "page_bytes is out of range"),
        (lambda _, plan: plan.update(arena_bytes=2**64), "arena_bytes does not fit"),
        (lambda _, plan: plan.update(entries=[]), "program.json is malformed"),
        (lambda files, _: files.pop("kernels.cubin"), "does not list kernels.cubin"),
        (lambda files, _: files.pop(PLAN_FILE), "does not list program.json"),
        (lambda files, _: files.update({"../a\nb": {}}), "a b is outside its folder"),
    ],
)
def test_a_sealed_artifact_that_contradicts_itself_is_one_line(tmp_path, format_1, change, message):
    folder, manifest = shutil.copytree(format_1.path, tmp_path / "model"), deepcopy(format_1.manifest)
    change(manifest["files"], plan := json.loads((folder / PLAN_FILE).read_bytes()))
    (folder / PLAN_FILE).write_text(json.dumps(plan))
    if PLAN_FILE in manifest["files"]:
        manifest["files"][PLAN_FILE] = vars(sealing.file_record(folder / PLAN_FILE))
    (folder / "manifest.json").write_text(json.dumps(manifest | {"checksum": sealing._checksum(manifest)}))
    with pytest.raises(SpeccError, match=message):
        open_artifact(folder)


def test_a_sealed_manifest_that_is_not_valid_is_one_line(tmp_path):
    with pytest.raises(SpeccError, match=r"in manifest\.json, options\.context is None, not a whole number;"):
        open_artifact(write_artifact(tmp_path / "model", context=None))
