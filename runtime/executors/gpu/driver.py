"""The few calls of CUDA's driver that a round needs. An artifact runs with no other part of CUDA."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_ulonglong, c_void_p
from dataclasses import dataclass
from typing import Any

from specc.runtime.errors import SpeccError

LIBRARY = "libcuda.so.1"
# Values from cuda.h.
_CAPABILITY_MAJOR, _CAPABILITY_MINOR, _MAX_DYNAMIC_SHARED = 75, 76, 8
_NON_BLOCKING, _RECORD_EXTERNAL = 1, 1
_PROGRAMMATIC_SERIALIZATION, _FIRST_VERSION_TO_CAPTURE_IT = 6, 12030
_CONDITIONAL_NODE, _FIRST_VERSION_WITH_THEM, _SET_DEPENDENCIES = 13, 12040, 1
_OLDEST_VERSION = 12000
_CAPTURE_RELAXED = 2  # the garbage collector may free another model during a capture
# Each function's arguments, where `out` is a pointer to a result.
_out = c_void_p
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (_out,),
    "cuGetErrorString": (c_int, _out),
    "cuDeviceGetCount": (_out,),
    "cuDeviceGetName": (_out, c_int, c_int),
    "cuDeviceGet": (_out, c_int),
    "cuDeviceGetAttribute": (_out, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (_out, c_int),
    "cuDevicePrimaryCtxRelease_v2": (c_int,),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (_out,),
    "cuStreamCreate": (_out, c_uint),
    "cuStreamDestroy_v2": (c_void_p,),
    "cuStreamSynchronize": (c_void_p,),
    "cuMemGetInfo_v2": (_out, _out),
    "cuMemAlloc_v2": (_out, c_size_t),
    "cuMemFree_v2": (c_uint64,),
    "cuMemsetD8Async": (c_uint64, c_ubyte, c_size_t, c_void_p),
    "cuMemHostRegister_v2": (c_void_p, c_size_t, c_uint),
    "cuMemHostUnregister": (c_void_p,),
    "cuMemcpyHtoDAsync_v2": (c_uint64, c_void_p, c_size_t, c_void_p),
    "cuMemcpyDtoHAsync_v2": (c_void_p, c_uint64, c_size_t, c_void_p),
    "cuModuleLoadData": (_out, c_char_p),
    "cuModuleUnload": (c_void_p,),
    "cuModuleGetFunction": (_out, c_void_p, c_char_p),
    "cuFuncSetAttribute": (c_void_p, c_int, c_int),
    "cuLaunchKernelEx": (c_void_p, c_void_p, c_void_p, c_void_p),
    "cuEventCreate": (_out, c_uint),
    "cuEventDestroy_v2": (c_void_p,),
    "cuEventRecordWithFlags": (c_void_p, c_void_p, c_uint),
    "cuEventElapsedTime": (_out, c_void_p, c_void_p),
    "cuStreamBeginCapture_v2": (c_void_p, c_int),
    "cuStreamEndCapture": (c_void_p, _out),
    "cuGraphInstantiateWithFlags": (_out, c_void_p, c_ulonglong),
    "cuGraphDestroy": (c_void_p,),
    "cuGraphExecDestroy": (c_void_p,),
    "cuGraphLaunch": (c_void_p, c_void_p),
}
_CONDITIONAL_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuStreamGetCaptureInfo_v2": (c_void_p, _out, _out, _out, _out, _out),
    "cuStreamUpdateCaptureDependencies": (c_void_p, c_void_p, c_size_t, c_uint),
    "cuStreamBeginCaptureToGraph": (c_void_p, c_void_p, c_void_p, c_void_p, c_size_t, c_int),
    "cuGraphConditionalHandleCreate": (_out, c_void_p, c_void_p, c_uint, c_uint),
    "cuGraphAddNode": (_out, c_void_p, c_void_p, c_size_t, c_void_p),
}
# Only a kernel can set a condition. The driver compiles this one, for whichever GPU it has.
_SET_CONDITION = b"""
.version 7.0
.target sm_80
.address_size 64
.extern .func cudaGraphSetConditional(.param .b64 handle, .param .b32 value);
.visible .entry set_condition(.param .u64 condition, .param .u64 count) {
    .reg .b64 %handle, %address;
    .reg .b32 %rows;
    .param .b64 first;
    .param .b32 second;
    ld.param.u64 %handle, [condition];
    ld.param.u64 %address, [count];
    ld.global.u32 %rows, [%address];
    min.u32 %rows, %rows, 1;
    st.param.b64 [first], %handle;
    st.param.b32 [second], %rows;
    call.uni cudaGraphSetConditional, (first, second);
    ret;
}
"""


class NoGpuError(SpeccError):
    pass


@dataclass(frozen=True)
class Launch:
    function: int
    grid: tuple[int, int, int]
    threads: int
    shared: int
    arguments: Sequence[int]
    starts_early: bool = False


@dataclass(frozen=True)
class Skippable:
    """Launches that would do nothing while the number at `count` is 0."""

    count: int
    launches: Sequence[Launch]


class _ConditionalNode(ctypes.Structure):
    _fields_ = (
        ("type", c_int * 4),
        ("handle", c_uint64),
        ("kind", c_int),
        ("size", c_uint),
        ("bodies", ctypes.POINTER(c_void_p)),
        ("context", c_void_p),
        ("reserved", c_uint64 * 26),
    )


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("value", c_uint64 * 8))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", c_uint),
    )


def version_text(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


class Device:
    """A GPU, and a stream on it. Its methods are called within `current`. `close` frees all that was made."""

    def __init__(self, number: int = 0) -> None:
        try:
            self._library = ctypes.CDLL(LIBRARY)
            self._declare({name: SIGNATURES[name] for name in ("cuDriverGetVersion", "cuGetErrorString")})
            self.version: int = self._result(c_int, "cuDriverGetVersion")
            if self.version < _OLDEST_VERSION:
                raise SpeccError(f"its driver is for CUDA {version_text(self.version)}, and specc needs 12.0")
            self._declare(
                SIGNATURES | (_CONDITIONAL_SIGNATURES if self.version >= _FIRST_VERSION_WITH_THEM else {})
            )
            self._call("cuInit", 0)
        except (OSError, AttributeError, SpeccError) as error:
            cause = (
                "its driver is not installed" if isinstance(error, OSError) else str(error).partition(";")[0]
            )
            raise NoGpuError(f"this machine has no usable CUDA GPU ({cause})") from error
        if number >= (count := self._result(c_int, "cuDeviceGetCount")):
            raise SpeccError(f"there is no cuda:{number}; this process sees {count} GPU(s), numbered from 0")
        device, name = self._result(c_int, "cuDeviceGet", number), ctypes.create_string_buffer(256)
        self._call("cuDeviceGetName", name, len(name), device)
        self.name, attributes = name.value.decode(), (_CAPABILITY_MAJOR, _CAPABILITY_MINOR)
        self.major, self.minor = (
            self._result(c_int, "cuDeviceGetAttribute", each, device) for each in attributes
        )
        self._made, self._modules, self._graphs = ExitStack(), dict[bytes, int](), set[int]()
        self._process, self._handle = os.getpid(), device
        self._context = self._result(c_void_p, "cuDevicePrimaryCtxRetain", device)
        with self.current():
            self._stream, self._inner_stream = (
                self._make("cuStreamCreate", "cuStreamDestroy_v2", _NON_BLOCKING) for _ in range(2)
            )
            self._marks = [self._make("cuEventCreate", "cuEventDestroy_v2", 0) for _ in range(2)]

    @contextmanager
    def current(self) -> Iterator[None]:
        """A context belongs to a thread. Any thread may run a round, and gets its own context back."""
        if self._process != os.getpid():
            raise SpeccError(
                "CUDA does not survive a fork; load the model in the child, and start it by spawning"
            )
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._library.cuCtxPopCurrent_v2(None)

    def free_bytes(self) -> int:
        return self._result(c_size_t, "cuMemGetInfo_v2", byref(c_size_t()))

    def allocate(self, size: int) -> int:
        address = self._make("cuMemAlloc_v2", "cuMemFree_v2", size)
        self._call("cuMemsetD8Async", address, 0, size, self._stream)
        return address

    def pin(self, host: int, size: int) -> None:
        self._call("cuMemHostRegister_v2", host, size, 0)
        self._made.callback(self._library.cuMemHostUnregister, host)

    def upload(self, address: int, host: int, size: int) -> None:
        self._call("cuMemcpyHtoDAsync_v2", address, host, size, self._stream)

    def download(self, host: int, address: int, size: int) -> None:
        self._call("cuMemcpyDtoHAsync_v2", host, address, size, self._stream)

    def function(self, image: bytes, name: str, shared: int) -> int:
        if image not in self._modules:
            self._modules[image] = self._make("cuModuleLoadData", "cuModuleUnload", image)
        function = self._result(c_void_p, "cuModuleGetFunction", self._modules[image], name.encode())
        self._call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED, shared)
        return function

    def capture(self, *parts: Sequence[Launch | Skippable]) -> int:
        """A graph of one list, or two. After a replay, `timed_seconds` says how long the second took."""
        is_asked = os.environ.get("SPECC_CONDITIONAL_NODES") == "1"  # they have not been timed on a GPU
        can_skip = is_asked and self.version >= _FIRST_VERSION_WITH_THEM
        if can_skip and any(isinstance(each, Skippable) for part in parts for each in part):
            self._set_condition = self.function(_SET_CONDITION, "set_condition", 0)
        graph = c_void_p()
        self._call("cuStreamBeginCapture_v2", self._stream, _CAPTURE_RELAXED)
        try:
            try:
                for part, mark in zip(parts, self._marks, strict=False):
                    self._record(part if can_skip else _flattened(part), self._stream)
                    if len(parts) > 1:
                        self._call("cuEventRecordWithFlags", mark, self._stream, _RECORD_EXTERNAL)
            finally:
                self._call("cuStreamEndCapture", self._stream, byref(graph))
            self._graphs.add(made := self._result(c_void_p, "cuGraphInstantiateWithFlags", graph, 0))
        finally:
            self._library.cuGraphDestroy(graph)
        return made

    def discard(self, graph: int) -> None:
        self._graphs.remove(graph)
        self._library.cuGraphExecDestroy(graph)

    def replay(self, graph: int) -> None:
        self._call("cuGraphLaunch", graph, self._stream)

    def wait(self) -> None:
        self._call("cuStreamSynchronize", self._stream)

    def timed_seconds(self) -> float:
        return self._result(c_float, "cuEventElapsedTime", *self._marks) / 1e3

    def close(self) -> None:
        if self._context and self._process == os.getpid():
            with self.current():
                for graph in list(self._graphs):
                    self.discard(graph)
                self._made.close()
            self._library.cuDevicePrimaryCtxRelease_v2(self._handle)
        self._context = None

    def _record(self, launches: Sequence[Launch | Skippable], stream: int) -> None:
        follows_kernel = False
        for each in launches:
            if isinstance(each, Skippable):
                self._record_conditional(each)
            else:
                self._launch(each, stream, follows_kernel and self.version >= _FIRST_VERSION_TO_CAPTURE_IT)
            follows_kernel = isinstance(each, Launch)

    def _record_conditional(self, skippable: Skippable) -> None:
        graph, before, count = c_void_p(), c_void_p(), c_size_t()
        capture = self._stream, byref(c_int()), None, byref(graph), byref(before), byref(count)
        self._call("cuStreamGetCaptureInfo_v2", *capture)
        handle = self._result(c_uint64, "cuGraphConditionalHandleCreate", graph, self._context, 0, 0)
        self._launch(
            Launch(self._set_condition, (1, 1, 1), 1, 0, (handle, skippable.count)), self._stream, False
        )
        self._call("cuStreamGetCaptureInfo_v2", *capture)
        condition = _ConditionalNode((_CONDITIONAL_NODE,), handle, 0, 1, None, self._context)
        node = c_void_p(self._result(c_void_p, "cuGraphAddNode", graph, before, count, byref(condition)))
        self._call("cuStreamUpdateCaptureDependencies", self._stream, byref(node), 1, _SET_DEPENDENCIES)
        inner = self._inner_stream
        self._call("cuStreamBeginCaptureToGraph", inner, condition.bodies[0], None, None, 0, _CAPTURE_RELAXED)
        try:
            self._record(skippable.launches, inner)
        finally:
            self._call("cuStreamEndCapture", inner, byref(c_void_p()))

    def _launch(self, launch: Launch, stream: int, may_start_early: bool) -> None:
        count = len(launch.arguments)
        values = (c_uint64 * count)(*launch.arguments)
        pointers = (c_void_p * count)(*(ctypes.addressof(values) + 8 * i for i in range(count)))
        early = ctypes.pointer(_LaunchAttribute(_PROGRAMMATIC_SERIALIZATION, (1,)))
        config = _LaunchConfig(
            launch.grid,
            (launch.threads, 1, 1),
            launch.shared,
            stream,
            early,
            may_start_early and launch.starts_early,
        )
        self._call("cuLaunchKernelEx", byref(config), launch.function, pointers, None)

    def _declare(self, signatures: dict[str, tuple[Any, ...]]) -> None:
        for name, arguments in signatures.items():
            getattr(self._library, name).argtypes = arguments

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            text = c_char_p()
            self._library.cuGetErrorString(status, byref(text))
            cause = (text.value or b"error %d" % status).decode()
            raise SpeccError(f"CUDA's {name} failed: {cause}; check the GPU and its driver with nvidia-smi")

    def _result(self, kind: Any, name: str, *arguments: Any) -> Any:
        result = kind()
        self._call(name, byref(result), *arguments)
        return result.value

    def _make(self, name: str, undo: str, *arguments: Any) -> int:
        made = self._result(c_void_p, name, *arguments)
        self._made.callback(getattr(self._library, undo), made)
        return made


def _flattened(launches: Sequence[Launch | Skippable]) -> list[Launch]:
    return [one for each in launches for one in (each.launches if isinstance(each, Skippable) else [each])]
