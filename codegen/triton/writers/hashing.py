"""A few hundred scalar steps for each row. Reference: ops.hash_ids."""

from collections.abc import Sequence

from specc.codegen.triton.source import KernelSource, TritonMatrix, writes
from specc.ir.ops.model.hashing import Step

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_SIGNS |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_FUNCTIONS = {
    **{name: f"(step{{}} {sign} step{{}}).to(tl.int64)" for name, sign in _SIGNS.items()},
    **{name: f"tl.{name}(step{{}}, step{{}})" for name in ("maximum", "minimum")},
    "number": "tl.full([], {}, tl.int64)",
    "remainder": "(step{0} % step{1} + step{1}) % step{1}",  # with the divisor's sign, as in torch
    "where": "tl.where(step{} != 0, step{}, step{})",
}


@writes("hash_ids")
def hash_ids(
    s: KernelSource, out: TritonMatrix, ids: TritonMatrix, steps: Sequence[Step], results: Sequence[int]
) -> None:
    s.each_row(out, warps=1)
    texts = _FUNCTIONS | {"id": f"tl.load({ids['row']} + {{}}).to(tl.int64)"}
    for number, (function, *arguments) in enumerate(steps):
        s.write(f"step{number} = {texts[function].format(*arguments)}")
    for column, step in enumerate(results):
        s.call("tl.store", f"{out['row']} + {column}", f"step{step}.to(tl.int32)")
