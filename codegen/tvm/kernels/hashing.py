"""A few hundred scalar steps for each row. Reference: ops.hash_ids."""

import operator
from collections.abc import Callable, Sequence

from specc.codegen.tvm.builder import Expr, differs, equal, index, larger, mod, select, smaller
from specc.codegen.tvm.kernel import Kernel, Matrix, kernel
from specc.ir import ops
from specc.ir.ops.model.hashing import COMPARISONS, Step

_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "lt", "le", "gt", "ge")},
    "eq": equal,
    "ne": differs,
    "maximum": larger,
    "minimum": smaller,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "remainder": lambda x, y: mod(mod(x, y) + y, y),  # with the divisor's sign, as in torch
    "where": lambda condition, x, y: select(differs(condition, 0), x, y),
}


@kernel(ops.hash_ids)
def hash_ids(k: Kernel, out: Matrix, ids: Matrix, steps: Sequence[Step], results: Sequence[int]) -> None:
    with k.split(out.count) as row:
        values: list[Expr] = []
        for function, *arguments in steps:
            if function == "id":
                value = ids[row][arguments[0]]
            elif function == "number":
                value = index(arguments[0])
            else:
                value = _FUNCTIONS[function](*(values[each] for each in arguments))
            values.append(k.let(select(value, 1, 0) if function in COMPARISONS else value))
        for column, step in enumerate(results):
            out[row][column] = values[step]
