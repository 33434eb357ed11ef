"""`--draft-window` and `--threads` are upper limits."""

import pytest
import torch
from decoders import Decoder
from kit import tiny

from specc.compiler.artifacts import compile_artifact
from specc.compiler.pipeline import build_program
from specc.compiler.settings import Settings
from specc.ir import ops
from specc.ir.attention import Attention
from specc.ir.graph import calls


@pytest.mark.parametrize(("limit", "windows"), [(40, {8, 40}), pytest.param(5, {5}, marks=pytest.mark.slow)])
def test_a_draft_window_only_narrows(limit, windows):
    drafter = tiny("Qwen2", use_sliding_window=True, sliding_window=8, max_window_layers=1)
    program = build_program(
        tiny(num_hidden_layers=1), drafter, Settings(draft_window=limit, max_draft_tokens=1)
    )
    drafting = [node for node in calls(program.entries["round"], ops.attention) if node.meta.get("drafting")]
    assert {
        each.reach.window for node in drafting for each in node.args if isinstance(each, Attention)
    } == windows


@pytest.mark.slow
def test_threads_are_limited_while_compiling_only(tmp_path):
    before, seen = torch.get_num_threads(), []

    def progress(*_):
        seen.append(torch.get_num_threads())

    compile_artifact(
        Decoder(layers=1), None, tmp_path / "a", Settings(backend="torch"), progress, threads=before + 1
    )
    assert set(seen[1:]) == {before + 1} and torch.get_num_threads() == before
