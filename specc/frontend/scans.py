"""Replaces transformers' scans by one op while a model is captured.

They loop over chunks or positions in Python, or branch on the padding, so no trace holds at every length.
A name in the table is not trusted: each function that a capture called is compared with its replacement
afterwards, over more than two chunks.
"""

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from specc.frontend.sources.messages import one_line
from specc.ir.errors import CompileError
from specc.ir.recurrence import advanced, recalled

_LIBRARY = torch.library.Library("specc", "FRAGMENT")
_LIBRARY.define(
    "linear_recurrence(Tensor query, Tensor key, Tensor value, Tensor decay, Tensor? rate, "
    "Tensor? exponents) -> Tensor"
)
torch.library.register_fake(
    "specc::linear_recurrence", lambda query, key, value, *_: value.new_empty(value.shape), lib=_LIBRARY
)
_UNIT_EPSILON = 1e-6  # under the root, as flash-linear-attention has it
_EXAMPLE_SIZES = {"h": 4, "g": 2, "k": 8, "v": 6}  # heads, groups of them, and the widths of keys and values
_IGNORED = {"position_ids", "cache_position"}  # layers pass on all that their model is given
_USUAL_CHUNK = 64
_TOLERANCE = 1e-3  # of the largest result


@torch.library.impl(_LIBRARY, "linear_recurrence", "CPU")
def _linear_recurrence(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, rate: Tensor | None, exponents: Tensor | None
) -> Tensor:
    """A step for each position, from a state of zeros. All are `[batch, T, heads, ...]`."""
    out = torch.empty_like(value, memory_format=torch.contiguous_format)
    for batch in range(len(value)):
        state = value.new_zeros(value.shape[2], key.shape[3], value.shape[3])
        for at in ((batch, position) for position in range(value.shape[1])):
            state = advanced(
                state, key[at], value[at], decay[at], None if rate is None else rate[at], exponents
            )
            out[at] = recalled(state, query[at])
    return out


def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    dtype, width = query.dtype, key.shape[-1]
    query, key, scale = query.float(), key.float(), width**-0.5
    if options.get("use_qk_l2norm_in_kernel"):
        query, key = (
            functional.rms_norm(x, [width], eps=_UNIT_EPSILON / width) * scale for x in (query, key)
        )
    read = torch.ops.specc.linear_recurrence(
        query * scale, key, value.float(), g.float().exp(), beta.float(), None
    )
    return read.to(dtype), None


def _state_space(
    hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, **options: Any
) -> Tensor:
    x, dt = hidden_states.float(), dt.float()
    if (bias := options.get("dt_bias")) is not None:
        dt = dt + bias.float()
    if options.get("dt_softplus"):
        dt = functional.softplus(dt)
    least, most = options.get("dt_limit", (0.0, math.inf))
    dt = dt.clamp(least, None if most == math.inf else most)
    decay = (dt * A.float()).exp()
    read = torch.ops.specc.linear_recurrence(C.float(), B.float(), x * dt[..., None], decay, None, None)
    return read if (skip := options.get("D")) is None else read + x * skip.float()[:, None]


def _selective_scan(
    hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, **options: Any
) -> Tensor:
    """One head. Its positions are last."""
    x, dt, B, C = (each.float().mT[:, :, None] for each in (hidden_states, dt, B, C))
    if (bias := options.get("delta_bias")) is not None:
        dt = dt + bias.float()
    if options.get("delta_softplus"):
        dt = functional.softplus(dt)
    read = torch.ops.specc.linear_recurrence(C, B, x * dt, dt, None, A.float().T[None])
    read = (read if (skip := options.get("D")) is None else read + x * skip.float())[:, :, 0].mT
    return read if (gate := options.get("z")) is None else read * functional.silu(gate.float())


@dataclass(frozen=True)
class _LibraryScan:
    replacement: Callable[..., Any]
    shapes: Mapping[str, str]  # of its tensors, in order: "b" is the batch, and "t" the positions
    log_decay: str  # the argument that must be negative


