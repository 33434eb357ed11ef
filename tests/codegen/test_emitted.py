"""The files of `--emit`, executed by ONNX Runtime and IREE, against the artifact that holds them."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from kit import VOCABULARY, drafted, tiny, tokens
from random_drafters import RELEASED, drafter_of, small_target
from safetensors.numpy import load_file
from tiers import beyond_ci, in_tiers
from tokenizers import Tokenizer, models, pre_tokenizers

import specc
from specc.codegen.portable import emit, steps, tensors
from specc.ir.ops.round.noise import gumbel

pytestmark = pytest.mark.usefixtures("no_probe")

ROOT, DRAFTS = Path(__file__).parents[2], 2
SEED = 2**63 + 2**31 + 5


def compiled(kind, target=None, **options):
    options = {"backend": "torch", "context": 48, "max_draft_tokens": DRAFTS} | options
    return specc.compile(target or small_target(), draft=drafter_of(kind), **options)


def assert_same_rounds(model, interface, run, temperature):
    """Each round is handed drafts of which a set number are right. `run` takes a step's name and inputs."""
    options = {"temperature": temperature, "seed": SEED} if temperature else {}
    prompt = tokens(17) * 2 + [5]
    text = prompt + model.generate(prompt, max_tokens=10, draft_tokens=0, **options).token_ids
    state = {name: np.zeros(each["shape"], each["dtype"]) for name, each in interface["state"].items()}

    def call(name, **whole_numbers):
        given = {"temperature": np.float32([temperature]), "seed": np.array([SEED % 2**32, SEED >> 32])}
        given |= {key: np.array(value) for key, value in whole_numbers.items()} | state
        committed, count, *new = map(
            np.array, run(name, {key: given[key] for key in interface["inputs"][name]})
        )
        state.update(zip(state, new, strict=True))
        return committed[: count[0]].tolist()

    assert call("prefill", tokens=prompt[:32], length=[32], next_token=[prompt[32]]) == []
    done = prompt + call("prefill", tokens=prompt[32:] + [0] * 29, length=[3], next_token=[-1])
    for accepted in (2, 0, 1, 2):
        expected = model.generate(done[:-1], max_tokens=2, draft_tokens=DRAFTS, **options)
        assert state["block"].tolist() == [done[-1], *drafted(expected)[0]]
        state["block"] = np.array(text[len(done) - 1 :][: DRAFTS + 1])
        state["block"][1 + accepted :] = (state["block"][1 + accepted :] + 1) % VOCABULARY
        committed = call("round")
        assert len(committed) == accepted + 1
        done += committed
        assert done == text[: len(done)]


@pytest.mark.parametrize(
    "kind", in_tiers(["peagle", "ngram", "small model", *sorted(RELEASED.keys() - {"peagle"}), "experts"])
)
def test_the_traced_functions_with_every_kind_of_drafter(kind, monkeypatch):
    """Without export, which is slow: the formats are tested below."""
    seen = []
    monkeypatch.setattr("specc.compiler.phases.artifact.emit", lambda program, *_: seen.append(program))
    experts = {
        "num_hidden_layers": 1,
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 20,
    }
    if kind == "experts":
        model = compiled("ngram", tiny("Qwen3Moe", **experts), emit="onnx", fusion="separate")
    else:
        model = compiled(kind, emit="onnx")
    functions = steps.Steps(seen[0], 48)

    def run(name, inputs):
        given = {key: torch.from_numpy(value) for key, value in inputs.items()} | functions.weights
        return [each.numpy() for each in functions.function(name)(*given.values())]

    assert_same_rounds(model, functions.interface(), run, 0.8 * (len(kind) % 2))


@pytest.fixture(scope="module")
def emitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("emitted")
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("specc.compiler.phases.artifact.probe", lambda *_: None)
        model = compiled(
            "dflash", emit="onnx,mlir", tokenizer=folder / "tokenizer.json", output=folder / "out"
        )
    return model, folder / "out", json.loads((folder / "out" / "interface.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [0, 0.8])
def test_onnx_runtime_gives_the_reference_s_ids_and_drafts(emitted, temperature):
    import onnxruntime

    model, folder, interface = emitted
    sessions = {name: onnxruntime.InferenceSession(folder / f"{name}.onnx") for name in interface["inputs"]}
    assert_same_rounds(model, interface, lambda name, inputs: sessions[name].run(None, inputs), temperature)


@pytest.mark.slow
def test_the_onnx_is_standard_with_its_weights_outside(emitted):
    import onnx

    _, folder, interface = emitted
    onnx.checker.check_model(folder / "round.onnx", full_check=True)
    graph = onnx.load(folder / "round.onnx", load_external_data=False).graph
    assert {node.domain for node in graph.node} == {""}
    assert [each.name for each in graph.output] == interface["outputs"]
    weights = [each for each in graph.initializer if "weight" in each.name]
    assert {each.external_data[0].value for each in weights} == {"weights.safetensors"}
    assert not any(b"site-packages" in path.read_bytes() for path in folder.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dialect", "input_type", "temperature"),
    [("torch", "torch", 0), pytest.param("linalg", "tm_tensor", 0.8, marks=beyond_ci)],
)
def test_iree_gives_the_reference_s_ids_and_drafts(emitted, dialect, input_type, temperature):
    from iree import compiler, runtime

    model, folder, interface = emitted
    stored = load_file(folder / "weights.safetensors")
    weights, modules = [stored[name] for name in interface["weights"]], {}
    for name in interface["inputs"]:
        code = compiler.compile_file(
            str(folder / f"{name}.{dialect}.mlir"),
            input_type=input_type,
            target_backends=["llvm-cpu"],
            extra_args=["--iree-llvmcpu-target-cpu=generic"],
        )
        modules[name] = runtime.load_vm_flatbuffer(code, driver="local-sync")

    def run(name, inputs):
        return [each.to_host() for each in modules[name][name](*inputs.values(), *weights)]

    assert_same_rounds(model, interface, run, temperature)


@pytest.mark.slow
def test_the_example_needs_only_onnx_runtime(emitted):
    model, folder, _ = emitted
    program = "import sys, runpy; sys.modules.update(torch=None, specc=None); del sys.argv[0]; "
    program += "runpy.run_path(sys.argv[0])"
    prompt = " ".join(f"w{each}" for each in tokens(37))
    command = [sys.executable, "-c", program, ROOT / "examples" / "onnx_generate.py", folder, prompt]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == model.generate(prompt).text + "\n" and done.stderr.count("\n") == 1


def test_the_noise_is_the_kernels():
    found = tensors.gumbel(torch.tensor([SEED % 2**32, SEED >> 32]), torch.tensor([7]), 50_000)[0]
    np.testing.assert_allclose(found, gumbel(SEED, SEED >> 32, 0, 7, 50_000), atol=2e-3)


def test_another_format_and_a_missing_package_are_named(monkeypatch):
    with pytest.raises(specc.SpeccError, match="emit 'gguf' is not supported; choose mlir or onnx"):
        specc.compile(object(), emit="gguf")
    monkeypatch.setitem(emit.FORMATS, "mlir", ("no_such_module", "torch-mlir"))
    with pytest.raises(specc.SpeccError, match="pip install torch-mlir"):
        specc.compile(object(), emit="mlir")
