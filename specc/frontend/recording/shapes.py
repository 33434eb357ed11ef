"""Sizes in terms of the sequence's length, and tensors that have nothing else."""

import functools
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._prims_common import make_contiguous_strides_for
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._mode_utils import no_dispatch
from torch.utils._sympy import functions

from specc.frontend.exported import EXAMPLE_LENGTH
from specc.frontend.guards import longest_traced
from specc.frontend.recording.tape import Argument, AtenCall, Inferred, Size, TensorSpec
from specc.ir.weights import dtype_name

_FUNCTIONS = {
    function.__name__: function
    for function in (
        *(sympy.Add, sympy.Mul, sympy.Pow, functions.Max, functions.Min),
        *(functions.FloorDiv, functions.CleanDiv, functions.Mod, functions.PythonMod),
    )
}


class NotRecordable(Exception):
    """The function does something that takes `torch.export` itself."""


class StandIn(Tensor):
    """A tensor with no storage. Only a recorder can run ops on it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise NotRecordable(f"{op} ran outside the recording")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StandIn({list(self.shape)}, {self.dtype})"


def op_named(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), torch.ops)


class SymbolicShapes:
    """Turns sizes, tensors and arguments into plain data and back. torch keeps the bounds on the length."""

    def __init__(self) -> None:
        self._env = ShapeEnv(duck_shape=False)
        self._fake_mode = FakeTensorMode(shape_env=self._env)
        self.symbol = self._env.create_symbol(EXAMPLE_LENGTH, ConstantSource("length"), DimDynamic.DYNAMIC)
        # Symbolic arithmetic takes nearly all of export's time, so none is done twice.
        self.size, self.infer = functools.cache(self._size), functools.cache(self._infer)
        self.prototype, self._fake = functools.cache(self._prototype), functools.cache(self._new_fake)

    @property
    def has_guards(self) -> bool:
        """Whether any answer so far holds only for some lengths."""
        return bool(self._env.guards or self._env.deferred_runtime_asserts)

    def longest(self) -> int | None:
        if not self.size("length").node.expr.is_symbol:
            raise NotRecordable("the length is fixed")
        upper = self._env.var_to_range[self.symbol].upper
        return longest_traced(self._env, {self.symbol}, EXAMPLE_LENGTH, upper)

    def spec_of(self, tensor: Tensor) -> TensorSpec:
        shape, strides = (tuple(map(self._plain, sizes)) for sizes in (tensor.shape, tensor.stride()))
        return TensorSpec(dtype_name(tensor), shape, strides)

    def of_any_length(self, example: Tensor) -> TensorSpec:
        """A dense tensor like the example, which is `[1, T, ...]`."""
        shape = (example.shape[0], "length", *example.shape[2:])
        strides = make_contiguous_strides_for(list(map(self.size, shape)))
        return TensorSpec(dtype_name(example), shape, tuple(map(self._plain, strides)))

    def stand_in(self, spec: TensorSpec) -> Tensor:
        with no_dispatch():
            return Tensor._make_subclass(StandIn, self.prototype(spec))

    def encode(self, value: Any, tensor: Callable[[Tensor], TensorSpec]) -> Argument:
        match value:
            case Tensor():
                return "tensor", tensor(value)
            case list() | tuple():
                return "list", tuple(self.encode(each, tensor) for each in value)
            case torch.SymInt():
                return "size", self._plain(value)
            case float():
                return "float", repr(value)  # which tells 0.0 from -0.0
            case None | int() | str():
                return type(value).__name__, value
            case torch.device():
                return "device", str(value)
            case torch.dtype() | torch.layout() | torch.memory_format():
                return "torch", str(value).removeprefix("torch.")
        raise NotRecordable(f"an op takes a {type(value).__name__}")

    def decode(
        self, call: AtenCall, tensor: Callable[[TensorSpec], Any], size: Callable[[Size], Any] | None = None
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def decoded(argument: Argument) -> Any:
            kind, value = argument
            return readers[kind](value) if kind in readers else value

        readers: dict[str, Callable[[Any], Any]] = {
            "tensor": lambda spec: tensor(TensorSpec(*spec)),
            "list": lambda items: list(map(decoded, items)),
            "size": size or self.size,
            "float": float,
            "device": torch.device,
            "torch": functools.partial(getattr, torch),
        }
        return tuple(map(decoded, call.args)), {name: decoded(each) for name, each in call.kwargs}

    def _infer(self, call: AtenCall) -> Inferred:
        """Fills in the results of a call."""
        operands: list[Tensor] = []

        def operand(spec: TensorSpec) -> Tensor:
            operands.append(self._fake(spec, len(operands)))
            return operands[-1]

        args, kwargs = self.decode(call, operand)
        with self._fake_mode, enable_python_dispatcher():
            result = op_named(call.op)(*args, **kwargs)
        results = result if isinstance(result, list | tuple) else [] if result is None else [result]
        if not all(isinstance(each, Tensor) for each in results):
            raise NotRecordable(f"{call.op} gives more than tensors")

        def operand_that(relation: Callable[[Tensor, Any], bool], made: Any) -> int | None:
            return next((place for place, each in enumerate(operands) if relation(each, made)), None)

        return Inferred(
            call._replace(results=tuple(map(self.spec_of, results)), returns_list=results is result),
            tuple(operand_that(torch._C._is_alias_of, each) for each in results),  # type: ignore[attr-defined]
            operand_that(lambda each, made: each is made, result),
        )

    def _plain(self, size: int | torch.SymInt) -> Size:
        return size if isinstance(size, int) else _plain_expression(size.node.expr, self.symbol)

    def _size(self, size: Size) -> Any:
        if isinstance(size, int):
            return size
        expression = self._expression(size)
        return self._env.create_symintnode(expression, hint=int(expression.subs(self.symbol, EXAMPLE_LENGTH)))

    def _expression(self, size: Size) -> Any:
        if isinstance(size, tuple):
            return _FUNCTIONS[size[0]](*map(self._expression, size[1:]))
        return self.symbol if size == "length" else sympy.Integer(size)

    def _sizes(self, spec: TensorSpec) -> tuple[list[Any], list[Any]]:
        return list(map(self.size, spec.shape)), list(map(self.size, spec.strides))

    def _prototype(self, spec: TensorSpec) -> Tensor:
        return Tensor._make_wrapper_subclass(StandIn, *self._sizes(spec), dtype=getattr(torch, spec.dtype))

    def _new_fake(self, spec: TensorSpec, place: int) -> Tensor:
        """One for each place among a call's operands, so that no two of them share memory."""
        with self._fake_mode:
            return torch.empty_strided(*self._sizes(spec), dtype=getattr(torch, spec.dtype))


@functools.lru_cache(4096)
def _plain_expression(expression: Any, length: Any) -> Size:
    if expression.is_Integer:
        return int(expression)
    if expression == length:
        return "length"
    if _FUNCTIONS.get(name := type(expression).__name__) is not type(expression):
        raise NotRecordable(f"a size is {expression}")
    return name, *(_plain_expression(each, length) for each in expression.args)
