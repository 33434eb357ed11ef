"""A capture is reused while torch would give the same answers, and never gives a stale graph."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import specc
from specc import cache
from specc.frontend.capture import capture_model
from specc.frontend.exported import Evaluator
from specc.frontend.recording.shapes import SymbolicShapes

IDS = torch.tensor([[3, 1, 4, 1, 5, 9, 2]])


def activation(x):
    return nn.functional.silu(x)


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head, self.scale = nn.Embedding(10, 6), nn.Linear(6, 10), 2.0
        self.register_buffer("shift", torch.randn(6))
        self.loose = torch.randn(6)

    def forward(self, ids):
        return self.head(activation(self.embedding(ids) * self.scale + self.shift) * self.loose)


@pytest.fixture
def asked(monkeypatch):
    """The calls that torch has had to work out."""
    calls, infer = [], SymbolicShapes._infer
    monkeypatch.setattr(SymbolicShapes, "_infer", lambda self, call: calls.append(call) or infer(self, call))
    return calls


def capture_and_compare(module):
    (logits,) = Evaluator(capture_model(module, "Small"), IDS.shape[1], IDS).results()
    torch.testing.assert_close(logits, module(IDS))


def test_other_weights_and_buffers_reuse_a_capture(asked):
    capture_and_compare(Small())
    assert asked and [each.label for each in cache.entries()] == ["Small"]
    asked.clear()
    capture_and_compare(Small())
    assert not asked


@pytest.mark.parametrize("change", ["setting", "code", "hook"])
def test_a_changed_model_gets_its_own_graph_and_both_are_then_kept(change, asked, monkeypatch):
    capture_and_compare(module := Small())
    with monkeypatch.context() as patch:
        if change == "setting":
            module.scale = 3.0
        elif change == "code":
            patch.setitem(globals(), "activation", torch.tanh)
        else:
            module.head.register_forward_hook(lambda _, inputs, output: -output)
        capture_and_compare(module)
        asked.clear()
        capture_and_compare(module)
    capture_and_compare(Small())
    assert not asked


def test_another_generator_shares_nothing(asked, monkeypatch):
    capture_and_compare(Small())
    first = len(asked)
    monkeypatch.setattr(cache, "generator_key", lambda *libraries: f"newer {libraries}")
    capture_and_compare(Small())
    assert len(asked) == 2 * first


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data.replace(b"sigmoid", b"softmax")]
)
def test_a_damaged_capture_is_rebuilt(damage):
    capture_and_compare(Small())
    (entry,) = cache.entries()
    (file,) = entry.path.iterdir()
    json.loads(whole := cache.read("captures", entry.key))
    file.write_bytes(damage(file.read_bytes()))
    capture_and_compare(Small())
    assert cache.read("captures", entry.key) == whole


def test_a_cache_that_cannot_be_written_stops_nothing(root):
    root.write_text("a file")
    capture_and_compare(Small())


def test_an_entry_that_others_replace_is_read_whole_or_not_at_all():
    versions, key = [bytes([i]) * 50_000 for i in range(4)], cache.key_of("shared")

    def work(data):
        return {
            cache.write("captures", key, "", data, replace=True) or cache.read("captures", key)
            for _ in range(15)
        }

    with ThreadPoolExecutor(4) as pool:
        seen = set().union(*pool.map(work, versions))
    assert seen - {None} and seen <= {None, *versions}


def test_another_drafter_and_precision_reuse_the_capture_of_the_target(asked, target, near_miss, no_probe):
    specc.compile(target, backend="torch").close()
    assert asked
    asked.clear()
    specc.compile(target, draft=near_miss, weights="bf16", max_draft_tokens=1, backend="torch").close()
    assert not asked
