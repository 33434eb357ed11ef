"""What the runtime asks of the driver."""

import gc
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from decoders import Decoder
from fastapi.testclient import TestClient
from graphs import Builder, Runner
from kit import block, rounds_of, tiny, tokens
from overlap_kit import Alternating
from tiers import in_tiers

import specc
from specc.codegen.triton.assemble import SOURCE_FILE
from specc.ir import ops
from specc.ir.attention import Attention, KvHeads
from specc.ir.graph import add_input, add_weight
from specc.ir.types import paged
from specc.ir.weights import Weight
from specc.runtime.engine.request import Request, SamplingParams
from specc.runtime.executors.gpu.driver import Device
from specc.runtime.server.app import Server, ServerOptions

UP, DOWN, REPLAY, WAIT = (
    "cuMemcpyHtoDAsync_v2",
    "cuMemcpyDtoHAsync_v2",
    "cuGraphLaunch",
    "cuStreamSynchronize",
)


def compiled(**options):
    return specc.compile(Decoder(layers=1), device="cuda", context=16, max_draft_tokens=2, **options)


@pytest.mark.parametrize(
    ("fusion", "middle"), in_tiers([("fused", [REPLAY]), ("separate", [REPLAY, WAIT, REPLAY, WAIT, REPLAY])])
)
def test_a_round_is_two_copies_and_a_graph_that_no_data_can_change(emulator, fusion, middle):
    """The emulator fails any copy, wait or allocation during a capture, and a replay repeats its grids."""
    gc.collect()
    held_by_others = emulator.live_allocations.value
    with compiled(fusion=fusion) as model:
        model.generate([3, 3, 3], max_tokens=3, draft_tokens=2)
        emulator.calls.clear()
        result = model.generate([8, 1, 5], max_tokens=4, draft_tokens=2, temperature=1.0, seed=0)
        assert emulator.calls == [UP, *middle, DOWN, WAIT] * (1 + len(result.stats.rounds))
    assert emulator.live_allocations.value == held_by_others


def test_masks_are_computed_while_the_gpu_runs_the_layers(emulator):
    def note():
        emulator.calls.append("masks")
        before.extend(emulator.launched)

    before, odd = [], SamplingParams(logit_bias={17: 50.0})
    with compiled() as model:
        emulator.launched.clear()
        model._engine.submit(request := Request([8], 1, odd, draft_tokens=0, grammar=Alternating(9, note)))
        model._engine.step()
    assert emulator.calls[-7:] == [UP, REPLAY, "masks", UP, REPLAY, DOWN, WAIT]
    assert any("attention" in each for each in before) and len(before) < len(emulator.launched)
    assert request.token_ids[0] % 2 == 0


def test_a_server_sends_a_round_s_tokens_while_the_gpu_runs_the_next(emulator, monkeypatch):
    with compiled() as model:
        expected = model.generate([8, 1, 5], max_tokens=3, draft_tokens=0).token_ids
        monkeypatch.setattr(model._engine, "know_costs", lambda: None)
        server = Server(model.artifact, model._engine, ServerOptions(draft_tokens=0))
        post = server.scheduler._post
        monkeypatch.setattr(server.scheduler, "_post", lambda x: (emulator.calls.append("send"), post(x)))
        emulator.calls.clear()
        body = {"prompt": [8, 1, 5], "max_tokens": 3, "temperature": 0}
        reply = TestClient(server.app).post("/v1/completions", json=body).json()
        server.scheduler.close()
    assert reply["choices"][0]["text"] == ",".join(map(str, expected))
    assert emulator.calls == [UP, REPLAY, DOWN, WAIT, *[UP, REPLAY, DOWN, "send", WAIT] * 2, "send"]


@pytest.mark.parametrize(
    ("backend", "capability", "driver", "expected"),
    [
        ("triton", 90, 12030, True),
        ("triton", 90, 12020, False),
        ("triton", 89, 13000, False),
        ("tvm", 90, 13000, False),
    ],
)
@pytest.mark.slow
def test_a_kernel_starts_early_only_if_it_waits_for_the_one_before(
    emulator, tmp_path, backend, capability, driver, expected
):
    emulator.capability.value, emulator.driver_version.value = capability, driver
    with compiled(backend=backend, output=tmp_path / "out", draft=None):
        assert (emulator.early_launches.value > 0) == expected
    if expected:
        kernels = (tmp_path / "out" / SOURCE_FILE).read_text().split("@triton.jit")[1:]
        waits = [each.partition("    common.wait_for_previous(False)") for each in kernels]
        assert all(wait and "tl.load" not in before for before, wait, _ in waits)


