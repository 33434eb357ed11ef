"""Runs a module under the recorder, and keeps what torch worked out in the disk cache."""

import contextlib
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler
from torch._export.utils import _compiling_state_context
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._pytree import tree_leaves

from specc import cache
from specc.frontend.exported import Exported
from specc.frontend.recording.decomposition import decomposed
from specc.frontend.recording.graph import to_exported
from specc.frontend.recording.memo import CallMemo
from specc.frontend.recording.recorder import Recorder, whole_ops
from specc.frontend.recording.shapes import NotRecordable, SymbolicShapes


def record(module: nn.Module, examples: Mapping[str, Tensor], name: str) -> tuple[Exported, bool] | None:
    """Also whether it returns a list. The examples are each `[1, T, ...]`, and named by their roles.

    None if it cannot be recorded. Export takes more, and says what is wrong with the rest.
    """
    stored = cache.read("captures", key := _cache_key(module, name))
    names = {id(tensor): path for path, tensor in chain(module.named_parameters(), module.named_buffers())}
    try:
        memo = CallMemo(shapes := SymbolicShapes(), stored)
        recorder = Recorder(shapes, memo.infer, names)
        inputs = [recorder.input(shapes.of_any_length(example), role) for role, example in examples.items()]
        returned = _run(module, inputs, recorder)
        tape = recorder.tape(each for each in tree_leaves(returned) if isinstance(each, Tensor))
        exported = to_exported(decomposed(tape, memo.parts), shapes, recorder.constants, name)
    except Exception:
        return None
    if memo.has_grown:
        cache.write("captures", key, name, memo.to_bytes(), replace=bool(stored))
    return exported, not isinstance(returned, Tensor)


def _cache_key(module: nn.Module, name: str) -> str:
    """The name and the sizes only choose an entry that is likely to know this model's calls."""
    sizes = sorted({(str(each.dtype), *each.shape) for each in module.parameters()})
    return cache.key_of(cache.generator_key("torch", "sympy"), str(torch.get_default_dtype()), name, sizes)


def _run(module: nn.Module, inputs: list[Tensor], recorder: Recorder) -> Any:
    with (
        _keeping_no_state(module),
        _naming_modules(module, recorder.modules),
        # As under export, so that the model's code takes the same branches and may slice by a length.
        _compiling_state_context(),
        _NonStrictTorchFunctionHandler(),
        whole_ops(),
        recorder,
    ):
        return module(*inputs)


@contextlib.contextmanager
def _keeping_no_state(module: nn.Module) -> Iterator[None]:
    """Undoes what a call leaves in the modules' attributes, lists and dictionaries."""
    attributes = [vars(layer) for layer in module.modules()]
    held = [each for values in attributes for each in values.values() if isinstance(each, dict | list)]
    copies = [(each, each.copy()) for each in (*attributes, *held)]
    buffers = list(map(id, module.buffers()))
    try:
        yield
        if list(map(id, module.buffers())) != buffers:
            raise NotRecordable("a buffer was replaced")
    finally:
        for container, before in copies:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(before)


@contextlib.contextmanager
def _naming_modules(root: nn.Module, stack: list[str]) -> Iterator[None]:
    paths = {id(layer): path for path, layer in root.named_modules()}

    def enter(layer: nn.Module, *_: Any) -> None:
        if id(layer) in paths:
            stack.append(paths[id(layer)])

    def leave(layer: nn.Module, *_: Any) -> None:
        if id(layer) in paths:
            stack.pop()

    with register_module_forward_pre_hook(enter), register_module_forward_hook(leave, always_call=True):
        yield
