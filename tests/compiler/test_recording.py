"""The recorder against the untouched module, and what it leaves to torch.export."""

import random
import sys

import pytest
import torch
from decoders import WIDTH, Decoder
from kit import tiny, tokens
from torch import nn

from specc.compiler.phases.target import rewrite_target
from specc.frontend import capture
from specc.frontend.capture import capture_model
from specc.frontend.exported import Evaluator
from specc.frontend.exporting import export
from specc.frontend.recording.record import record
from specc.frontend.recording.shapes import SymbolicShapes
from specc.frontend.sources.modules import as_logits_module
from specc.ir.errors import CompileError
from specc.ir.graph import is_weight, weight_of
from specc.ir.text import graph_text

EXAMPLES = {"tokens": torch.zeros(1, 5, dtype=torch.long)}


class Stack(nn.Module):
    """Layers of one class and size, which `step(x, index)` makes differ."""

    def __init__(self, step, layers=4):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.step = nn.Embedding(101, 8), step
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(layers))

    def forward(self, ids):
        x = self.embedding(ids)
        for index, layer in enumerate(self.layers):
            x = self.step(layer(x), index)
        return x


def assert_computes_the_same(exported, module):
    for length in (2, 9):
        ids = torch.tensor([tokens(length)])
        with torch.no_grad():
            torch.testing.assert_close(Evaluator(exported, length, ids).results()[0], module(ids))


@pytest.mark.parametrize(
    "step",
    [
        lambda x, index: x / (index + 1),
        lambda x, index: x.tanh() if index == 2 else x.relu(),
        lambda x, index: x + torch.tensor([float(index)] * 8),
        lambda x, index: x + torch.arange(index, x.shape[1] + index)[:, None],
        lambda x, index: (1 / (x.abs() * (0.0 if index < 3 else -0.0))).tanh() + x,
    ],
)
def test_layers_that_depend_on_their_index_are_each_recorded(step):
    module = Stack(step)
    assert_computes_the_same(record(module, EXAMPLES, "Stack")[0], module)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Gemma2", {"sliding_window": 11, "head_dim": 16}),
        ("Llama", {}),
        ("GPT2", {}),
        ("Qwen3Moe", {"num_experts": 4, "num_experts_per_tok": 2, "mlp_only_layers": [0]}),
    ],
)
@pytest.mark.slow
def test_recording_and_export_lead_to_the_same_incremental_graph(family, options):
    module = as_logits_module(tiny(family, **options).bfloat16())
    graphs = [
        rewrite_target(way(module, EXAMPLES, family)[0], 40, "bfloat16").graph for way in (record, export)
    ]
    assert graph_text(graphs[0]) == graph_text(graphs[1])
    ours, theirs = ([weight_of(node).exact() for node in each.nodes if is_weight(node)] for each in graphs)
    assert all(map(torch.equal, ours, theirs))


def test_a_torch_that_lacks_what_the_recorder_imports_still_exports(monkeypatch):
    monkeypatch.setitem(sys.modules, "specc.frontend.recording.record", None)
    module = Stack(lambda x, index: x, layers=1)
    assert_computes_the_same(capture_model(module, "Stack"), module)


def test_a_late_layer_that_branches_on_the_length_bounds_it_with_or_without_the_cache():
    module = Stack(lambda x, index: x * 2 if index == 3 and x.shape[1] > 40 else x)
    assert [record(module, EXAMPLES, "Stack")[0].longest for _ in range(2)] == [40, 40]