def test_the_logits_of_a_greedy_row_are_never_stored(emulator):
    with compiled() as model:
        rounds, text = rounds_of(model), tokens(2)
        (outcome,) = rounds.run([block(text, 0, 2, [0], scored=1, request=Request(text, 5))])
        assert not rounds.memory.live("logits").any()
        rounds.run([block(text, 0, 2, [0], scored=1)])
        assert outcome.committed == [rounds.memory.live("logits").argmax()]


@pytest.mark.slow
def test_a_layer_is_four_matmuls_and_two_other_launches(emulator):
    counts = []
    for layers in (2, 3):
        with specc.compile(
            tiny("Qwen3", num_hidden_layers=layers, head_dim=16),
            device="cuda",
            context=4,
            tuning="aggressive",
        ) as model:
            emulator.launched.clear()
            model.generate([1], max_tokens=1, draft_tokens=0)
            counts.append(Counter(name.rsplit("_", 2)[0] for name in emulator.launched))
    assert counts[1] - counts[0] == {"linear": 4, "merged": 1, "attention": 1}


@pytest.mark.parametrize(("driver", "is_skipped"), [(12040, True), (12030, False)])
@pytest.mark.slow
def test_a_drafter_that_has_stopped_launches_no_layer(emulator, monkeypatch, driver, is_skipped):
    monkeypatch.setenv("SPECC_CONDITIONAL_NODES", "1")
    emulator.driver_version.value, text = driver, tokens(2)
    with compiled(draft=Decoder(layers=1)) as model:
        launches = []
        for min_survival in (0.0, 1.0):
            emulator.launched.clear()
            drafting = block(text, 0, 2, [0], scored=1, draft_steps=2, min_survival=min_survival)
            launches.append((rounds_of(model).run([drafting])[0].steps, len(emulator.launched)))
    (whole, all_launches), (stopped, fewer) = launches
    assert (whole, stopped) == (2, 1) and (fewer < all_launches - 7 if is_skipped else fewer == all_launches)


@pytest.mark.slow
def test_only_so_many_graphs_are_kept(emulator, monkeypatch):
    monkeypatch.setattr("specc.runtime.executors.gpu.executor._MOST_GRAPHS", 2)
    gc.collect()
    before = emulator.live_graphs.value
    with compiled() as model:
        answers = [model.generate(tokens(count), max_tokens=1).token_ids for count in (1, 2, 4, 8, 1)]
        assert answers[0] == answers[-1] and emulator.live_graphs.value == before + 2
    assert emulator.live_graphs.value == before


def test_the_caller_keeps_its_context_and_a_fork_is_refused(emulator, monkeypatch):
    with compiled() as model:
        model.generate([1], max_tokens=1)
        assert emulator.context_depth() == 0 and not rounds_of(model).memory.pool[:-4096].size
        with monkeypatch.context() as child, pytest.raises(specc.SpeccError, match="does not survive a fork"):
            child.setattr("os.getpid", lambda: -1)
            model.generate([1], max_tokens=1)


def test_a_driver_that_is_too_old_is_named(emulator, tmp_path):
    emulator.capability.value = 120
    compiled(output=tmp_path / "out").close()
    for version, message in (
        (12080, "needs a driver for CUDA 13.0, and this one is for 12.8"),
        (11080, "CUDA 11.8"),
    ):
        emulator.driver_version.value = version
        with pytest.raises(specc.SpeccError, match=message):
            specc.load(tmp_path / "out")


def test_another_architecture_is_refused(emulator, tmp_path):
    compiled(output=tmp_path / "out", arch="sm_80")
    with pytest.raises(specc.SpeccError, match="is for sm_80, but this GPU is sm_90"):
        specc.load(tmp_path / "out")


