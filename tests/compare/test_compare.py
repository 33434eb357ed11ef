"""`specc compare` from the command line, and its files as a browser and a spreadsheet read them."""

import csv
import io
import json
import shlex
import shutil
from contextlib import redirect_stdout
from types import SimpleNamespace

import pytest
import torch
import transformers
from kit import VOCABULARY
from tokenizers import Tokenizer, models, pre_tokenizers

import specc
from specc.cli import main
from specc.runtime.result import Round
from specc.runtime.speculation.profiler import Profiler
from specc.tools.compare import figures, intervals, precisions, repeats, verdict
from specc.tools.compare.meter import Meter

# Every token is markup, and starts like a formula.
WORDS = [f"=<img/src=x/onerror=document.title='{i}'></pre>" for i in range(VOCABULARY)]


def compare(*words):
    with redirect_stdout(printed := io.StringIO()):
        assert main(["compare", *map(str, words), "--repeats", "3", "--threads", "1"]) == 0
    return printed.getvalue()


@pytest.fixture(scope="module")
def folder(tmp_path_factory, target, near_miss):
    folder = tmp_path_factory.mktemp("compare")
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, WORDS[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    for name, model in (("my target", target), ("@near", near_miss)):
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder / name)
        model.save_pretrained(folder / name)
    (folder / "prompts.txt").write_text(f"{WORDS[5]} {WORDS[9]}\n{WORDS[1]}\n")
    return folder


@pytest.fixture(scope="module")
def printed(folder):
    options = (
        "--max-tokens 40 --draft-tokens 3,auto --without merge_projections --batch 1,2 --temperature 0,0.7"
    )
    paths = ("--draft", folder / "@near", "--prompts", folder / "prompts.txt", "-o", folder / "report")
    return compare(folder / "my target", *paths, *options.split())


@pytest.fixture(scope="module")
def report(folder, printed):
    return json.loads((folder / "report" / "report.json").read_text())


def test_every_variant_is_measured_in_every_case(report, folder):
    assert sorted(path.name for path in (folder / "report").iterdir()) == [
        f"report.{x}" for x in ("csv", "html", "json")
    ]
    assert [(each["batch"], each["temperature"]) for each in report["cases"]] == [
        (1, 0),
        (1, 0.7),
        (2, 0),
        (2, 0.7),
    ]
    for case in report["cases"]:
        rows = {row["name"]: row for row in case["variants"]}
        names = ("fused", "separate", "looped", "fused, without merge_projections")
        fused, separate, looped, unmerged = fixed = [rows[f"{name}, 3 drafts"] for name in names]
        assert len(rows) == 8 and all(row["equals_plain"] and not row["divergence"] for row in rows.values())
        assert rows["plain"]["tokens_per_round"] == 1 < fused["tokens_per_round"] < 4
        assert (
            all(row["acceptance"] == fused["acceptance"] for row in fixed) and len(fused["acceptance"]) == 3
        )
        assert looped["calls_per_round"] < 0.3 and (
            fused["calls_per_round"],
            separate["calls_per_round"],
        ) == (1, 3)
        assert fused["launches_per_round"] < min(
            unmerged["launches_per_round"], separate["launches_per_round"]
        )
        assert fused["weight_bytes_per_round"] > 3 * rows["plain"]["weight_bytes_per_round"]
        assert [row["verdict"] for row in rows.values()].count("fastest") == 1


def test_a_tree_s_drafts_count_at_their_depth():
    rounds = [
        Round(drafted=[1, 2, 3, 4], accepted=1, parents=[-1, -1, 1, -1]),
        Round(drafted=[1, 2, 3], accepted=2, parents=[-1, 0, -1]),
        Round(drafted=[1], accepted=0),
    ]
    result = SimpleNamespace(stats=SimpleNamespace(rounds=rounds), token_ids=[0] * 7)
    assert figures._acceptance([result]) == {"tokens_per_round": 2, "acceptance": [2 / 3, 1 / 2]}
    kinds = " ".join(each["kind"] for each in figures._sample(result, None))
    assert kinds == "own accepted own accepted accepted own corrected"