_DELTA_SHAPES = {"query": "bthk", "key": "bthk", "value": "bthv", "g": "bth", "beta": "bth"}
_SCANS = {
    "torch_chunk_gated_delta_rule": _LibraryScan(_delta_rule, _DELTA_SHAPES, "g"),
    "chunk_kimi_delta_attention": _LibraryScan(_delta_rule, _DELTA_SHAPES | {"g": "bthk"}, "g"),
    "mamba2_chunk_scan": _LibraryScan(
        _state_space,
        {"hidden_states": "bthv", "dt": "bth", "A": "h", "B": "btgk", "C": "btgk", "D": "h", "dt_bias": "h"},
        "A",
    ),
    "mamba_selective_scan": _LibraryScan(
        _selective_scan,
        {"hidden_states": "bvt", "dt": "bvt", "A": "vk", "B": "bkt", "C": "bkt"}
        | {"D": "v", "z": "bvt", "delta_bias": "v"},
        "A",
    ),
}


@contextmanager
def scans_as_ops(model: nn.Module, name: str) -> Iterator[None]:
    """In the Python modules that define the model's layers."""
    homes = {kind.__module__ for layer in model.modules() for kind in type(layer).__mro__}
    checks: dict[str, Callable[[], None]] = {}
    with ExitStack() as restoring:
        for home in (vars(sys.modules[each]) for each in homes if each in sys.modules):
            for function in filter(home.__contains__, _SCANS):
                restoring.callback(home.__setitem__, function, home[function])
                subject = f"{name} cannot be served: its {function}"
                home[function] = _replacement(_SCANS[function], home[function], subject, checks)
        yield
    for check in checks.values():
        check()


def _replacement(
    scan: _LibraryScan, original: Callable[..., Any], subject: str, checks: dict[str, Callable[[], None]]
) -> Callable[..., Any]:
    """Adds a check for each different way in which it is called."""

    def replaced(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(scan.shapes, args, strict=False)) | kwargs
        tensors = [key for key, each in given.items() if isinstance(each, Tensor)]
        options = {key: each for key, each in given.items() if key not in tensors}
        call = _ScanCall(scan, original, len(args), tensors, options)
        checks[repr(call)] = partial(call.compare, subject)
        return scan.replacement(**given)

    return replaced


@dataclass(frozen=True)
class _ScanCall:
    scan: _LibraryScan
    original: Callable[..., Any]
    positional: int
    tensors: list[str]
    options: dict[str, Any]

    @torch.no_grad()
    def compare(self, subject: str) -> None:
        way_out, names = "use the model's code as transformers has it", list(self.scan.shapes)
        if unknown := set(self.tensors) - set(names) - _IGNORED:
            raise CompileError(f"{subject} is given {min(unknown)}, which has no lowering; {way_out}")
        try:
            given = self._examples() | self.options
            found = self.scan.replacement(**given)
            expected = self.original(*[given.pop(names[i]) for i in range(self.positional)], **given)
            expected, found = (each[0] if isinstance(each, tuple) else each for each in (expected, found))
            is_same = torch.allclose(found, expected, 0, _TOLERANCE * float(expected.abs().max()))
        except Exception as error:
            raise CompileError(f"{subject} cannot be checked: {one_line(error)}; {way_out}") from error
        if not is_same:
            raise CompileError(f"{subject} is not the recurrence that specc knows by that name; {way_out}")

    def _examples(self) -> dict[str, Tensor]:
        """They decay slowly, so that the last chunk still depends on the first."""
        length = 2 * max(self.options.get("chunk_size", 0), _USUAL_CHUNK) + 7
        sizes, generator = _EXAMPLE_SIZES | {"b": 1, "t": length}, torch.Generator().manual_seed(0)
        made = {
            key: torch.rand([sizes[axis] for axis in shape], generator=generator) - 0.5
            for key, shape in self.scan.shapes.items()
            if key in self.tensors
        }
        made[self.scan.log_decay] = made[self.scan.log_decay].abs() * -4 / length
        return made | ({"beta": made["beta"].abs() / 8} if "beta" in made else {})
