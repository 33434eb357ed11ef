"""A graph as `torch.export` gave it, and an evaluator for any part of it at any length."""

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from specc.ir.lazy import LazyTensor
from specc.ir.weights import project

EXAMPLE_LENGTH = 5  # torch freezes a length of 1
HALF_TYPES = (torch.bfloat16, torch.float16)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

# Ops that only rearrange or repeat elements.
LAYOUT_OPS = frozenset(
    {
        *("_unsafe_view", "alias", "cat", "chunk", "clone", "contiguous", "copy", "detach", "expand"),
        *("flatten", "flip", "getitem", "index", "index_select", "lift_fresh_copy", "narrow", "permute"),
        *("repeat", "repeat_interleave", "reshape", "roll", "select", "select_scatter", "slice"),
        *("slice_scatter", "split", "split_with_sizes", "squeeze", "stack", "t", "transpose", "unbind"),
        *("unflatten", "unsqueeze", "view"),
    }
)
JOINING_OPS = frozenset({"cat", "stack", "slice_scatter", "select_scatter"})
# Ops that read only the shape and type of their first argument.
_SHAPE_READERS = frozenset({"full_like", "empty_like"})
_ALLOCATIONS = frozenset({"empty", "empty_like", "empty_permuted", "empty_strided"})  # taken to hold zeros
# Left whole, since the passes read them more easily than their parts. Recurrent ops are kept to be named.
_KEPT = LAYOUT_OPS | {
    *("scaled_dot_product_attention", "linear", "matmul", "layer_norm", "rms_norm", "gelu", "softmax"),
    *("logsumexp", "masked_fill", "tril", "triu", "lstm", "gru", "rnn_tanh", "rnn_relu"),
}


def is_kept(op: Any) -> bool:
    """Export cannot keep a composite op that returns a view."""
    may_alias = any(argument.alias_info is not None for argument in op._schema.arguments)
    return op.overloadpacket.__name__ in _KEPT and not may_alias


def op_name(node: Node) -> str:
    return str(getattr(getattr(node.target, "overloadpacket", node.target), "__name__", node.target))


def chooses_matrices(node: Node) -> bool:
    """Whether it is `table[ids]`, for `bmm` alone to read."""
    args: Any = node.args
    readers = {op_name(user) for user in node.users} - {"sym_size", "_assert_tensor_metadata"}
    is_index = op_name(node) == "index" and len(args[1]) == 1 and args[1][0].meta["val"].ndim == 1
    return is_index and args[0].meta["val"].ndim == 3 and readers == {"bmm"}


def sources(node: Node) -> list[Node]:
    """The nodes whose values, rather than shapes, this one reads."""
    if op_name(node) == "sym_size" or op_name(node) in _SHAPE_READERS:
        return []
    return node.all_input_nodes[-1:] if op_name(node) == "copy" else node.all_input_nodes


@dataclass(frozen=True)
class Exported:
    """A functional ATen graph over one sequence, whose length is each symbol of `lengths`.

    Each input has a role: "positions", "ones" (an attention mask with no padding), or else the name
    of a value that has one row a token.
    """

    name: str
    graph: Graph
    constants: dict[Node, Any]
    roles: dict[Node, str]
    results: list[Node]
    lengths: frozenset[Any]
    longest: int | None  # the end of the exported range

    def size_at(self, size: Any, length: int) -> int:
        if not isinstance(size, torch.SymInt):
            return int(size)
        expression = size.node.expr
        if expression in self.lengths:
            return length
        # Any other symbol is the batch size.
        return int(expression.subs({s: length if s in self.lengths else 1 for s in expression.free_symbols}))

    def shape_at(self, node: Node, length: int) -> list[int]:
        return [self.size_at(size, length) for size in node.meta["val"].shape]

    def length_axes(self, node: Node) -> list[int]:
        sizes = enumerate(node.meta["val"].shape)
        return [axis for axis, size in sizes if self.varies(size)]

    def varies(self, size: Any) -> bool:
        return isinstance(size, _SYMBOLIC) and bool(self.lengths & size.node.expr.free_symbols)

    def live_nodes(self) -> list[Node]:
        """What the results need, in order. That leaves out assertions."""
        live = set(self.results)
        for node in reversed(self.graph.nodes):
            if node in live:
                live.update(sources(node))
        return [node for node in self.graph.nodes if node in live]


@functools.cache
def _warm_vector_maths() -> None:
    """MKL may give a coarse kernel to one thread of a function's first call (PyTorch issue 188792)."""
    for dtype in (torch.float32, torch.float64):
        for name in (
            "sin",
            "cos",
            "tan",
            "exp",
            "log",
            "log2",
            "log10",
            "sqrt",
            "tanh",
            "erf",
            "erfc",
            "atan",
        ):
            getattr(torch, name)(torch.ones(1, dtype=dtype))


