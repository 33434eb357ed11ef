"""Lowers a tape to core ATen by torch's own decompositions, each distinct call once."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch._decomp import _core_aten_decompositions_post_autograd
from torch._dispatch.python import enable_python_dispatcher

from specc.frontend.exported import is_kept
from specc.frontend.recording.recorder import Recorder, whole_ops
from specc.frontend.recording.shapes import NotRecordable, SymbolicShapes, op_named
from specc.frontend.recording.tape import CONSTANT, INPUT, AtenCall, Tape, TapeStep

_core_decompositions = functools.cache(_core_aten_decompositions_post_autograd)


def decomposed(tape: Tape, parts_of: Callable[[AtenCall], Tape]) -> Tape:
    steps: list[TapeStep] = []
    renumbered: list[int] = []  # the new number of each of the tape's values
    count = 0

    def append(step: TapeStep) -> range:
        nonlocal count
        steps.append(step)
        count += len(step.call.results)
        return range(count - len(step.call.results), count)

    for step in tape.steps:
        if step.call.op in (INPUT, CONSTANT):
            renumbered += append(step)
            continue
        parts, values = parts_of(step.call), [renumbered[each] for each in step.operands]
        for call, operands, _ in parts.steps[len(values) :]:
            values += append(TapeStep(call, tuple(values[each] for each in operands), step.name))
        renumbered += [values[each] for each in parts.results]
    return Tape(steps, tuple(renumbered[each] for each in tape.results))


def decompose_call(shapes: SymbolicShapes, call: AtenCall) -> Tape:
    """The tape's inputs are the call's operands."""
    recorder = _DecomposingRecorder(shapes, shapes.infer, {})
    args, kwargs = shapes.decode(call, recorder.input)
    with whole_ops(), enable_python_dispatcher():
        result = recorder.record(op_named(call.op), args, kwargs)
    results: list[Tensor] = result if call.returns_list else [result]
    found = [shapes.spec_of(each)[:2] for each in results]
    if recorder.constants or found != [spec[:2] for spec in call.results]:
        raise NotRecordable(f"the parts of {call.op} do not stand for it")
    return recorder.tape(results)


class _DecomposingRecorder(Recorder):
    def record(self, op: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        if not is_kept(op):
            with self:
                result = _core_decompositions().get(op, op.decompose)(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return super().record(op, args, kwargs)
