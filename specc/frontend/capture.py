"""Gets a functional ATen graph of any length from a model or a drafter's method."""

import contextlib
import gc
import io
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import config as fx_config

from specc.frontend.exported import EXAMPLE_LENGTH, Exported
from specc.frontend.exporting import export, from_archive
from specc.frontend.scans import scans_as_ops
from specc.frontend.sources.messages import quiet_libraries
from specc.ir.errors import CompileError


def capture_model(model: nn.Module | ExportedProgram, name: str) -> Exported:
    """A model that maps `input_ids[1, T]` to logits."""
    if isinstance(model, nn.Module):
        _refuse_recurrent_layers(model, name)
        exported, _ = _capture(model, {"tokens": torch.zeros(1, EXAMPLE_LENGTH, dtype=torch.long)}, name)
    else:
        with _tracing():
            exported = from_archive(model, name)
    logits = [node for node in exported.results if node.meta["val"].ndim >= 2][:1]
    if not logits or not logits[0].meta["val"].is_floating_point():
        raise CompileError(f"{name} returns no logits; it must map input_ids[1, T] to logits[1, T, V]")
    return replace(exported, results=logits)


def capture_function(
    owner: nn.Module, function: Callable[..., Any], examples: Mapping[str, Tensor]
) -> tuple[Exported, bool]:
    """A drafter's method, and whether it returns a list. It is called on the examples, each `[1, T, ...]`."""
    name = f"{type(owner).__name__}.{getattr(function, '__name__', 'forward')}"
    return _capture(_Method(owner, function), examples, name)


class _Method(nn.Module):
    def __init__(self, owner: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.owner, self.call = owner, lambda *inputs: function(*inputs)

    def forward(self, *inputs: Tensor) -> Any:
        return self.call(*inputs)


def _capture(module: nn.Module, examples: Mapping[str, Tensor], name: str) -> tuple[Exported, bool]:
    with _evaluating(module), _tracing(), scans_as_ops(module, name):
        try:
            from specc.frontend.recording.record import record
        except (ImportError, AttributeError):  # it uses private parts of torch, which a release may move
            return export(module, examples, name)
        return record(module, examples, name) or export(module, examples, name)


def _refuse_recurrent_layers(model: nn.Module, name: str) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase | nn.RNNCellBase):
            raise CompileError(
                f"{name} is recurrent ({type(layer).__name__}); use a model built on attention"
            )


@contextlib.contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    modes = {layer: layer.training for layer in module.modules()}
    try:
        module.eval()
        yield
    finally:
        for layer, training in modes.items():
            layer.training = training


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    """Quickly, and without the graphs and advice that torch prints when it fails."""
    was_collecting, had_no_traces = gc.isenabled(), getattr(fx_config, "do_not_emit_stack_traces", False)
    disabled = logging.root.manager.disable
    gc.disable()  # tracing makes millions of objects, and scanning them takes a fifth of its time
    fx_config.do_not_emit_stack_traces = True  # no pass reads them
    logging.disable(logging.CRITICAL)
    try:
        with quiet_libraries(), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)
        fx_config.do_not_emit_stack_traces = had_no_traces
        if was_collecting:
            gc.enable()
