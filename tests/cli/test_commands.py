import io
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import scripted
from scripted import EOS, ScriptedEngine, compiler_module, ids_of, loading_module, write_artifact

from specc import __version__
from specc.cli import main
from specc.cli.compile import default_output
from specc.compiler.settings import Settings
from specc.runtime.engine.request import SamplingParams


@pytest.fixture(autouse=True)
def engine(tmp_path, monkeypatch):
    engine = ScriptedEngine()
    monkeypatch.setitem(sys.modules, "specc.runtime.loading", loading_module(engine))
    monkeypatch.chdir(tmp_path)
    write_artifact("chat")
    write_artifact("bare", tokenizer=False)
    Path("p.jsonl").write_text('{"prompt": "Hi", "category": "[/a]"}\n{"ids": [1], "category": "b"}\n"Ho"')
    return engine


@pytest.fixture
def specc(capsys, monkeypatch):
    def specc(command, stdin=b"", status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        assert main(command.split()) == status
        return capsys.readouterr()

    return specc


def spawn(command, **pipes):
    return subprocess.Popen([sys.executable, scripted.__file__, *command.split()], text=True, **pipes)


def prompts_seen(engine):
    return [bytes(request.prompt[1:]).decode() for request in engine.submitted]


def test_run_prints_the_answer_and_its_speed_apart(specc):
    out, err = specc("run chat Hi --top-k 5 --seed 3 --max-tokens 5")
    assert out == "Hello\n"
    assert err.startswith("[5 tokens, ")
    assert err.endswith("seed 3, cut at the length limit]\n")


def test_run_with_tools(specc, engine):
    write_artifact("roomy", context=4096)
    Path("tools.json").write_text('[{"name": "go"}]')
    engine.script = [*ids_of('<tool_call>\n{"name": "go", "arguments": {}}\n</tool_call>'), EOS]
    out, err = specc("run roomy --tools tools.json --tool-choice go --json", stdin=b"Go\nAgain")
    assert [json.loads(line)["tool_calls"][0]["name"] for line in out.splitlines()] == ["go", "go"]
    assert err.startswith("specc: warning: The chat template shows no format")
    assert prompts_seen(engine)[1].endswith("</tool_call>;u:Again;a:")
    assert "not among the tools" in specc("run roomy Go --tools tools.json --tool-choice x", status=1).err
    assert "not a JSON Schema" in specc("run roomy Go --json-schema tools.json", status=1).err


def test_run_as_json(specc):
    result = json.loads(specc("run chat Hi --json --stop ll --top-logprobs 1").out)
    assert (result["text"], result["token_ids"], result["finish_reason"]) == ("He", ids_of("Hell"), "stop")
    assert result["stats"]["rounds"] == [{"drafted": ids_of("ell"), "accepted": 3}]
    assert result["logprobs"][0]["top"] == [{"token_id": ord("H"), "logprob": -0.5}]


def test_every_flag_reaches_the_engine(specc, engine):
    specc(
        "run chat Hi --system Be --max-tokens 9 --min-tokens 2 --temperature 0.5 --top-k 4 --top-p 0.9 "
        "--min-p 0.1 --repetition-penalty 1.1 --frequency-penalty -0.2 --presence-penalty 0.3 --seed 8 "
        '--logit-bias 5=-1 --ignore-eos --draft-tokens 2 --threads 1 --chat-template-kwargs {"cue":"!"}'
    )
    (request,) = engine.submitted
    assert prompts_seen(engine) == ["s:Be;u:Hi;!a:"]
    assert request.sampling == SamplingParams(0.5, 4, 0.9, 0.1, 1.1, -0.2, 0.3, {5: -1.0}, seed=8)
    assert (request.max_tokens, request.min_tokens, request.end_ids, request.draft_tokens) == (9, 2, (), 2)
    assert (engine.threads, engine.closed) == (1, 1)


def test_without_a_tokenizer_ids_go_in_and_out(specc):
    assert specc("run bare --ids 1,2 --max-tokens 2").out == "72,101\n"
    assert json.loads(specc("run bare --json", stdin=b"1 2\n").out)["text"] is None


def test_piped_lines_are_turns_of_one_chat(specc, engine):
    assert specc("run chat", stdin=b"\xef\xbb\xbfHi\r\n\r\nMore").out == "Hello there.\n" * 2
    assert prompts_seen(engine) == ["u:Hi;a:", "u:Hi;a:Hello there.;u:More;a:"]


@pytest.mark.parametrize(
    ("arguments", "piped", "prompt"),
    [
        ("Why?", b"\xef\xbb\xbfA\r\nB\n", "u:A\nB\n\nWhy?;a:"),
        ("Why?", b"\n", "u:Why?;a:"),
        ("-", b"A\nB", "u:A\nB;a:"),
        ("- --raw", b" A\n", " A\n"),
    ],
)
def test_piped_text_is_part_of_the_prompt(specc, engine, arguments, piped, prompt):
    specc(f"run chat {arguments}", stdin=piped)
    assert prompts_seen(engine) == [prompt]


def test_piped_text_that_is_empty_endless_or_not_text_is_refused(specc):
    assert "prompt is empty" in specc("run chat -", status=1).err
    assert "input is too long" in specc("run chat Hi", stdin=b"y\n" * 10_000, status=1).err
    assert "not valid Unicode" in specc("run chat Hi", stdin=b"\xff", status=1).err


def test_only_a_dash_waits_for_an_idle_pipe(engine, monkeypatch, capsys):
    monkeypatch.setattr("specc.cli.piped._WAIT_SECONDS", 0)
    reader, writer = os.pipe()
    with os.fdopen(reader) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        assert main(["run", "chat", "Hi"]) == 0
        assert "ignored; the prompt `-` waits" in capsys.readouterr().err
        threading.Timer(0.1, lambda: (os.write(writer, b"Late"), os.close(writer))).start()
        assert main(["run", "chat", "-"]) == 0
    assert prompts_seen(engine) == ["u:Hi;a:", "u:Late;a:"]


def test_special_tokens_in_a_turn_are_text_unless_asked_for(specc, engine):
    specc("run chat </s>")
    specc("run chat </s> --parse-special-tokens")
    assert [each.prompt[3:-3] for each in engine.submitted] == [ids_of("</s>"), [EOS]]


def test_raw_lines_stand_alone(specc, engine):
    specc("run chat --raw", stdin=b"Hi\nMore\n")
    assert prompts_seen(engine) == ["Hi", "More"]


def test_a_long_chat_forgets_its_earliest_turns(specc, engine):
    assert "forgotten" in specc("run chat --system Be", stdin="\n".join("0123456789").encode()).err
    assert prompts_seen(engine)[-1].startswith("s:Be;u:5;")


def test_control_sequences_are_disarmed_only_on_a_terminal(specc, engine, monkeypatch):
    engine.script = [*ids_of("[/b]\x1b[2J\x9b"), EOS]
    assert specc("run chat Hi").out == "[/b]\x1b[2J\x9b\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert specc("run chat Hi").out == "[/b]\\x1b[2J\\x9b\n"


def test_a_chat_on_a_terminal_survives_a_bad_turn():
    keyboard, terminal = os.openpty()
    os.write(keyboard, b"x" * 200 + b"\nHi\n\x04")
    process = spawn("run chat", stdin=terminal, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    out, err = process.communicate(timeout=60)
    os.close(keyboard)
    os.close(terminal)
    assert (process.returncode, out) == (0, "Hello there.\n")
    assert "too long" in err


def test_ctrl_c_is_quiet():
    process = spawn(
        "run chat --json",
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits "ignore"
    )
    print("Hi", file=process.stdin, flush=True)
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert process.wait(timeout=60) == 130
    assert process.communicate()[1] == ""


@pytest.mark.parametrize("command", ["run chat Hi", "inspect chat", "bench chat --prompts p.jsonl"])
def test_a_closed_pipe_is_quiet(command):
    reader, writer = os.pipe()
    os.close(reader)
    process = spawn(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert process.communicate(timeout=60)[1] == ""


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_standard_output_is_one_line():
    with Path("/dev/full").open("w") as full:
        _, err = spawn("run chat Hi", stdout=full, stderr=subprocess.PIPE).communicate(timeout=60)
    assert err == "specc: error: [Errno 28] No space left on device\n"


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("frobnicate", 2, "No such command"),
        ("run", 2, "MODEL"),
        ("run chat Hi --nope", 2, "see `specc run --help`"),
        ("run chat Hi --max-tokens many", 2, "--max-tokens"),
        ("run [/missing] Hi", 1, "no artifact at [/missing]"),
        ("run chat", 1, "prompt is empty"),
        ("run chat --temperature nan", 1, "temperature must be"),
        ("run chat Hi --ids 1", 1, "not both"),
        ("run chat --ids 1,,2", 1, "--ids must be token ids"),
        ("run chat --ids 1 --system Be", 1, "do not apply"),
        ("run chat Hi --raw --system Be", 1, "needs a chat template"),
        ("run chat Hi --logprobs", 1, "add --json"),
        ("run chat Hi --logit-bias 5", 1, "ID=BIAS"),
        ("run chat Hi --chat-template-kwargs {", 1, "must be JSON"),
        ("run chat Hi --draft-tokens -1", 1, "draft_tokens must be"),
        ("run chat Hi --threads 0", 1, "threads must be"),
        ("run bare Hi", 1, "no tokenizer"),
        ("bench chat", 2, "--prompts"),
        ("bench chat --prompts p.jsonl --limit 0", 2, "--limit"),
        ("bench chat --prompts p.jsonl --draft-tokens 8", 1, "error: draft_tokens is 8"),
        ("bench bare --prompts p.jsonl", 1, "p.jsonl, line 1: this artifact has no tokenizer"),
        ("inspect .", 1, "not a specc artifact"),
        ("compile m --end-ids eos", 1, "--end-ids must be"),
    ],
)
def test_a_user_error_is_one_line(specc, command, status, message):
    out, err = specc(command, status=status)
    assert (out, err.count("\n")) == ("", 1)
    assert err.startswith("specc: error: ")
    assert message in err


def test_help_and_version(specc):
    assert "inspect" in specc("").out
    assert specc("--version").out == f"specc {__version__}\n"


def test_bench_warms_up_then_takes_turns(specc, engine):
    report = json.loads(specc("bench chat --prompts p.jsonl --limit 2 --draft-tokens 5 --json").out)
    assert [request.draft_tokens for request in engine.submitted] == [0, 5, 0, 5, 5, 0]
    assert (report["format_version"], report["identical"], report["tokens_per_round"]) == (1, True, 6)
    assert report["speedup"] == report["tokens_per_second"] / report["plain_tokens_per_second"]
    assert report["speedup_spread"]["max"] == max(run["speedup"] for run in report["runs"])
    assert list(report["categories"]) == ["[/a]", "b"]


def test_bench_names_the_outputs_that_differ(specc, engine):
    submit = engine.submit

    def go_wrong_on_the_second_prompt(request):
        engine.script = [65 if request.prompt == [1] and request.draft_tokens is None else 66, EOS]
        submit(request)

    engine.submit = go_wrong_on_the_second_prompt
    assert "for these prompts: 2." in specc("bench chat --prompts p.jsonl").out


def test_bench_with_nothing_decoded_has_no_rates(specc):
    lines = specc("bench chat --prompts p.jsonl --max-tokens 1").out.splitlines()
    assert ["[/a]", "1", "-", "-", "-", "-", "1.00"] in [line.split() for line in lines]


def test_inspect(specc):
    write_artifact("odd", name="[/x]\x1b[2J")
    out = specc("inspect odd").out
    for fact in ["[/x]\\x1b[2J, 1.7M parameters in bf16", "5.0 MiB with one full context", "raise_linear"]:
        assert fact in out
    assert json.loads(specc("inspect odd --json").out)["options"]["context"] == 128


def test_compile_passes_its_options_and_prints_the_memory_plan(specc, monkeypatch):
    calls = []
    monkeypatch.setitem(sys.modules, "specc.compiler.pipeline", compiler_module(calls))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    for name in ("Big-1.7B", "small"):
        Path("org", name).mkdir(parents=True)
    out, err = specc("compile org/Big-1.7B --draft org/small --end-ids 2,3 --isa avx2 --trust-code")
    assert calls[0].draft == "org/small"
    assert calls[0].settings == Settings(end_ids=[2, 3], isa="avx2", trust_code=True)
    assert "8.0 KiB a token" in out
    assert "specc run Big-1.7B.specc" in err


@pytest.mark.parametrize(
    ("model", "output"),
    [("a/model.pt", "model.specc"), ("a/b/", "b.specc"), ("a/b:Q8_0@refs/pr/1", "b-Q8_0.specc")],
)
def test_the_default_output_is_named_after_the_model(model, output):
    assert default_output(model) == Path(output)
