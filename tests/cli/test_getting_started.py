"""A model is compiled once, and again whenever anything that it was made from changes."""

import json
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
from scripted import ScriptedEngine, compiler_module, loading_module, write_artifact

from specc import cache
from specc.cli import main
from specc.compiler import settings


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setitem(sys.modules, "specc.compiler.pipeline", compiler_module(calls))
    monkeypatch.setitem(sys.modules, "specc.runtime.loading", loading_module(ScriptedEngine()))
    monkeypatch.setattr(huggingface_hub, "model_info", lambda repo, **_: pytest.fail(f"asked for {repo}"))
    monkeypatch.setenv("SPECC_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    for name in ("target", "small", "words"):
        Path(name).mkdir()
        Path(name, "config.json").write_text("{}")
        Path(name, "model.safetensors").write_bytes(b"\2\0\0\0\0\0\0\0{}")
    Path("model.py").write_text("import torch")
    Path("text.csv").write_text("text\nHi")
    Path("p.jsonl").write_text('"Hi"')
    return calls


@pytest.fixture
def specc(compiles, capsys):
    def specc(command, status=0):
        assert main(command.split()) == status
        return capsys.readouterr()

    return specc


def test_run_and_bench_share_one_compile(specc, compiles):
    first = specc("run target Hi --draft small --weights int8")
    again = specc("run ./target Hi --draft small --weights int8")
    specc("bench target --prompts p.jsonl --weights int8 --draft small")
    assert first.out == again.out == "Hello there.\n"
    assert "Compiling target" in first.err and "Compiling" not in again.err
    assert [(each.draft, each.settings.weights) for each in compiles] == [("small", "int8")]
    specc("run target Hi --draft small")
    specc("run target/model.safetensors Hi")
    assert len(compiles) == 3


@pytest.mark.parametrize(
    "file",
    ["target/model.safetensors", "target/tokenizer.json", "small/model.safetensors", "words/vocab.json"],
)
@pytest.mark.parametrize("command", ["compile target", "run target Hi"])
def test_a_changed_file_compiles_again(specc, compiles, command, file):
    command += " --draft small --tokenizer words"
    specc(command)
    specc(command)
    assert len(compiles) == 1
    Path(file).write_text("22")
    specc(command)
    assert len(compiles) == 2


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("adapter_config.json", {"base_model_name_or_path": "target"}),
        ("config.json", {"speculators_config": {"verifier": {"name_or_path": "target"}}}),
        ("config.json", {"target_model_name_or_path": "target"}),
    ],
)
def test_so_does_a_change_in_a_model_that_a_config_names(specc, compiles, file, content):
    Path("small", file).write_text(json.dumps(content))
    specc("compile small")
    assert "Already up to date" in specc("compile small").err
    Path("target/model.safetensors").write_text("22")
    assert "Compiled in" in specc("compile small").err


def test_a_hub_model_is_known_by_its_commit(specc, compiles, monkeypatch):
    snapshot = Path("target")
    monkeypatch.setattr("specc.frontend.sources.hub.download", lambda *_, **__: snapshot)
    specc("run owner/name Hi")
    Path("target/model.safetensors").unlink()
    specc("run owner/name Hi")
    assert len(compiles) == 1
    snapshot = Path("small")
    specc("run owner/name Hi")
    assert len(compiles) == 2


def test_another_cpu_or_compiler_compiles_again(specc, compiles, monkeypatch):
    specc("compile target")
    monkeypatch.setattr("specc.compiler.cache.cpu_features", lambda: {"neon"})
    specc("compile target")
    monkeypatch.setattr("specc.compiler.cache.generator_key", lambda *_: "newer")
    specc("compile target")
    assert len(compiles) == 3


@pytest.mark.parametrize("flag", ["--trust-code", "--check-passes", "--dump-ir ir", "--passes own.py:own"])
def test_what_runs_the_user_s_code_or_watches_the_compile_is_never_skipped(specc, compiles, flag):
    specc(f"compile target {flag}")
    specc(f"compile target {flag}")
    assert len(compiles) == 2


def test_a_tool_template_compiles_again_and_a_thread_count_does_not(specc, compiles):
    specc("compile target --threads 3")
    specc("compile target --threads 1")
    assert [each.threads for each in compiles] == [3]
    Path("target/additional_chat_templates").mkdir()
    Path("target/additional_chat_templates/tool_use.jinja").write_text("tools")
    specc("compile target")
    assert len(compiles) == 2


