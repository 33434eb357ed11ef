"""Writes down the ATen calls that a function makes, and runs none of them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from specc.frontend.recording.shapes import NotRecordable, StandIn, SymbolicShapes
from specc.frontend.recording.tape import CONSTANT, INPUT, AtenCall, Inferred, Tape, TapeStep, TensorSpec
from specc.frontend.recording.views import View

aten = torch.ops.aten


@contextmanager
def whole_ops() -> Iterator[None]:
    """Autograd would split a composite op, such as `linear`, before a recorder saw it."""
    with torch.no_grad(), torch._C._AutoDispatchBelowADInplaceOrView():
        yield


@dataclass
class _Allocation:
    """What a tensor shares with its views."""

    is_given: bool = False  # so that a write would outlast the function
    writes: int = 0


@dataclass
class _Tracked:
    tensor: Tensor  # kept alive, so that its id stays its own
    number: int
    spec: TensorSpec
    memory: _Allocation
    writes_seen: int
    view: View | None = None  # how it was made, if it shares another tensor's memory


class Recorder(TorchDispatchMode):
    """Any real tensor that the function reads is a constant. `names` has their names, by id.

    The tape is functional: an op in place becomes its plain twin. A write through a view is put back into
    the tensors that it is a view of, and their other views are taken again when they are next read.
    """

    def __init__(
        self, shapes: SymbolicShapes, infer: Callable[[AtenCall], Inferred], names: Mapping[int, str]
    ) -> None:
        super().__init__()
        self.shapes, self._infer, self._names = shapes, infer, names
        self.constants: list[Tensor] = []  # in the order of their steps
        self.modules = [""]  # those being called, outermost first
        self._steps: list[TapeStep] = []
        self._tracked: dict[int, _Tracked] = {}
        self._values = 0

    def input(self, spec: TensorSpec, name: str = "") -> Tensor:
        return self._given(self.shapes.stand_in(spec), spec, INPUT, name).tensor

    def tape(self, results: Iterable[Tensor]) -> Tape:
        numbers = tuple(self._read(each).number for each in results)
        return Tape(self._steps, numbers)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten.detach_.default:
            return args[0]
        if op is aten.lift_fresh.default:  # the end of torch.tensor(...)
            op = aten.clone.default
        if op._schema.is_mutable:
            return self._write(op, args, kwargs or {})
        return self.record(op, args, kwargs or {})

    def record(self, op: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        operands: list[_Tracked] = []

        def spec_of(tensor: Tensor) -> TensorSpec:
            operands.append(self._read(tensor))
            return operands[-1].spec

        encoded = tuple(self.shapes.encode(each, spec_of) for each in args)
        named = tuple((name, self.shapes.encode(each, spec_of)) for name, each in kwargs.items())
        inferred = self._infer(AtenCall(str(op), encoded, named))
        if inferred.returned is not None:
            return operands[inferred.returned].tensor
        if not (call := inferred.call).results:  # an assertion
            return [] if call.returns_list else None
        self._steps.append(TapeStep(call, tuple(each.number for each in operands), self.modules[-1]))
        results = []
        for place, (spec, base) in enumerate(zip(call.results, inferred.bases, strict=True)):
            memory = _Allocation() if base is None else operands[base].memory
            made = self._track(self.shapes.stand_in(spec), spec, memory)
            if base is not None:
                made.view = View(
                    operands[base].tensor, op, args, kwargs, place if call.returns_list else None
                )
            results.append(made.tensor)
        return results if call.returns_list else results[0]

    def _write(self, op: Any, args: Any, kwargs: Mapping[str, Any]) -> Tensor:
        twin, target = _functional_twin(op), self._read(args[0])
        if target.memory.is_given:
            raise NotRecordable(f"{op} writes to a constant")
        value = self.record(twin, args, kwargs)
        if value.dtype != target.tensor.dtype:
            value = self.record(aten._to_copy.default, (value,), {"dtype": target.tensor.dtype})
        changed = [(target, self._read(value).number)]
        while view := changed[-1][0].view:
            value = view.put_back(value, self.record)
            changed.append((self._tracked[id(view.base)], self._read(value).number))
        target.memory.writes += 1
        for tracked, number in changed:
            tracked.number, tracked.writes_seen = number, target.memory.writes
        return target.tensor

    def _read(self, tensor: Tensor) -> _Tracked:
        if (tracked := self._tracked.get(id(tensor))) is None:
            if isinstance(tensor, StandIn):
                raise NotRecordable("a tensor was made behind the recorder's back")
            self.constants.append(tensor)
            return self._given(tensor, self.shapes.spec_of(tensor), CONSTANT, self._names.get(id(tensor), ""))
        if tracked.writes_seen != tracked.memory.writes:
            assert tracked.view is not None
            tracked.number = self._read(tracked.view.taken_again(self.record)).number
            tracked.writes_seen = tracked.memory.writes
        return tracked

    def _given(self, tensor: Tensor, spec: TensorSpec, kind: str, name: str) -> _Tracked:
        self._steps.append(TapeStep(AtenCall(kind, (), (), (spec,)), (), name))
        return self._track(tensor, spec, _Allocation(is_given=True))

    def _track(self, tensor: Tensor, spec: TensorSpec, memory: _Allocation) -> _Tracked:
        self._tracked[id(tensor)] = _Tracked(tensor, self._values, spec, memory, memory.writes)
        self._values += 1
        return self._tracked[id(tensor)]


def _functional_twin(op: Any) -> Any:
    """`add.Tensor` for `add_.Tensor`."""

    def parameters(each: Any) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in each._schema.arguments]

    name = op.overloadpacket.__name__
    if op.namespace == "aten" and name.endswith("_") and torch.Tag.inplace_view not in op.tags:
        packet = getattr(aten, name[:-1], None)
        for twin in (getattr(packet, overload) for overload in packet or ()):
            if parameters(twin) == parameters(op) and not twin._schema.is_mutable:
                return twin
    raise NotRecordable(f"{op} has no functional form")