def test_a_model_that_does_not_fit_is_told_so_before_anything_is_loaded(emulator, tmp_path):
    emulator.capability.value = 86
    with compiled(output=tmp_path / "out", arch="sm_80") as model:
        plan = rounds_of(model).plan
        assert rounds_of(model).memory.pages == 128
        fixed = (
            (512 << 20)
            + plan.arena_bytes
            + plan.scratch_bytes
            + plan.unit_bytes("table")
            + (tmp_path / "out/weights.bin").stat().st_size
        )
    emulator.free_memory.value = fixed + 5 * plan.page_bytes
    with specc.load(tmp_path / "out") as model:
        assert rounds_of(model).memory.pages == 4
    emulator.free_memory.value = 100 << 20
    emulator.calls.clear()
    with pytest.raises(
        specc.SpeccError, match=r"does not fit this GPU: it needs .* GiB of weights.* 0\.1 are free"
    ):
        specc.load(tmp_path / "out")
    assert not emulator.calls


def test_a_machine_without_a_gpu_gets_one_line(emulator, tmp_path, monkeypatch):
    emulator.capability.value = 0
    with pytest.raises(
        specc.SpeccError, match=r"no usable CUDA GPU \(.*no device\); use --device cpu, or .* --arch"
    ):
        compiled()
    monkeypatch.setattr("specc.runtime.executors.gpu.driver.LIBRARY", "libmissing.so")
    with (
        compiled(output=tmp_path / "out", arch="sm_89") as model,
        pytest.raises(specc.SpeccError, match="is for CUDA"),
    ):
        model.generate([1])
    with pytest.raises(specc.SpeccError, match=r"is for CUDA, but .* \(its driver is not installed\)"):
        specc.load(tmp_path / "out")


@pytest.mark.parametrize("backend", ["triton", "tvm"])
def test_offsets_past_two_billion_elements(emulator, backend, monkeypatch):
    """Only the pages and the rows that are used exist in memory."""
    width, far = 64, 2**31 // (32 * 2 * 64) + 5
    g = Builder()
    rows, pages = g.input("rows", 4, "int32"), g.input("page_table", 1, "int32", "sequences")
    x, cache = g.input("x", width), add_input(g.graph, "cache", paged(2 * width, "bfloat16"))
    cache = g(ops.write_cache, cache, x, x, rows, pages, heads := KvHeads(1, width, width))
    mixed = g(ops.attention, x, cache, rows, pages, Attention(heads, 1.0))
    table = Weight("table", (torch.zeros(1, 1).expand(2**31 // width + 9, width),), "bfloat16")
    found = g(ops.lookup, add_weight(g.graph, table), g.input("ids", 1, "int32"), 0)
    monkeypatch.setattr("specc.codegen.weights.file.row_chunks", lambda *_: [])
    monkeypatch.setattr("specc.runtime.executors.gpu.driver.Device.upload", _small_uploads_only())
    run = Runner(g.finish(cache=cache, mixed=mixed, found=found), backend, pages=far + 1)
    spaces, device = run._executor._spaces, run._executor.device
    ones = torch.ones(width, dtype=torch.bfloat16)
    with device.current():
        device.upload(spaces["weights"] + 2 * (2**31 + 8 * width), ones.data_ptr(), 2 * width)
    values = np.arange(width)[None] / 4
    results = run(x=values, rows=[[0, 0, 0, -1]], page_table=[[far]], ids=[[2**31 // width + 8]])
    assert np.array_equal(results["mixed"], values) and (results["found"] == 1).all()
    with device.current():
        device.download(ones.data_ptr(), spaces["pool"] + far * 32 * 2 * width * 2, 2 * width)
    assert ones.tolist() == values[0].tolist()


def _small_uploads_only():
    upload = Device.upload
    return lambda device, address, host, size: size < 1 << 30 and upload(device, address, host, size)


@pytest.mark.slow
def test_triton_needs_no_tvm_and_the_artifact_carries_its_kernels(tmp_path):
    tiny(num_hidden_layers=1).save_pretrained(tmp_path / "source")
    without_tvm = (
        "import sys; sys.modules.update(tvm=None, tvm_ffi=None); from specc.cli import main; sys.exit(main())"
    )
    arguments = [
        "compile",
        tmp_path / "source",
        "--device",
        "cuda",
        "--arch",
        "sm_89",
        "--max-draft-tokens",
        "1",
    ]
    subprocess.run([sys.executable, "-c", without_tvm, *arguments, "-o", tmp_path / "out"], check=True)
    cubins = [path.read_bytes() for path in (tmp_path / "out").glob("*.cubin")]
    assert len(cubins) > 20 and all(each.startswith(b"\x7fELF") and b"/specc/" not in each for each in cubins)
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in (tmp_path / "out").iterdir())
