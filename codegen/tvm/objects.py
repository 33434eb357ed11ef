"""Each function's machine code, kept so that later compiles in this process reuse it."""

import tempfile
from collections.abc import Hashable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import tvm
import xxhash

from specc.codegen.plan.calls import bind
from specc.codegen.tvm.builder import Function, equal
from specc.codegen.tvm.isa import Isa
from specc.codegen.tvm.kernel import EMITTERS, Kernel, Library
from specc.ir.op import Op

_KERNELS_KEPT = 4096  # a few kilobytes each
_routines: dict[tuple[Isa, str], "Object"] = {}


@dataclass(frozen=True)
class Object:
    name: str
    code: bytes
    callees: tuple["Object", ...]
    private_bytes: int = 0
    shared_bytes: int = 0

    def with_callees(self) -> Iterator["Object"]:
        yield self
        for callee in self.callees:
            yield from callee.with_callees()


@lru_cache(_KERNELS_KEPT)
def kernel_object(op: Op, shapes: tuple[Hashable, ...], isa: Isa, spelling: str) -> Object:
    """`spelling` is the `repr` of the shapes, which tells 0.0 from -0.0 and 1 from 1.0."""
    library = Library(isa)
    kernel = Kernel(f"{op.__name__}_{xxhash.xxh3_64_hexdigest(spelling.encode())}", library)
    operands = bind(shapes, kernel.operand)
    if EMITTERS[op].changes_gate:
        kernel.barrier()  # every thread must have seen the old count, or some would skip the launch
    with kernel.when(equal(kernel.thread, 0)) if EMITTERS[op].is_serial else nullcontext():
        EMITTERS[op].write(kernel, *operands)
    return _compiled(kernel, library, library.private_bytes, library.shared_bytes)


def build(function: Function, isa: Isa) -> Any:
    """Straight to LLVM: the kernels are already scheduled, and TVM's simplifier inlines every binding."""
    target = tvm.target.Target(isa.target())
    module = tvm.IRModule({function.name: function.finish().with_attr("target", target)})
    return tvm.get_global_func("target.build.llvm")(module, target)


def _compiled(function: Function, library: Library, *scratch: int) -> Object:
    names = [name for name in function.callees if name in library.routines]
    for name in names:
        if (library.isa, name) not in _routines:
            _routines[library.isa, name] = _compiled(library.written(name), library)
    with tempfile.TemporaryDirectory(prefix="specc-") as folder:
        build(function, library.isa).write_to_file(str(path := Path(folder) / "function.o"))
        code = path.read_bytes()
    return Object(function.name, code, tuple(_routines[library.isa, name] for name in names), *scratch)
