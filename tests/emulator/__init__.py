"""A GPU on the host: a stand-in for the driver, with Triton's interpreter or g++ for the kernels."""

import ctypes
import importlib.util
import re
import shutil
import subprocess
import traceback
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import triton
from triton.runtime import interpreter

from emulator import arithmetic
from specc.codegen.triton.assemble import SOURCE_FILE, load_source

HERE = Path(__file__).parent
CUDA_HEADERS = Path(triton.__file__).parent / "backends" / "nvidia" / "include"
_DTYPES = {"*fp32": torch.float32, "*bf16": torch.bfloat16, "*fp16": torch.float16, "*i32": torch.int32}
_DTYPES["*u32"] = torch.uint32


def _argument(value, dtype):
    if dtype is None:
        return value
    assert not value % 16
    return torch.from_numpy(np.ctypeslib.as_array((ctypes.c_uint8 * 4).from_address(value))).view(dtype)


class Emulator:
    def __init__(self, folder):
        self._folder, self._kernels, self.calls = folder, {}, []
        self._patched = set()
        self.path = str(folder / "libcuda.so")
        subprocess.run(
            ["g++", "-shared", "-fPIC", "-I", CUDA_HEADERS, HERE / "driver.cpp", "-o", self.path], check=True
        )
        library = ctypes.CDLL(self.path)
        self.capability, self.driver_version, self.live_allocations, self.early_launches = (
            c_int.in_dll(library, each)
            for each in ("capability", "driver_version", "live_allocations", "early_launches")
        )
        self.device_count, self.last_device, self.live_graphs = (
            c_int.in_dll(library, each) for each in ("device_count", "last_device", "live_graphs")
        )
        self.context_depth, self.launched = library.context_depth, []
        self.free_memory = c_size_t.in_dll(library, "free_memory")
        self._callbacks = {
            "count_parameters": CFUNCTYPE(c_int, c_char_p, c_char_p)(lambda *key: self._kernels[key][0]),
            "run_kernel": CFUNCTYPE(c_int, c_char_p, c_char_p, POINTER(c_uint), c_uint, POINTER(c_uint64))(
                self._run
            ),
            "log_call": CFUNCTYPE(None, c_char_p)(lambda name: self.calls.append(name.decode())),
        }
        for name, callback in self._callbacks.items():
            c_void_p.in_dll(library, name).value = ctypes.cast(callback, c_void_p).value

    def install(self, monkeypatch):
        self.capability.value, self.free_memory.value = 90, 64 << 30
        self.driver_version.value, self.early_launches.value = 13000, 0
        self.device_count.value = 1
        monkeypatch.setattr("specc.runtime.executors.gpu.driver.LIBRARY", self.path)
        monkeypatch.setattr("specc.codegen.triton.lower.assemble", self._assemble_triton)
        if importlib.util.find_spec("tvm"):
            monkeypatch.setattr("specc.codegen.tvm.cuda.lower.assemble", self._assemble_cuda)
            monkeypatch.setattr("specc.codegen.tvm.cuda.lower.nvcc", lambda: "g++")
        monkeypatch.setattr(
            "specc.compiler.phases.artifact.probe", lambda *_: None
        )  # sixty rounds would take minutes
        monkeypatch.setattr("specc.runtime.loading.profiler", lambda *_: None)
        self._hasten_interpreter(monkeypatch)
        arithmetic.install(monkeypatch)

    def _hasten_interpreter(self, monkeypatch):
        """Most of its time goes on patching `tl` again at each call, and on checks that nothing reads."""
        patch, builder = interpreter._patch_lang, interpreter.interpreter_builder

        def once_a_launch(function):
            if function.__module__ not in self._patched:
                self._patched.add(function.__module__)
                return patch(function)

        monkeypatch.setattr(interpreter, "_patch_lang", once_a_launch)
        monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))

    def _run(self, image, name, grid, threads, arguments):
        self._patched.clear()
        self.launched.append(name.decode())
        try:
            return self._kernels[image, name][1](grid, threads, arguments) or 0
        except BaseException:
            traceback.print_exc()
            return 1

    def _new_image(self, cubin):
        """In place of a cubin, the name of a folder that outlives the artifact's own."""
        home = self._folder / str(len(list(self._folder.iterdir())))
        home.mkdir()
        cubin.write_text(str(home))
        return home

    def _assemble_triton(self, folder, requests, architecture):
        home = self._new_image(folder / "interpreted")
        shutil.copy(folder / SOURCE_FILE, home)
        module, binaries = load_source(home), {}
        for name, request in requests.items():
            dtypes = [_DTYPES.get(each) for each in request["signature"].values()]

            def run(grid, threads, given, function=getattr(module, name), dtypes=dtypes):  # noqa: B008
                with np.errstate(all="ignore"):
                    function[tuple(grid[:3])](*map(_argument, given[: len(dtypes)], dtypes))

            self._kernels[bytes(home), name.encode()] = len(dtypes), run
            binaries[name] = {"file": "interpreted", "threads": 1, "shared": 0, "parameters": len(dtypes) + 2}
            binaries[name]["cuda"] = 13000 if architecture in ("sm_100", "sm_120") else 12000
        return binaries

    def adopt(self, folder):
        """An artifact that has a real cubin from TVM.

        The stand-in driver knows a cubin by its first bytes.
        """
        home = self._new_image(self._folder / "adopted")
        self._build_for_host(folder, home, (folder / "kernels.cubin").read_bytes().partition(b"\0")[0])

    def _assemble_cuda(self, folder, architecture):
        self._build_for_host(folder, home := self._new_image(folder / "kernels.cubin"), bytes(home))

    def _build_for_host(self, folder, home, image):
        source = (folder / "kernels.cu").read_text()
        counts = {
            name: text.count(",") + 1
            for name, text in re.findall(r"__global__ void (?:\S+ )?(\w+)\((.*)\);", source)
        }
        for name, count in counts.items():
            arguments = ", ".join(f"a[{i}]" for i in range(count))
            source += f'extern "C" void enter_{name}(const uint64_t *a) {{ {name}({arguments}); }}\n'
        (home / "kernels.cpp").write_text(re.sub(r"#include <(math_constants|cuda).*", "", source))
        options = [
            "-O1",
            "-w",
            "-fno-strict-aliasing",
            "-ffp-contract=off",
            "-U_FORTIFY_SOURCE",
            "-shared",
            "-fPIC",
        ]
        subprocess.run(
            ["g++", *options, "-include", HERE / "cuda_on_host.h", "kernels.cpp", "-o", "k.so"],
            cwd=home,
            check=True,
        )
        library = ctypes.CDLL(str(home / "k.so"))
        for name, count in counts.items():
            entry = getattr(library, f"enter_{name}")
            self._kernels[image, name.encode()] = (
                count,
                lambda *launch, entry=entry: library.launch(entry, *launch),
            )
