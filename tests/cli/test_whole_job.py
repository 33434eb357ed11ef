"""Real processes, from a model folder to text."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import transformers
from kit import VOCABULARY, generated, tiny
from tokenizers import Tokenizer, models, pre_tokenizers

import specc
from specc.runtime.executors import cpu as native

EXAMPLES = Path(__file__).parents[2] / "examples"
WITHOUT_THE_COMPILER = (
    "import sys; sys.modules.update(torch=None, transformers=None, tvm=None, huggingface_hub=None); "
    "from specc.cli import main; sys.exit(main())"
)


def python(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)


def save(model, folder, prefix="w"):
    tokenizer = Tokenizer(models.WordLevel({f"{prefix}{i}": i for i in range(VOCABULARY)}, f"{prefix}0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def artifact(target, tmp_path_factory):
    """Moved after it was compiled, with its source gone."""
    folder = tmp_path_factory.mktemp("job")
    source = save(target, folder / "source")
    done = python("-m", "specc", "compile", source, "--draft", source, "-o", "first", cwd=folder)
    assert done.returncode == 0 and "Memory" in done.stdout, done.stderr
    shutil.rmtree(source)
    assert not any(str(folder).encode() in path.read_bytes() for path in (folder / "first").iterdir())
    return (folder / "first").rename(folder / "moved here")


def test_it_runs_without_the_compiler_s_libraries(artifact, target):
    arguments = ("run", artifact, "w5 w9", "--max-tokens", 17, "--draft-tokens", 3, "--json")
    result = json.loads(python("-c", WITHOUT_THE_COMPILER, *arguments, check=True).stdout)
    assert result["token_ids"] == generated(target, [5, 9], 17)
    assert result["text"] == "".join(f" w{token}" for token in result["token_ids"])
    assert result["stats"]["tokens_per_round"] == 4


def test_a_stop_string_inside_a_block_cuts_as_plain_decoding_does(artifact):
    with specc.load(artifact) as model:
        options = {"presence_penalty": 100, "logprobs": True, "max_tokens": 20}
        words = model.generate("w5", **options).text.split()
        for place in (1, 4, 8):
            stop = f" {words[place]} {words[place + 1]}"
            plain, fast = (model.generate("w5", stop=stop, draft_tokens=n, **options) for n in (0, 7))
            assert (fast.text, fast.token_ids, fast.logprobs) == (
                " " + " ".join(words[:place]),
                plain.token_ids,
                plain.logprobs,
            )


def test_bench_finds_the_outputs_identical(artifact):
    arguments = ("bench", artifact, "--prompts", EXAMPLES / "prompts.jsonl", "--max-tokens", 9, "--json")
    report = json.loads(python("-m", "specc", *arguments, "--draft-tokens", 7, check=True).stdout)
    assert (report["identical"], report["tokens_per_round"]) == (True, 8)


def test_a_cpu_without_the_instructions_is_told_so(artifact, monkeypatch):
    if not json.loads((artifact / "program.json").read_text())["cpu_features"]:
        pytest.skip("a portable artifact needs none")
    monkeypatch.setattr(native, "cpu_features", frozenset)
    with pytest.raises(specc.SpeccError, match=r"needs a CPU with .*avx2.*lower --isa"):
        specc.load(artifact)


def test_another_tokenizer_of_the_same_size_is_refused(target, tmp_path):
    with pytest.raises(specc.SpeccError, match="different tokenizer"):
        specc.compile(save(target, tmp_path / "target"), draft=save(target, tmp_path / "drafter", prefix="x"))


def test_a_killed_compile_leaves_the_last_artifact_whole(artifact, tmp_path):
    output = shutil.copytree(artifact, tmp_path / "out")
    source = save(tiny(seed=3), tmp_path / "source")
    process = subprocess.Popen([sys.executable, "-m", "specc", "compile", source, "-o", output])
    while process.poll() is None and not list(tmp_path.glob(".out*")):
        time.sleep(0.01)
    process.kill()
    assert process.wait() < 0
    assert (
        specc.load(output).generate("w5", max_tokens=9).text
        == specc.load(artifact).generate("w5", max_tokens=9).text
    )


def test_an_artifact_that_is_replaced_while_loaded_gives_two_models(artifact, target, tmp_path):
    output, other = shutil.copytree(artifact, tmp_path / "out"), tiny("GPT2", num_hidden_layers=1)
    with specc.load(output) as old, specc.compile(other, output=output) as new:
        assert new.generate([5], max_tokens=9).token_ids == generated(other, [5], 9)
        assert old.generate([5], max_tokens=9).token_ids == generated(target, [5], 9)


@pytest.mark.slow
def test_no_c_compiler_is_one_line(tmp_path):
    environment = {key: value for key, value in os.environ.items() if key != "CC"} | {"PATH": str(tmp_path)}
    done = python("-m", "specc", "compile", ".", "-o", "out", env=environment, cwd=tmp_path)
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "no C compiler" in done.stderr


@pytest.mark.slow
def test_the_examples_run(artifact):
    plain, speculative = python(EXAMPLES / "own_model.py", check=True).stdout.splitlines()
    assert plain == speculative and len(json.loads(plain)) == 16
    assert "a round" in python(EXAMPLES / "generate.py", artifact, check=True).stdout


@pytest.mark.skipif(
    platform.machine() != "x86_64" or platform.libc_ver()[0] != "glibc", reason="needs x86 glibc"
)
def test_the_kernels_need_no_glibc_after_2_17(artifact):
    minors = re.findall(rb"GLIBC_2\.(\d+)", (artifact / "kernels.so").read_bytes())
    assert max(map(int, minors)) <= 17
