"""An export archive loads or is refused, in bounded time and memory, and no code in it is run."""

import builtins
import io
import json
import warnings
import zipfile
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor, nn

from fuzz.cases import UNDAMAGED, Case, choice, damaged, unless_refused
from specc.frontend.sources.archive import load_archive
from specc.frontend.sources.messages import quiet_libraries

WORDS = (
    *("canary()", "'+canary()+'", '"+canary()+"', "=canary()", "\ncanary()\n", "Max('canary()', 1)"),
    *("Integer(9)", "Pow(99, 99)", "**99", "<<99", "*s0", "oo", "Float('1e9', precision=53)", "Mod(s0, 0)"),
    *("torch.ops.aten.save.default", "_operator.pow", "builtins.dict", "collections.namedtuple", "lambda"),
    *("models/a.json", "data/aotinductor/", "data/weights/model.pt", "serialized_exported_program.json"),
)
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)


class _Tied(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = self.head = nn.Parameter(torch.ones(4, 2))
        self.offset = torch.ones(2, dtype=torch.bfloat16)

    def forward(self, ids: Tensor) -> dict[str, Tensor]:
        return {"logits": (self.table[ids] + self.offset) @ self.head.T}


class _Shapes(nn.Module):
    def forward(self, ids: Tensor) -> list[Tensor]:
        return [torch.full((2 * ids.shape[1] + 1,), float("-inf")) / ids.shape[1] ** 0.5]


class _Nested(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(1))
        self.register_buffer("empty", torch.ones(0), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        with torch.no_grad():
            return ids * self.scale


def seeds(scratch: Path) -> list[Case]:
    cases, shapes = [], ({1: torch.export.Dim("length", min=2, max=64)},)
    for method, module in [(0, _Tied()), (1, _Shapes()), (0, _Nested())]:
        with quiet_libraries():
            program = torch.export.export(module, (torch.zeros(1, 3).long(),), dynamic_shapes=shapes)
            for node in program.graph.nodes:
                node.meta.pop("stack_trace", None)  # long, and dropped unread
            program.example_inputs = None
            torch.export.save(program, file := io.BytesIO())
        with zipfile.ZipFile(file) as archive:
            stored = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
        entries = {
            k: json.loads(v) if k.endswith(".json") else v.decode("latin-1") for k, v in stored.items()
        }
        cases.append({"entries": entries, "method": method, **UNDAMAGED})
    return cases


def check(case: Case, scratch: Path) -> bool:
    with (
        warnings.catch_warnings(action="ignore"),  # of a name that is there twice
        zipfile.ZipFile(file := io.BytesIO(), "w", choice(_METHODS, case["method"])) as archive,
    ):
        for name, value in case["entries"].items():
            text = value if isinstance(value, str) else json.dumps(value)
            archive.writestr("model/" + ascii(name)[1:-1][:200], text.encode("latin-1", "replace"))
    (path := scratch / "model.pt2").write_bytes(damaged(file.getvalue(), case))
    with mock.patch.object(builtins, "canary", calls := _Calls(), create=True), quiet_libraries():
        program = unless_refused(load_archive, path, trust_code=False)
        assert not calls, "code from the archive was run"
    path.unlink()
    for tensor in (program.state_dict | program.constants).values() if program else ():
        last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        end = (tensor.storage_offset() + last + 1) * tensor.element_size()
        assert not tensor.numel() or end <= tensor.untyped_storage().nbytes(), "a tensor overruns its data"
    return program is not None


class _Calls(list[None]):
    def __call__(self) -> None:
        self.append(None)