class Evaluator:
    """Computes nodes at one length, in float32 wherever the source has 16-bit floats."""

    def __init__(self, exported: Exported, length: int, tokens: Tensor | None = None) -> None:
        _warm_vector_maths()
        self._exported, self.length, self._tokens = exported, length, tokens
        self._values: dict[Node, Any] = dict(exported.constants)

    def __call__(self, wanted: Node) -> Any:
        pending = [wanted]
        while pending:
            node = pending[-1]
            missing = [source for source in self._reads(node) if source not in self._values]
            if node not in self._values and missing:
                pending += missing
                continue
            if pending.pop() not in self._values:
                self._values[node] = self._compute(node)
        return self._values[wanted]

    def results(self) -> list[Tensor]:
        """For every position, even of a model that returns only its last."""
        if self._tokens is None or all(map(self._exported.length_axes, self._exported.results)):
            return self._run()
        lengths = range(1, self.length + 1)
        runs = [Evaluator(self._exported, length, self._tokens[..., :length])._run() for length in lengths]
        return [torch.stack([each.flatten() for each in result])[None] for result in zip(*runs, strict=True)]

    def _run(self) -> list[Tensor]:
        """Drops each value after its last reader."""
        nodes = self._exported.live_nodes()
        last_readers = {source: node for node in nodes for source in sources(node)}
        for node in nodes:
            self(node)
            for source in sources(node):
                if last_readers[source] is node and source not in self._exported.results:
                    del self._values[source]
        return [self(result) for result in self._exported.results]

    def _reads(self, node: Node) -> Iterable[Node]:
        return () if node in self._values else sources(node)

    def _compute(self, node: Node) -> Any:
        exported, name = self._exported, op_name(node)
        if node.op == "placeholder":
            return self._input(node)
        if name == "sym_size":
            return exported.size_at(node.meta["val"], self.length)
        if name == "copy":
            value = self._values[sources(node)[0]].to(_widened(node.meta["val"].dtype))
            return value.expand(exported.shape_at(node, self.length))
        if name in _ALLOCATIONS or name in ("full", "full_like"):
            fill = 0 if name in _ALLOCATIONS else map_arg(node.args[1], self)
            value = torch.tensor(fill, dtype=_widened(node.meta["val"].dtype))
            return value.expand(exported.shape_at(node, self.length))
        return apply(node, self._values.__getitem__)

    def _input(self, node: Node) -> Tensor:
        role, shape = self._exported.roles[node], self._exported.shape_at(node, self.length)
        made = {
            "positions": torch.arange(self.length),
            "ones": torch.ones(self.length),
            "tokens": self._tokens,
        }
        value = made[role]
        assert value is not None
        return value.to(node.meta["val"].dtype).expand(shape)


def apply(node: Node, value_of: Callable[[Node], Any]) -> Any:
    """Runs one node. A 16-bit weight stays so, and uncopied, until arithmetic reads it."""
    args: Any = map_arg(node.args, value_of)
    kwargs: Any = {key: value for key, value in map_arg(node.kwargs, value_of).items() if key != "device"}
    name, target = op_name(node), node.target
    if (
        name == "_to_copy"
        and args[0].dtype in HALF_TYPES
        and _widened(node.meta["val"].dtype) == torch.float32
    ):
        return args[0]
    if name == "clone" and isinstance(args[0], LazyTensor):  # reading it would lose its codes
        return args[0]
    if chooses_matrices(node):
        return _ChosenMatrices(args[0], args[1][0])
    if name == "bmm" and isinstance(args[1], _ChosenMatrices):
        return args[1].products(args[0])
    if name == "bmm" and isinstance(args[0], _ChosenMatrices):
        return _ChosenMatrices(args[0].table.mT, args[0].ids).products(args[1].mT).mT
    if name == "linear" and args[1].ndim == 2:
        bias = map_arg(named_arguments(node)["bias"], value_of)
        return project(_widened(args[0]), args[1]) + (0 if bias is None else bias)
    if name in ("mm", "matmul") and args[1].ndim == 2:
        return project(_widened(args[0]), args[1].T)
    if name == "copy":
        return args[1].expand_as(args[0])
    if name in ("view", "_unsafe_view"):
        return args[0].reshape(args[1])
    if name not in LAYOUT_OPS - JOINING_OPS and name != "embedding":
        args, kwargs = map_aggregate((args, kwargs), _widened)  # type: ignore[misc]
    assert callable(target)
    return operator.call(target, *args, **kwargs)


@dataclass(frozen=True)
class _ChosenMatrices:
    """`table[ids]`, which could take far more memory than the model."""

    table: Tensor
    ids: Tensor

    def products(self, x: Tensor) -> Tensor:
        """`bmm(x, table[ids])`, reading each matrix once."""
        x = _widened(x)
        result = x.new_empty(*x.shape[:-1], self.table.shape[-1])
        for chosen in self.ids.unique().tolist():
            result[self.ids == chosen] = project(x[self.ids == chosen], self.table[chosen].T)
        return result


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in HALF_TYPES else value
    return torch.float32 if isinstance(value, torch.dtype) and value in HALF_TYPES else value


def named_arguments(node: Node) -> dict[str, Any]:
    """Every argument of an ATen call by its name, defaults included. `self` is called `input`."""
    target: Any = node.target
    named = {}
    for place, argument in enumerate(target._schema.arguments):
        given = (
            node.args[place]
            if place < len(node.args)
            else node.kwargs.get(argument.name, argument.default_value)
        )
        named["input" if argument.name == "self" else argument.name] = given
    return named
