"""Each function's machine code, kept in memory and on disk for later compiles."""

import json
import tempfile
from base64 import b64decode, b64encode
from collections.abc import Callable, Hashable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import tvm
import xxhash

from specc import cache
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

    def to_json(self) -> list[Any]:
        callees = [each.to_json() for each in self.callees]
        return [self.name, b64encode(self.code).decode(), callees, self.private_bytes, self.shared_bytes]

    @staticmethod
    def from_json(fields: list[Any]) -> "Object":
        name, code, callees, *scratch = fields
        return Object(name, b64decode(code), tuple(map(Object.from_json, callees)), *scratch)


@lru_cache(_KERNELS_KEPT)
def kernel_object(op: Op, shapes: tuple[Hashable, ...], isa: Isa, spelling: str) -> Object:
    """`spelling` is the `repr` of the shapes, which tells 0.0 from -0.0 and 1 from 1.0."""
    name = f"{op.__name__}_{xxhash.xxh3_64_hexdigest(spelling.encode())}"
    return _stored(name, isa, partial(_compiled_kernel, op, shapes, isa, name), spelling)


def build(function: Function, isa: Isa) -> Any:
    """Straight to LLVM: the kernels are already scheduled, and TVM's simplifier inlines every binding."""
    target = tvm.target.Target(isa.target())
    module = tvm.IRModule({function.name: function.finish().with_attr("target", target)})
    return tvm.get_global_func("target.build.llvm")(module, target)


def _stored(name: str, isa: Isa, make: Callable[[], Object], spelling: str = "") -> Object:
    generator = cache.generator_key("apache-tvm", "apache-tvm-ffi")
    key = cache.key_of(generator, repr(isa), isa.target(), name, spelling)
    if stored := cache.read("kernels", key):
        return Object.from_json(json.loads(stored))
    cache.write("kernels", key, f"{name} ({isa.name})", json.dumps((made := make()).to_json()).encode())
    return made


def _compiled_kernel(op: Op, shapes: tuple[Hashable, ...], isa: Isa, name: str) -> Object:
    kernel = Kernel(name, library := Library(isa))
    operands = bind(shapes, kernel.operand)
    if EMITTERS[op].changes_gate:
        kernel.barrier()  # every thread must have seen the old count, or some would skip the launch
    with kernel.when(equal(kernel.thread, 0)) if EMITTERS[op].is_serial else nullcontext():
        EMITTERS[op].write(kernel, *operands)
    return _compiled(kernel, library, library.private_bytes, library.shared_bytes)


def _routine(name: str, library: Library) -> Object:
    if (key := (library.isa, name)) not in _routines:
        _routines[key] = _stored(name, library.isa, lambda: _compiled(library.written(name), library))
    return _routines[key]


def _compiled(function: Function, library: Library, *scratch: int) -> Object:
    callees = tuple(_routine(name, library) for name in function.callees if name in library.routines)
    with tempfile.TemporaryDirectory(prefix="specc-") as folder:
        build(function, library.isa).write_to_file(str(path := Path(folder) / "function.o"))
        return Object(function.name, path.read_bytes(), callees, *scratch)
