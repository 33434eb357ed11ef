"""The quantizing kernel against its definition, and the file that it fills."""

import pytest
import torch
from kit import tiny

from specc.codegen.weights import quantizer
from specc.codegen.weights.file import WeightFile
from specc.compiler.pipeline import build_program
from specc.compiler.settings import Settings
from specc.ir.errors import CompileError
from specc.ir.lazy import read
from specc.ir.quantization import quantize, quantize_fp8
from specc.ir.weights import WeightTable


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_the_kernel_gives_the_codes_of_the_definition(dtype):
    torch.manual_seed(0)
    rows = torch.distributions.StudentT(3.0).sample((256, 512)) * torch.logspace(-12, 2, 256)[:, None]
    ramp = torch.linspace(1, 2, 512)
    rows[:6] = torch.stack([0 * ramp, 0 * ramp + 3, 0 * ramp - 3, ramp, -ramp, torch.eye(512)[5]])
    found, expected = quantizer.quantize(rows, dtype), quantize(rows, dtype)
    # Sums run in another order, which can tip a near tie between two equally good fits.
    assert (torch.stack(found.numbers) != torch.stack(expected.numbers)).any(0).float().mean() < 1e-3
    assert (found.codes != expected.codes).float().mean() < 1e-3
    errors = [(each.values() - rows).norm(dim=1) for each in (found, expected)]
    torch.testing.assert_close(*errors, rtol=0.02, atol=1e-12)


@pytest.mark.parametrize("dtype", ["int8", "int4"])
@pytest.mark.parametrize("value", [1e9, float("inf"), -float("inf"), float("nan")])
def test_the_kernel_refuses_weights_out_of_range(dtype, value):
    rows = torch.ones(16, 64)
    rows[7, 40] = value
    with pytest.raises(CompileError, match="use bf16 or f32"):
        quantizer.quantize(rows, dtype)


@pytest.mark.parametrize(
    ("dtype", "is_tiled"), [("int8", False), ("int4", False), ("int8", True), ("int4", True), ("fp8", True)]
)
def test_any_rows_of_a_written_matrix_can_be_read_alone(tmp_path, dtype, is_tiled, monkeypatch):
    monkeypatch.setattr("specc.ir.weights._CHUNK_ELEMENTS", 100_000)
    torch.manual_seed(0)
    values = torch.randn(336, 992)
    weight, file = WeightTable().add(*values.split([70, 266]), dtype=dtype), WeightFile()
    file.offset(weight, is_tiled)
    file.write(tmp_path, lambda done: None)
    expected = (quantize_fp8(values) if dtype == "fp8" else quantizer.quantize(values, dtype)).values()
    stored = file.reader(tmp_path)(weight)
    for rows in (slice(None), slice(33, 34), slice(15, 97), slice(320, 336)):
        assert read(stored[rows]).equal(expected[rows])


def test_quantizing_is_a_pass_that_is_checked_and_dumped(tmp_path):
    settings = Settings(
        weights="int4", draft_weights="int8", max_draft_tokens=1, check_passes=True, dump_ir=tmp_path
    )
    sizes = {"num_hidden_layers": 1}
    program = build_program(tiny(**sizes), tiny(seed=1, **sizes), settings)
    target, drafter = (path.read_text() for path in sorted(tmp_path.glob("*-quantize.ir")))
    assert "the target, after quantize" in target and "int4" in target
    assert "the draft stage, after quantize" in drafter and "int8" in drafter and "int4" not in drafter
    assert {"int4", "int8"} <= {weight.dtype for weight in program.weights().values()}
