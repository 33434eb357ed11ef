"""The few calls of CUDA's driver that a round needs. An artifact runs with no other part of CUDA."""

import ctypes
from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_ulonglong, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specc.runtime.errors import SpeccError

LIBRARY = "libcuda.so.1"
# Values from cuda.h.
_CAPABILITY_MAJOR, _CAPABILITY_MINOR, _MAX_DYNAMIC_SHARED = 75, 76, 8
_NON_BLOCKING, _RECORD_EXTERNAL = 1, 1
_PROGRAMMATIC_SERIALIZATION, _FIRST_VERSION_TO_CAPTURE_IT = 6, 12030
_CAPTURE_RELAXED = 2  # the garbage collector may free another model during a capture
# Each function's arguments, where `out` is a pointer to a result.
_out = c_void_p
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (_out,),
    "cuGetErrorString": (c_int, _out),
    "cuDeviceGet": (_out, c_int),
    "cuDeviceGetAttribute": (_out, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (_out, c_int),
    "cuDevicePrimaryCtxRelease_v2": (c_int,),
    "cuCtxSetCurrent": (c_void_p,),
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


class Device:
    """The first visible GPU, and one stream on it. `close` frees all that was made."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(LIBRARY)
            for name, arguments in SIGNATURES.items():
                getattr(self._library, name).argtypes = arguments
            self._call("cuInit", 0)
            device = self._result(c_int, "cuDeviceGet", 0)
        except (OSError, AttributeError, SpeccError) as error:
            cause = (
                "its driver is not installed" if isinstance(error, OSError) else str(error).partition(";")[0]
            )
            raise NoGpuError(f"this machine has no usable CUDA GPU ({cause})") from error
        attributes = (_CAPABILITY_MAJOR, _CAPABILITY_MINOR)
        self.major, self.minor = (
            self._result(c_int, "cuDeviceGetAttribute", each, device) for each in attributes
        )
        self._can_overlap = self._result(c_int, "cuDriverGetVersion") >= _FIRST_VERSION_TO_CAPTURE_IT
        self._made, self._modules = ExitStack(), dict[Path, int]()
        self._context = self._result(c_void_p, "cuDevicePrimaryCtxRetain", device)
        self._made.callback(self._library.cuDevicePrimaryCtxRelease_v2, device)
        self.activate()
        self._stream = self._make("cuStreamCreate", "cuStreamDestroy_v2", _NON_BLOCKING)
        self._marks = [self._make("cuEventCreate", "cuEventDestroy_v2", 0) for _ in range(2)]

    def activate(self) -> None:
        """A context belongs to a thread, and any thread may run the next round."""
        self._call("cuCtxSetCurrent", self._context)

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

    def function(self, cubin: Path, name: str, shared: int) -> int:
        if cubin not in self._modules:
            self._modules[cubin] = self._make("cuModuleLoadData", "cuModuleUnload", cubin.read_bytes())
        function = self._result(c_void_p, "cuModuleGetFunction", self._modules[cubin], name.encode())
        self._call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED, shared)
        return function

    def capture(self, untimed: Sequence[Launch], timed: Sequence[Launch]) -> int:
        """A graph of both lists. After a replay, `timed_seconds` says how long the second took."""
        graph = c_void_p()
        self._call("cuStreamBeginCapture_v2", self._stream, _CAPTURE_RELAXED)
        try:
            for launches, mark in zip((untimed, timed), self._marks, strict=True):
                for number, launch in enumerate(launches):
                    self._launch(launch, number > 0 and launch.starts_early and self._can_overlap)
                if timed:
                    self._call("cuEventRecordWithFlags", mark, self._stream, _RECORD_EXTERNAL)
        finally:
            self._call("cuStreamEndCapture", self._stream, byref(graph))
        self._made.callback(self._library.cuGraphDestroy, graph)
        return self._make("cuGraphInstantiateWithFlags", "cuGraphExecDestroy", graph, 0)

    def replay(self, graph: int) -> None:
        self._call("cuGraphLaunch", graph, self._stream)

    def wait(self) -> None:
        self._call("cuStreamSynchronize", self._stream)

    def timed_seconds(self) -> float:
        return self._result(c_float, "cuEventElapsedTime", *self._marks) / 1e3

    def close(self) -> None:
        self._library.cuCtxSetCurrent(self._context)
        self._made.close()

    def _launch(self, launch: Launch, starts_early: bool) -> None:
        count = len(launch.arguments)
        values = (c_uint64 * count)(*launch.arguments)
        pointers = (c_void_p * count)(*(ctypes.addressof(values) + 8 * i for i in range(count)))
        early = ctypes.pointer(_LaunchAttribute(_PROGRAMMATIC_SERIALIZATION, (1,)))
        config = _LaunchConfig(
            launch.grid, (launch.threads, 1, 1), launch.shared, self._stream, early, starts_early
        )
        self._call("cuLaunchKernelEx", byref(config), launch.function, pointers, None)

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