@pytest.mark.slow
def test_auto_drafts_trees_from_measured_costs_as_a_server_does(folder, tmp_path, monkeypatch):
    blocks, run = [], Meter.run
    monkeypatch.setattr(Meter, "run", lambda meter, given: (blocks.extend(given), run(meter, given))[1])
    monkeypatch.setattr(Profiler, "_read", lambda *_: int("no table is stored"))
    options = "--fusion fused --draft-tokens auto --max-tokens 12 --json"
    report = json.loads(
        compare(folder / "my target", "--draft", folder / "@near", "-o", tmp_path, *options.split())
    )
    assert any(each.request.cached_tokens is None for each in blocks)  # the profiler's
    assert {
        each.request.tree for each in blocks if each.request.draft_tokens is None and each.request.token_ids
    } == {True}
    assert report["variants"][1]["compile_options"]["max_tree_tokens"] == 15


def test_the_verdict_and_its_reasons_come_first(report, printed, folder):
    said, page = report["verdict"], (folder / "report" / "report.html").read_text()
    assert printed.startswith("\n".join([said["text"], *said["reasons"]]))
    assert report["winner"]["name"] in said["text"] and page.index(said["text"]) < page.index("<table>")
    assert report["repeats"] == 3 and ("too noisy to tell" in said["text"]) != said["is_settled"]
    for row in report["cases"][0]["variants"]:
        assert row["time_to_first_token"]["low"] > 0 and row["kl_divergence"] is None


def test_it_ends_with_a_command_that_compiles_the_winner(report, printed, tmp_path):
    assert printed.splitlines()[-1] == report["winner"]["command"]
    assert main([*shlex.split(report["winner"]["command"])[1:], "-o", str(tmp_path / "out")]) == 0
    (winner,) = (each for each in report["variants"] if each["name"] == report["winner"]["name"])
    with specc.load(tmp_path / "out") as model:
        assert model.artifact.manifest["options"]["fusion"] == winner["compile_options"]["fusion"]


def test_no_cell_of_the_table_is_a_formula(report, folder):
    with (folder / "report" / "report.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 32 and not any(
        cell.startswith(tuple("=+-@")) for row in rows for cell in row.values()
    )
    assert (rows[1]["drafter"], rows[1]["sample_prompt"]) == ("'@near", f"'{WORDS[5]} {WORDS[9]}")
    assert float(rows[1]["speedup"]) == report["cases"][0]["variants"][1]["speedup"]["value"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
@pytest.mark.slow
def test_the_page_in_a_browser(report, folder):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page, asked = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.on("request", lambda request: asked.append(request.url))
        page.goto(address := (folder / "report" / "report.html").as_uri())
        assert (asked, page.title(), page.locator("img").count()) == (
            [address],
            "specc compare: my target",
            0,
        )
        assert page.locator(".prompt").first.inner_text() == f"{WORDS[5]} {WORDS[9]}"
        answer = page.locator(".answer").first
        assert len(words := answer.inner_text().split()) == 40 and set(words) <= set(WORDS)
        colours = {
            answer.locator(f".{kind}").first.evaluate("each => getComputedStyle(each).backgroundColor")
            for kind in ("accepted", "corrected", "own")
        }
        assert len(colours) == 3
        bars = page.locator("svg[aria-label='Tokens a second'] rect").all()[:8]
        rates = [row["tokens_per_second"]["value"] for row in report["cases"][0]["variants"]]
        widths = [each.bounding_box()["width"] for each in bars]
        assert [each / max(widths) for each in widths] == pytest.approx(
            [x / max(rates) for x in rates], abs=0.01
        )


def test_random_weights_and_forced_acceptance_are_labelled(folder, tmp_path):
    shutil.copy(folder / "my target" / "config.json", tmp_path)
    options = (
        "--random-weights --force-acceptance 1 --fusion fused --draft-tokens 3 --context 20 --max-tokens 21"
    )
    printed = compare(tmp_path, "-o", tmp_path / "report", *options.split())
    for text in (
        printed,
        *((tmp_path / "report" / f"report.{x}").read_text() for x in ("csv", "html", "json")),
    ):
        assert "Random weights" in text and "Forced acceptance" in text
    (case,) = json.loads((tmp_path / "report" / "report.json").read_text())["cases"]
    assert (case["variants"][1]["tokens_per_round"], len(case["sample_prompt"].split())) == (4, 20)


def test_precisions_that_part_ways_show_where_and_by_how_little(folder, tmp_path):
    options = "--weights f32,bf16 --fusion fused --draft-tokens 2 --max-tokens 140 --json"
    paths = ("--prompts", folder / "prompts.txt", "-o", tmp_path)
    report = json.loads(compare(folder / "my target", *paths, *options.split()))
    exact, rounded, *drafting = rows = report["cases"][0]["variants"]
    assert all(row["equals_plain"] for row in rows) and exact["divergence"] is None
    assert rounded["divergence"]["from"] == "plain, f32" and 0 < rounded["divergence"]["logit_gap"] < 0.2
    found = rounded["kl_divergence"]
    assert [row["kl_divergence"] for row in (exact, *drafting)] == [None, None, found]
    assert (found["from"], found["tokens"]) == ("plain, f32", 280) and 0.9 < found["same_top_token"] < 1
    assert 1e-6 < found["nats"] < 1e-2
    report["winner"]["name"] = rounded["name"]
    assert f"from plain, f32 is {found['nats']:.2g} nats" in " ".join(verdict.verdict(report)["reasons"])


def test_kl_divergence_is_from_the_precise_model_and_survives_a_token_that_is_ruled_out():
    p, q = torch.tensor([[0.75, 0.25, 0.0], [0.4, 0.6, 0.0]])
    expected = float(torch.distributions.kl_divergence(*map(torch.distributions.Categorical, (p, q))))
    assert precisions.compared(p.log()[None], q.log()[None] + 3).tolist() == [[pytest.approx(expected), 0]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--without fuse", "fused has no pass 'fuse'"),
        ("--batch 1,many", "--batch must be numbers"),
        ("--batch 17", "--batch"),
        ("--repeats 1", "--repeats"),
        ("--budget -1", "--budget"),
        ("--fusion looped --force-acceptance 0.5", "leave looped out"),
        ("--without all --weights f32,bf16,f16 --backend tvm,torch", "over 64 programs"),
    ],
)
def test_bad_options_are_refused_before_the_model_is_read(options, message, tmp_path, capsys):
    assert main(["compare", str(tmp_path), "-o", str(tmp_path), *options.split()]) == 1
    assert message in capsys.readouterr().err


