"""Reads the graph and raw tensors of an archive, and touches nothing else in it.

torch's deserializer is given only checked objects, never the file, so the check and the load cannot
disagree about what the zip holds.
"""

import importlib
import json
import sys
from collections import Counter
from pathlib import Path
from typing import IO, Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

import torch
from torch import Tensor, nn
from torch._export.serde import schema, serialize
from torch.export import ExportedProgram

from specc.frontend.sources.archive.allowed import NeedsTrustError
from specc.frontend.sources.archive.decode import decode
from specc.frontend.sources.archive.strip import strip_program
from specc.frontend.sources.messages import TRUST_CODE, one_line, refusal, refusing, some_of

MAX_JSON_BYTES = 512 << 20
# torch stores entries as they are. Zipping them again gains little on weights, and much only on the graph.
MAX_EXPANSION, ALWAYS_UNPACKED_BYTES = 100, 64 << 20
_CHUNK_BYTES = 16 << 20
_AS_SAVED = "give the file as torch.export.save wrote it, uncompressed"
_EXPORT_AGAIN = f"download it again, or export it again with torch {torch.__version__}"


def load_archive(path: Path, *, trust_code: bool) -> ExportedProgram:
    with refusing(path, "is a damaged or incompatible torch.export archive", _EXPORT_AGAIN):
        try:
            with ZipFile(path) as file:
                return _Archive(path, file).read_program()
        except NeedsTrustError as part:
            if not trust_code:
                raise refusal(path, f"holds {part}, so loading it could run code", TRUST_CODE) from None
    with refusing(
        path, "cannot be loaded by torch", "import its custom operators first, or export it without them"
    ):
        return _load_trusted(path)


def _load_trusted(path: Path) -> ExportedProgram:
    from torch.export.passes import move_to_device_pass

    # Registers the ModelOutput types that a Hugging Face model's signature names.
    importlib.import_module("transformers.modeling_outputs")
    with path.open("rb") as file:
        return move_to_device_pass(torch.export.load(file), "cpu")


class _Archive:
    def __init__(self, path: Path, file: ZipFile) -> None:
        self.path = path
        self.file = file
        self._room = max(MAX_EXPANSION * path.stat().st_size, ALWAYS_UNPACKED_BYTES)
        names = file.namelist()
        if "serialized_exported_program.json" in names:
            raise NeedsTrustError("the pickled layout of torch 2.7 or older")
        self.entries = {
            info.filename.partition("/")[2]: info for info in file.infolist() if not info.is_dir()
        }
        counts = Counter(name.partition("/")[2] for name in names if not name.endswith("/"))
        if repeated := [name for name, count in counts.items() if count > 1]:
            raise ValueError(f"duplicate entries: {some_of(repeated)}")

    def read_program(self) -> ExportedProgram:
        model = self._model_name()
        if {f"data/weights/{model}.pt", f"data/constants/{model}.pt"} & self.entries.keys():
            raise NeedsTrustError("the pickled weights of an older torch")
        if "byteorder" in self.entries and self._read_small("byteorder").decode() != sys.byteorder:
            raise ValueError("written with another byte order")
        serialized = json.loads(self._read_small(f"models/{model}.json"))
        if (major := serialized["schema_version"]["major"]) != schema.SCHEMA_VERSION[0]:
            raise ValueError(f"schema version {major}, expected {schema.SCHEMA_VERSION[0]}")
        strip_program(serialized)
        program = decode(schema.ExportedProgram, serialized)
        weights, constants = (self._read_tensors(model, kind) for kind in ("weights", "constants"))
        return serialize.ExportedProgramDeserializer().deserialize(program, weights, constants)

    def _model_name(self) -> str:
        models = [Path(name).stem for name in self.entries if name.startswith("models/")]
        if "model" in models:
            return "model"
        if len(models) == 1:
            return models[0]
        if models:
            raise refusal(
                self.path, f"holds several programs ({some_of(models)})", "save one with torch.export.save"
            )
        if any(name.startswith("data/aotinductor/") for name in self.entries):
            raise refusal(
                self.path,
                "is an AOTInductor package, with no graph",
                "save the program with torch.export.save",
            )
        raise ValueError("it holds no program")

    def _read_tensors(self, model: str, kind: str) -> dict[str, Tensor]:
        listing = json.loads(self._read_small(f"data/{kind}/{model}_{kind}_config.json"))
        # Tied weights name one entry, and so share one storage.
        storages: dict[str, Tensor] = {}
        tensors: dict[str, Tensor] = {}
        for name, payload in decode(schema.PayloadConfig, listing).config.items():
            if payload.use_pickle:
                raise NeedsTrustError(f"the pickled object {one_line(name)}")
            if payload.path_name not in storages:
                storages[payload.path_name] = self._read_storage(f"data/{kind}/{payload.path_name}")
            tensor = self._view(name, storages[payload.path_name], payload.tensor_meta)
            tensors[name] = nn.Parameter(tensor, requires_grad=False) if payload.is_param else tensor
        return tensors

    def _view(self, name: str, storage: Tensor, meta: Any) -> Tensor:
        dtype = serialize.deserialize_scalar_type(meta.dtype)
        sizes = [size.as_int for size in meta.sizes]
        if 0 in sizes:
            return torch.empty(sizes, dtype=dtype)
        if not len(storage):
            raise refusal(self.path, f"has no data for {name}", "export the model with its real weights")
        strides = [stride.as_int for stride in meta.strides]
        return storage.view(dtype).as_strided(sizes, strides, meta.storage_offset.as_int)

    def _read_storage(self, name: str) -> Tensor:
        with self._open(name) as entry:
            storage = torch.empty(self._size(name), dtype=torch.uint8)
            target = storage.numpy().data
            for start in range(0, len(target), _CHUNK_BYTES):
                target[start : start + _CHUNK_BYTES] = entry.read(_CHUNK_BYTES)
        return storage

    def _read_small(self, name: str) -> bytes:
        if (size := self._size(name)) > MAX_JSON_BYTES:
            raise refusal(
                self.path, f"has {name} over the {MAX_JSON_BYTES >> 20} MiB limit", "export a smaller graph"
            )
        with self._open(name) as entry:
            return entry.read(size)

    def _open(self, name: str) -> IO[bytes]:
        self._room -= self._size(name)
        if self._room < 0:
            raise refusal(self.path, f"unpacks to over {MAX_EXPANSION} times its size", _AS_SAVED)
        if self.entries[name].compress_type not in (ZIP_STORED, ZIP_DEFLATED):  # the others unpack unbounded
            raise refusal(self.path, "is compressed by a method that torch does not read", _AS_SAVED)
        return self.file.open(self.entries[name])

    def _size(self, name: str) -> int:
        if name not in self.entries:
            raise ValueError(f"{name} is missing")
        return self.entries[name].file_size