@pytest.mark.parametrize("way", [record, export])
@pytest.mark.parametrize(
    ("is_past", "longest"), [(lambda n: (n + 3) // 4 * 3 + n // 50 > 30, 40), (lambda n: n % 16 == 0, None)]
)
def test_a_branch_on_a_function_of_the_length_bounds_it(is_past, longest, way):
    module = Stack(lambda x, index: x * 2 if is_past(x.shape[1]) else x, layers=1)
    assert way(module, EXAMPLES, "Stack")[0].longest == longest


def test_the_line_that_fixes_the_length_is_named():
    def looping(x, index):
        return sum(x for _ in range(x.shape[1]))

    with pytest.raises(CompileError, match=r"in looping \(test_recording.py, line \d+\) fixes the"):
        capture_model(Stack(looping, layers=1), "Stack")


def test_more_layers_cost_torch_no_more_work(tmp_path, monkeypatch):
    infer, counts = SymbolicShapes._infer, []

    def counted(shapes, call):
        counts[-1] += 1
        return infer(shapes, call)

    monkeypatch.setattr(SymbolicShapes, "_infer", counted)
    for layers in (2, 12):
        monkeypatch.setenv("SPECC_CACHE", str(tmp_path / str(layers)))
        counts.append(0)
        record(Decoder(layers), EXAMPLES, "Decoder")
    assert counts[0] == counts[1] > 0


def random_writes(seed):
    views = [lambda x: x[..., :], lambda x: x.mT.mT, lambda x: x.float(), lambda x: x.reshape(1, -1, 8)]
    parts = [
        lambda x: x.view(1, -1, 2, 4).permute(2, 0, 1, 3)[1],
        lambda x: x.chunk(2, -1)[1],
        lambda x: x.mT[:, 1::2].transpose(1, 2),
        lambda x: x.unsqueeze(0).split([1, 4, 3], dim=-1)[1][0],
    ]
    copies = [torch.clone, torch.tanh, lambda x: x.mT.contiguous().mT]
    writes = [lambda x: x.add_(1), lambda x: x.mul_(x), torch.relu_, lambda x: x[..., :3].neg_().sum() + x]

    def step(x, index):
        chooser, values = random.Random(seed), [x]
        for _ in range(5):
            values.append(chooser.choice(views + copies + writes)(chooser.choice(values)))
            if chooser.random() < 0.3:
                written, read = (chooser.choice(parts)(chooser.choice(values)) for _ in range(2))
                written[..., 1:] = chooser.choice([read[..., :3].sin(), 0.5])
        return chooser.choice(values) + values[-1]

    return Stack(step, layers=1)


def test_writes_in_place_and_through_views_are_recorded():
    for seed in range(24):
        assert_computes_the_same(record(module := random_writes(seed), EXAMPLES, "Stack")[0], module)


def test_a_write_that_is_not_recorded_goes_to_export_which_sees_no_weights(monkeypatch):
    def step(x, index):
        x.movedim(-1, 0)[:4].mul_(2)
        return x

    module, seen = Stack(step, layers=2), []
    module.layers[1].weight = module.layers[0].weight
    original = torch.export.export
    monkeypatch.setattr(
        torch.export,
        "export",
        lambda *given, **more: seen.extend(module.parameters()) or original(*given, **more),
    )
    assert_computes_the_same(capture_model(module, "Stack"), module)
    assert seen and not set(map(id, seen)) & set(map(id, module.parameters()))


def test_recording_needs_no_weights(monkeypatch):
    monkeypatch.setattr(capture, "export", pytest.fail)
    exported = capture_model(module := Decoder().to("meta"), "Decoder")
    assert exported.shape_at(exported.results[0], 7) == [1, 7, 101]
    assert sum(each.numel() for each in exported.constants.values()) == sum(
        each.numel() for each in module.state_dict().values()
    )


def test_the_module_is_left_as_it_was():
    class Remembering(Decoder):
        def embed(self, ids):
            self.last = self.embedding(ids)
            self.seen.append(self.last)
            return self.last

    module = Remembering(layers=1)
    module.seen = []
    assert record(module, EXAMPLES, "Remembering")
    assert module.seen == [] and not hasattr(module, "last")


def test_a_module_that_keeps_state_is_refused_and_unchanged():
    class Counting(Decoder):
        def embed(self, ids):
            return self.embedding(ids) + self.calls.add_(1)

    module = Counting(layers=0)
    module.register_buffer("calls", torch.zeros(WIDTH))
    with pytest.raises(CompileError, match="keeps state between calls, in calls"):
        capture_model(module, "Counting")
    assert not module.calls.any()