def test_a_report_of_another_program_is_kept(tmp_path, capsys):
    (tmp_path / "report.csv").write_text("mine")
    assert main(["compare", str(tmp_path), "-o", str(tmp_path)]) == 1
    assert "is not from specc compare" in capsys.readouterr().err
    assert (tmp_path / "report.csv").read_text() == "mine"


def test_a_difference_is_claimed_only_beyond_the_noise():
    drifting = [100.0, 150.0, 70.0, 120.0]
    assert (
        figures._verdict(False, intervals.ratio([99, 153, 69, 119], drifting)) == "no measurable difference"
    )
    assert figures._verdict(False, intervals.ratio([0.98 * x for x in drifting], drifting)) == "2.0% slower"
    assert intervals.interval([1, 4]) == pytest.approx({"value": 2, "low": 2**-11.706, "high": 2**13.706})


class NoisyTrial:
    """A repeat takes a second. The second variant has `share` of the first's speed, give or take `noise`."""

    def __init__(self, share, noise):
        self.variants, self.share, self.noise, self.clock = ["first", "second"], share, noise, 0
        self.records = {each: SimpleNamespace(rates=[]) for each in self.variants}

    def warm_up(self):
        pass

    def repeat(self):
        self.clock += 1
        self.records["first"].rates.append(100.0)
        self.records["second"].rates.append(100 * self.share * (1 + self.noise) ** (-1) ** self.clock)


@pytest.mark.parametrize(
    ("share", "noise", "budget", "count", "start"),
    [
        (0.5, 0.1, 99, 4, "Deploy first"),
        (0.999, 0.01, 99, 4, "Deploy first"),
        (0.93, 0.1, 99, 16, "Deploy first"),
        (0.93, 0.1, 2.5, 6, "It is too noisy to tell first from: second"),
        (0.93, 0.1, 0, 4, "It is too noisy to tell first from: second"),
    ],
)
def test_it_repeats_until_it_can_tell_or_the_budget_is_spent(share, noise, budget, count, start, monkeypatch):
    trial = NoisyTrial(share, noise)
    monkeypatch.setattr(repeats, "time", SimpleNamespace(monotonic=lambda: trial.clock))
    assert repeats.measure([trial], 4, budget, lambda *_: None) == count
    usual = {"tokens_per_second": {"value": 100}, "time_to_first_token": {"value": 1}, "kl_divergence": None}
    said = verdict.verdict(
        {
            "variants": [{"name": each, "plain": None} for each in trial.variants],
            "cases": [{"variants": [usual | {"repeats": each.rates} for each in trial.records.values()]}],
            "winner": {"name": "first"},
        }
    )
    assert said["text"].startswith(start) and said["ties"] == ["second"] * (share > 0.99)
