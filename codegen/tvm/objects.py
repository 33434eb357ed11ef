"""Each function's machine code, kept on disk for later compiles."""

import json
import tempfile
from base64 import b64decode, b64encode
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import tvm
import xxhash

from specc import cache
from specc.codegen.plan.calls import bind
from specc.codegen.tvm.builder import Function, equal
from specc.codegen.tvm.isa import Isa
from specc.codegen.tvm.kernel import EMITTERS, Kernel, Library
from specc.ir.op import Op

_MOST_THREADS = 8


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


def kernel_objects(calls: Iterable[tuple[Op, tuple[Hashable, ...]]], isa: Isa) -> list[Object]:
    """One for each call. LLVM runs outside Python's lock, so threads share the work."""
    pool = ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_THREADS))
    try:
        builds = _ObjectBuilds(isa, pool)
        return [each.result() for each in [builds.kernel(op, shapes) for op, shapes in calls]]
    finally:
        pool.shutdown(cancel_futures=True)


def build(function: Function, isa: Isa) -> Any:
    """Straight to LLVM: the kernels are already scheduled, and TVM's simplifier inlines every binding."""
    target = tvm.target.Target(isa.target())
    module = tvm.IRModule({function.name: function.finish().with_attr("target", target)})
    return tvm.get_global_func("target.build.llvm")(module, target)


class _ObjectBuilds:
    def __init__(self, isa: Isa, pool: ThreadPoolExecutor) -> None:
        self._isa, self._pool = isa, pool
        tvm.target.Target(isa.target())  # before any thread: this sets LLVM up, with no lock
        self._generator = cache.generator_key("apache-tvm", "apache-tvm-ffi")
        self._started: dict[str, Future[Object]] = {}

    def kernel(self, op: Op, shapes: tuple[Hashable, ...]) -> Future[Object]:
        spelling = repr(shapes)  # unlike equality, it tells 0.0 from -0.0 and 1 from 1.0
        name, library = f"{op.__name__}_{xxhash.xxh3_64_hexdigest(spelling.encode())}", Library(self._isa)
        return self._start(name, spelling, partial(_written_kernel, op, shapes, library), library)

    def _start(
        self, name: str, spelling: str, write: Callable[[str], Function], library: Library
    ) -> Future[Object]:
        if name in self._started:
            return self._started[name]
        key = cache.key_of(self._generator, repr(self._isa), self._isa.target(), name, spelling)
        if stored := cache.read("kernels", key):
            self._started[name] = self._pool.submit(Object.from_json, json.loads(stored))
        else:
            function = write(name)
            scratch = (library.private_bytes, library.shared_bytes) if isinstance(function, Kernel) else ()
            routines = [callee for callee in function.callees if callee in library.routines]
            callees = [self._start(each, "", library.written, library) for each in routines]
            self._started[name] = self._pool.submit(self._compile, key, function, callees, scratch)
        return self._started[name]

    def _compile(
        self, key: str, function: Function, callees: list[Future[Object]], scratch: tuple[int, ...]
    ) -> Object:
        """The callees were queued first, so waiting for them cannot stall the pool."""
        with tempfile.TemporaryDirectory(prefix="specc-") as folder:
            build(function, self._isa).write_to_file(str(path := Path(folder) / "function.o"))
            made = Object(
                function.name, path.read_bytes(), tuple(each.result() for each in callees), *scratch
            )
        cache.write("kernels", key, f"{made.name} ({self._isa.name})", json.dumps(made.to_json()).encode())
        return made


def _written_kernel(op: Op, shapes: tuple[Hashable, ...], library: Library, name: str) -> Kernel:
    kernel = Kernel(name, library)
    operands = bind(shapes, kernel.operand)
    if EMITTERS[op].changes_gate:
        kernel.barrier()  # every thread must have seen the old count, or some would skip the launch
    with kernel.when(equal(kernel.thread, 0)) if EMITTERS[op].is_serial else nullcontext():
        EMITTERS[op].write(kernel, *operands)
    return kernel
