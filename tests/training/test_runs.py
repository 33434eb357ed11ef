"""A run's course: budgets, checkpoints, several processes, and what it refuses."""

import json
import subprocess
import sys

import pytest
import torch
from kit import tiny
from tiers import in_tiers
from training_kit import assert_same_weights, prompt_file, samples_in, trained, weights_in

from specc import SpeccError
from specc.cli import main
from specc.training import folder, run, writers


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def _save_often(monkeypatch):
    monkeypatch.setattr(run, "_LEAST_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr("specc.training.publish.can_plot", lambda: False)


def dying_at(label, count):
    seen = []

    def bar(text, fraction):
        seen.extend([text] * text.startswith(label))
        if len(seen) == count:
            raise Killed

    return run.Reporter(bar=bar)


@pytest.mark.parametrize("kind", ["dflash", *in_tiers(["peagle", "dspark", "eagle3"])])
def test_resuming_equals_not_stopping(target, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "CHUNK", 4)
    options = {"kind": kind, "steps": 12, "optimizer": "adamw" if kind == "dflash" else "muon"}
    whole = trained(target, tmp_path / "whole", **options)
    for moment in (("Answered", 2), ("Training", 5), ("Training", 4)):
        with pytest.raises(Killed):
            trained(target, tmp_path / "parts", dying_at(*moment), cache_gb=0, **options)
    lines = []
    parts = trained(target, tmp_path / "parts", run.Reporter(lines.append), **options)
    assert lines[0] == "Resuming at step 6."
    assert_same_weights(tmp_path / "whole", tmp_path / "parts")
    assert [each | {"seconds": 0} for each in parts["history"]] == [
        each | {"seconds": 0} for each in whole["history"]
    ]


def test_a_kill_while_saving_leaves_the_last_checkpoint(target, tmp_path, monkeypatch):
    trained(target, tmp_path, steps=2)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*") if path.name != "training.json"}

    def half_saved(state, file):
        file.write(b"half")
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(torch, "save", half_saved)
        trained(target, tmp_path, steps=4)
    assert {path: path.read_bytes() for path in before} == before and not list(tmp_path.rglob(".*"))
    assert trained(target, tmp_path, steps=4)["history"][-1]["step"] == 4


def test_a_time_budget_cuts_the_answers_and_the_steps(target, tmp_path, monkeypatch):
    ticks = iter(range(10**6))
    for module in ("run", "loop", "corpus"):
        monkeypatch.setattr(
            f"specc.training.{module}.time", type("Clock", (), {"monotonic": lambda: next(ticks)})
        )
    monkeypatch.setattr(writers, "CHUNK", 4)
    summary = trained(target, tmp_path, steps=None, minutes=1.0, invent=1000, held_out=2)
    assert summary["corpus"]["seconds"] <= 20 and 4 < summary["corpus"]["samples"] < 40
    assert 60 <= summary["corpus"]["seconds"] + summary["history"][-1]["seconds"] <= 65
    (tmp_path / "run" / "checkpoint.pt").unlink()
    again = trained(target, tmp_path, steps=1, minutes=1.0, invent=1000, held_out=2)
    assert again["corpus"] == summary["corpus"]


def test_only_the_same_run_resumes_but_any_may_take_its_answers(target, tmp_path):
    out, prompts = tmp_path / "out", [prompt_file(tmp_path / "p.jsonl", 6)]
    trained(target, out, prompts=prompts)
    for model, changes, name in (
        (target, {"layers": 2}, "--layers"),
        (target, {"prompts": [prompt_file(tmp_path / "q.jsonl", 7)]}, "--prompts"),
        (tiny(seed=1), {}, "target"),
    ):
        with pytest.raises(SpeccError, match=f"holds a run with another {name};"):
            trained(model, out, **{"prompts": prompts} | changes)
    answers = {each.tokens.tobytes() for each in samples_in(out, False)}
    trained(target, tmp_path / "other", prompts=[out / "run" / "corpus"], seed=1)
    assert len(answers & {each.tokens.tobytes() for each in samples_in(tmp_path / "other", False)}) >= 4
    (out / "run" / "checkpoint.pt").unlink()
    trained(target, out, prompts=prompts, layers=2)
    assert "layers.1.mlp.up_proj.weight" in weights_in(out)


@pytest.mark.parametrize("name", ["run.json", "checkpoint.pt", "corpus/00000.jsonl"])
def test_a_damaged_file_is_named(target, tmp_path, name):
    trained(target, tmp_path)
    (path := tmp_path / "run" / name).write_bytes(path.read_bytes()[:-9])
    with pytest.raises(SpeccError, match=f"run/{name.partition('/')[0]} is damaged"):
        trained(target, tmp_path)


def test_other_files_other_runs_and_later_formats_are_left_alone(target, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(SpeccError, match="holds other files"):
        trained(target, tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("config.json", "mine")]
    record = (other := folder.RunFolder(tmp_path / "out")).claim({})
    with pytest.raises(SpeccError, match="another run is writing"):
        trained(target, tmp_path / "out")
    other.save_record(record | {"format_version": 2})
    other.release()
    with pytest.raises(SpeccError, match="upgrade specc"):
        trained(target, tmp_path / "out")


def test_a_loss_that_is_no_number_overwrites_nothing(target, tmp_path, monkeypatch):
    trained(target, tmp_path)
    before = (tmp_path / "model.safetensors").read_bytes()
    monkeypatch.setattr("specc.training.objective.distances", lambda found, *_: found.sum(-1) * torch.nan)
    with pytest.raises(SpeccError, match="lower --learning-rate"):
        trained(target, tmp_path, steps=30)
    assert (tmp_path / "model.safetensors").read_bytes() == before


def test_targets_that_cannot_teach_are_refused_and_block_no_other(target, tmp_path):
    for model, message in (
        (tiny("OPT", word_embed_proj_dim=16, ffn_dim=16), "differ in shape"),
        (tiny("Mamba"), "no plain cache"),
    ):
        with pytest.raises(SpeccError, match=message):
            trained(model, tmp_path)
    assert trained(target, tmp_path)["target"] == "LlamaForCausalLM"


@pytest.fixture(scope="module")
def saved_target(target, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "a`<b>"
    target.save_pretrained(path)
    return str(path)


@pytest.mark.parametrize(
    ("arguments", "prompts", "message"),
    [
        ("", None, "give --kind"),
        ("--kind medusa", None, "--kind must be one of"),
        ("--kind dflash --minutes nan", None, "--minutes must be a number"),
        ("--kind dflash --block 64", None, "--block must be a whole number from 2 to 63"),
        ("--init x --layers 2", None, "leave --layers out"),
        ("--kind dflash --taps 0,2", None, "after 0 to 1 layers"),
        ("--kind dflash --vocabulary 102", None, "has only 101 tokens"),
        ("--kind dflash", "", "p.jsonl has no prompts"),
        ("--kind dflash", '{"ids": [1]}\n{"ids": [1', "p.jsonl, line 2: not valid JSON"),
        ("--kind dflash", '{"ids": [1]}\n\n{"ids": [101]}', "p.jsonl, line 3: a token id in the prompt"),
        ("--kind dflash", '{"ids": [1], "answer": [-1]}', "p.jsonl, line 1: a token id in the answer"),
        ("--kind dflash", '{"prompt": "Hi"}', "p.jsonl, line 1: the target has no tokenizer"),
        ("--kind dflash --max-length 4", '{"ids": [1, 2, 3]}', "p.jsonl, line 1: no prompt leaves room"),
        ("--kind dflash", '{"ids": [1]}\n{"ids": [1]}', "two different prompts"),
    ],
)
def test_bad_input_gets_one_line_and_blocks_no_later_run(
    saved_target, arguments, prompts, message, tmp_path, capsys
):
    command = ["train", saved_target, "-o", str(tmp_path / "out"), *arguments.split()]
    if prompts is not None:
        (tmp_path / "p.jsonl").write_text(prompts)
        command += ["--prompts", str(tmp_path / "p.jsonl")]
    assert main(command) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_two_processes_share_the_answers_and_the_steps(saved_target, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--standalone"]
    options = (
        "--kind dspark --writer transformers --invent 20 --answer-tokens 9 --anchors 8 --batch 16 --block 3"
    )
    options += " --steps 60 --device cpu --json"
    command = [*launcher, "--local-addr", "127.0.0.1", "-m", "specc", "train", saved_target, "-o", tmp_path]
    done = subprocess.run([*command, *options.split()], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    summary = json.loads(done.stdout)
    first, *_, last = summary["history"]
    assert summary == json.loads((tmp_path / "training.json").read_text())
    assert (summary["corpus"]["samples"], summary["corpus"]["held_out"], last["anchors"]) == (16, 4, 60 * 32)
    assert last["rounds"] * last["tokens_per_round"] == pytest.approx(4 * 8)
    assert last["loss"] < 0.8 * first["loss"]
    assert done.stderr.count("Step 60 at") == 1 and "accepted" in done.stderr
    card = (tmp_path / "README.md").read_text()
    assert (
        "`a__b_`" in card and "<b>" not in card and f"{last['tokens_per_round']:.2f} tokens a round" in card
    )
    assert (tmp_path / "training.png").read_bytes().startswith(b"\x89PNG")
    assert not any(str(tmp_path.parent) in path.read_text() for path in tmp_path.glob("*.json"))


@pytest.mark.parametrize(
    ("accepted", "line"), [(0.0, "specc: warning: only 0%"), (0.6, "Try: specc compile")]
)
def test_only_a_drafter_that_is_accepted_is_recommended(accepted, line, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(run, "train", lambda *_: {"history": [{"acceptance": [accepted, 0.0]}]})
    assert main(["train", str(tmp_path), "-o", str(tmp_path / "run"), "--kind", "dflash"]) == 0
    assert capsys.readouterr().err.splitlines()[-1].startswith(line)


@pytest.mark.slow
def test_a_run_resumes_on_another_number_of_threads(target, tmp_path):
    assert trained(target, tmp_path, threads=1)["hardware"] == "1 CPU thread"
    assert trained(target, tmp_path, threads=2, steps=3)["hardware"] == "2 CPU threads"
