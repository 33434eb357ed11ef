"""All that torch has worked out for one model's calls, which is what the disk cache keeps of a capture."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

from specc.frontend.recording.decomposition import decompose_call
from specc.frontend.recording.shapes import SymbolicShapes
from specc.frontend.recording.tape import AtenCall, Inferred, Tape, TapeStep, TensorSpec

Answer = TypeVar("Answer")
_STORED_OPS = ("aten.", "specc.")  # a user's own op may change from one run to the next


class CallMemo:
    """An answer is looked up by the whole of its call, so a changed model gets no stale one.

    Only answers that hold at any length are stored. The others must narrow the bounds in `shapes` each time.
    """

    def __init__(self, shapes: SymbolicShapes, stored: bytes | None) -> None:
        self._shapes, self._unbounded = shapes, SymbolicShapes()
        inferred, parts = _tuples(json.loads(stored)) if stored else ((), ())
        self._inferred = {_call(*call): Inferred(_call(*full), *rest) for call, (full, *rest) in inferred}
        self._parts = {_call(*call): _tape(*tape) for call, tape in parts}
        self._unstored: set[AtenCall] = set()
        self.has_grown = False

    def infer(self, call: AtenCall) -> Inferred:
        return self._answer(self._inferred, call, lambda shapes, call: shapes.infer(call))

    def parts(self, call: AtenCall) -> Tape:
        return self._answer(self._parts, call, decompose_call)

    def to_bytes(self) -> bytes:
        tables = (self._inferred.items(), self._parts.items())
        return json.dumps([[row for row in rows if row[0] not in self._unstored] for rows in tables]).encode()

    def _answer(
        self, known: dict[AtenCall, Answer], call: AtenCall, ask: Callable[[SymbolicShapes, AtenCall], Answer]
    ) -> Answer:
        if call not in known:
            known[call] = ask(self._unbounded, call)
            if self._unbounded.has_guards or not call.op.startswith(_STORED_OPS):
                self._unbounded, known[call] = SymbolicShapes(), ask(self._shapes, call)
                self._unstored.add(call)
            else:
                self.has_grown = True
        return known[call]


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _call(op: str, args: Any, kwargs: Any, results: Any, returns_list: bool) -> AtenCall:
    return AtenCall(op, args, kwargs, tuple(TensorSpec(*each) for each in results), returns_list)


def _tape(steps: Any, results: tuple[int, ...]) -> Tape:
    return Tape([TapeStep(_call(*call), *rest) for call, *rest in steps], results)