def test_a_drafter_may_be_named_by_its_config(specc, compiles):
    specc("compile target --draft small/config.json")
    assert [each.draft for each in compiles] == ["small/config.json"]


def test_a_damaged_artifact_is_rebuilt(specc, compiles):
    for _ in range(2):
        specc("compile target -o out")
        assert specc("run target Hi").out == "Hello there.\n"
        for folder in (Path("out"), cache.entries(["artifacts"])[0].path):
            (folder / "tokenizer.json").write_text("{")
    assert len(compiles) == 4


@pytest.mark.parametrize("name", ["smol", "build/smool", "biuld/smol", "gone/x.specc", "./a/b", "a/b/c"])
def test_a_mistyped_artifact_is_not_sent_to_the_hub(specc, name):
    write_artifact("build/smol")
    assert "no artifact at" in specc(f"run {name} Hi", status=1).err


def test_an_artifact_takes_no_compile_options(specc):
    write_artifact("smol")
    assert "compiled already; leave --draft out" in specc("run smol Hi --draft small", status=1).err
    assert "is a file, not a specc artifact" in specc("run smol/tokenizer.json Hi", status=1).err


def test_the_cache_is_listed_and_cleared(specc, compiles):
    specc("run target Hi --draft small")
    cache.write("kernels", cache.key_of(1), "a kernel", b"code")
    listing = specc("cache").out
    assert "target, draft small, cpu" in listing and "kernels (1)" in listing and "50 GB" in listing
    specc("cache clear --kind kernels")
    assert [each["kind"] for each in json.loads(specc("cache list --json").out)["entries"]] == ["artifacts"]
    assert "Removed" in specc("cache clear").err
    specc("run target Hi --draft small")
    assert len(compiles) == 2


BAD_ARGUMENTS = {
    "compile target --weights int3": "int3",
    "compile target --context 1": "context must be",
    "compile target --taps -1": "each of taps",
    "compile target --emit pdf": "pdf",
    "compile target --arch sm_90": "add --device cuda",
    "compile target --tuning aggressive": "add --device cuda",
    "compile gone.pt": "does not exist",
    "compile target --draft ./gone": "does not exist",
    "compile target -o small": "not a specc artifact",
    "run target Hi --device tpu": "tpu",
    "run target Hi --temperature -1": "temperature must be",
    "run target Hi --threads 0": "threads must be",
    "bench target --prompts gone.jsonl": "gone.jsonl",
    "serve target --port 0 --draft-tokens many": "draft_tokens must be",
    "run target Hi --gpu -1": "--gpu",
    "compare target -o report --weights int3": "int3",
    "compare gone.pt -o report": "does not exist",
    "train target -o run --kind best": "best",
    "train gone.pt -o run --kind peagle --invent 4": "does not exist",
    "compile model.py": "is Python code",
    "run target Hi --draft text.csv": "not a PyTorch, safetensors or GGUF file",
    "compile target --threads 0": "threads must be",
    "train model.py -o run --kind peagle": "is Python code",
    "train target -o run --kind peagle --prompts text.csv": "in 'text'; rename",
    "train target -o run --kind peagle --threads 0": "--threads must be",
    "cache forget": "forget",
    "run target Hi": "needs torch",
}


def test_bad_arguments_are_refused_before_torch_is_imported(compiles):
    program = (
        "import sys; sys.modules.update(torch=None); from specc.cli import main\n"
        "assert all(main(command.split()) for command in sys.argv[1:])"
    )
    done = subprocess.run([sys.executable, "-c", program, *BAD_ARGUMENTS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    errors = [line for line in done.stderr.splitlines() if line.startswith("specc: error")]
    for line, message in zip(errors, BAD_ARGUMENTS.values(), strict=True):
        assert message in line


def test_the_settings_offer_what_the_compiler_has():
    from specc.codegen.portable.emit import FORMATS
    from specc.drafters.protocol import SLOT_LAYOUTS
    from specc.ir.schemes import OWN_SCHEMES
    from specc.passes.round.fuse_round import STRATEGIES

    assert ({*settings.QUANTIZED}, {*settings.EMIT_FORMATS}) == ({*OWN_SCHEMES}, {*FORMATS})
    assert {*settings.OPTIONS["fusion"].choices} == {*STRATEGIES}
    assert {*settings.OPTIONS["slot_layout"].choices} == {*SLOT_LAYOUTS}
