"""`specc inspect --graph` and `--profile`."""

import json
import random
from xml.etree import ElementTree

import pytest

from specc.cli import main
from specc.tools.inspection.drawing import draw, runs


def inspect(model, capsys, *options):
    assert main(["inspect", str(model.artifact.path), *options]) == 0
    return capsys.readouterr().out


def texts_in(drawing):
    return [each.text for each in ElementTree.fromstring(drawing).findall("{*}text")]


def test_the_drawing_shows_what_repeats_once(half_right, capsys):
    texts = texts_in(inspect(half_right, capsys, "--graph"))
    launches = half_right.artifact.manifest["entries"]["round"]["launches"]
    assert f"round: {launches} calls" in texts and len(texts) < launches
    assert "head_and_pick f32[101, 48]" in texts and any(each.endswith(" times") for each in texts)


def test_a_name_stays_text_in_the_drawing():
    assert texts_in(draw("<script>\x00&", {}))[0] == "<script>?&"


@pytest.mark.parametrize("seed", range(20))
def test_runs_spell_out_the_calls_again(seed):
    chooser = random.Random(seed)
    labels = [
        x for _ in range(5) for x in chooser.choices("abc", k=chooser.randint(1, 4)) * chooser.randint(1, 4)
    ]
    assert [x for run in runs(labels) for x in labels[run.start :][: run.length] * run.times] == labels


def test_the_profile_counts_every_matrix_of_a_round(half_right, capsys):
    kernels = json.loads(inspect(half_right, capsys, "--profile", "--json", "--threads", "1"))["kernels"]
    read = half_right.artifact.manifest["entries"]["round"]["weight_bytes"]
    assert sum(each["weight_bytes"] for each in kernels) == read
    assert {each["drafting"] for each in kernels} == {False, True}
    assert "ms a round" in inspect(half_right, capsys, "--profile", "--threads", "1")
