"""Choosing the GPU, and running with no compiler."""

import subprocess
import sys

import pytest
from decoders import Decoder

import specc


def test_a_gpu_is_chosen_by_its_number(emulator, tmp_path):
    options = {"device": "cuda", "backend": "tvm", "context": 16, "max_draft_tokens": 1}
    with specc.compile(Decoder(layers=1), output=tmp_path / "model", **options) as first:
        expected = first.generate([1, 2], max_tokens=2).token_ids
    emulator.device_count.value = 3
    with specc.load(tmp_path / "model", gpu=2) as model:
        assert emulator.last_device.value == 2
        assert model.generate([1, 2], max_tokens=2).token_ids == expected
    for gpu, message in ((3, "there is no cuda:3"), (-1, "gpu must be a whole number")):
        with pytest.raises(specc.SpeccError, match=message):
            specc.load(tmp_path / "model", gpu=gpu)


def test_a_cpu_artifact_takes_no_gpu(half_right):
    with pytest.raises(specc.SpeccError, match="runs on a CPU"):
        specc.load(half_right.artifact.path, gpu=0)


def test_a_native_artifact_imports_no_compiler_and_no_server(half_right):
    program = (
        "import sys, specc; print(specc.load(sys.argv[1], 1).generate([1, 2], max_tokens=5).token_ids,"
        " {'torch', 'transformers', 'tvm', 'triton', 'pydantic', 'llguidance'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, half_right.artifact.path], text=True)
    assert printed == f"{half_right.generate([1, 2], max_tokens=5).token_ids} set()\n"
