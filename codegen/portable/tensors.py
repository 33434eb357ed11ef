"""The ops whose definitions loop or branch on data, as tensor expressions. References: specc.ir.ops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from specc.codegen.portable.chain import Chain
from specc.ir import formulas
from specc.ir.attention import Attention
from specc.ir.formulas import Formula
from specc.ir.ops.model.cache import joined, keys_and_values, score_weights
from specc.ir.ops.model.routing import expert_rows
from specc.ir.ops.round.drafting import LONGEST_MATCH
from specc.ir.ops.round.noise import KEY_SALTS, MIX_LAST_SHIFT, MIX_STEPS

_WORD = 0xFFFFFFFF


def linear(x: Tensor, weights: Sequence[Tensor], epilogue: Formula, extras: Sequence[Tensor]) -> Tensor:
    return formulas.evaluate(epilogue, [*(functional.linear(x, each) for each in weights), *extras])


def routed_linear(x: Tensor, experts: Tensor, ids: Tensor, outputs: int) -> Tensor:
    matrices = experts.unflatten(0, (-1, expert_rows(outputs)))
    chosen = matrices.index_select(0, ids.long().clamp(0, len(matrices) - 1).flatten())[:, :outputs]
    inputs = x.unflatten(1, (-1, experts.shape[1])).expand(*ids.shape, -1)
    return torch.bmm(chosen, inputs.reshape(len(chosen), -1, 1)).reshape(len(x), -1)


def top_k(x: Tensor, count: int, groups: int = 1) -> tuple[Tensor, Tensor]:
    values, columns = x.reshape(-1, x.shape[1] // groups).topk(count)
    return values.reshape(len(x), -1), columns.reshape(len(x), -1)


def gather_rows(parts: Sequence[Tensor], indices: Tensor | Chain, default: Tensor | None) -> Tensor:
    indices = indices.table() if isinstance(indices, Chain) else indices
    taken = torch.cat([part.index_select(0, indices[:, 0].long().clamp(min=0)) for part in parts], 1)
    return taken if default is None else torch.where(indices[:, :1] < 0, default, taken)


def find_rows(wanted: Chain, among: Chain, offset: int) -> Tensor:
    numbers = wanted.positions + offset - among.first
    return torch.where((numbers >= 0) & (numbers < among.count), numbers, -1)[:, None]


def shifted_rows(rows: Chain, offset: int) -> Chain:
    return Chain(rows.first + offset, rows.count, rows.size)


def write_cache(cache: Tensor, keys: Tensor, values: Tensor | None, rows: Chain, *_: Any) -> Tensor:
    return rows.written(cache, joined(keys, values))


def record(history: Tensor, tokens: Tensor, rows: Chain, page_table: None, offset: int) -> Tensor:
    return rows.written(history, tokens.long(), offset)


def read_history(history: Tensor, rows: Chain, page_table: None, offset: int) -> Tensor:
    return rows.read(history, offset)


def attention(
    queries: Tensor,
    cache: Tensor,
    rows: Chain,
    page_table: None,
    spec: Attention,
    per_head: Sequence[Tensor] = (),
) -> Tensor:
    (keys, values), reach = keys_and_values(cache, spec.heads), spec.reach
    slots, own = torch.arange(len(cache))[None], rows.positions[:, None]
    is_seen = slots <= own if reach.causal else (slots < rows.first + rows.count).expand(rows.size, -1)
    if reach.window and reach.anchored:
        is_seen = is_seen & (slots >= rows.first - reach.window)
    elif reach.window:
        is_seen = is_seen & (slots > own - reach.window) & (slots < own + reach.window)
    if reach.chunk:
        is_seen = is_seen & (slots >= own // reach.chunk * reach.chunk)
    grouped = queries.reshape(rows.size, spec.heads.count, -1, spec.heads.key_width).permute(1, 2, 0, 3)
    products = torch.bmm(grouped.flatten(1, 2), keys.permute(1, 2, 0))
    by_row = products.reshape(-1, rows.size, len(cache)).transpose(0, 1)
    weights = score_weights(by_row, (own - slots)[:, None], spec, per_head, is_seen[:, None])
    mixed = torch.bmm(weights.transpose(0, 1).reshape(products.shape), values.transpose(0, 1))
    return mixed.unflatten(1, (-1, rows.size)).permute(2, 0, 1, 3).flatten(1)


def match_history(history: Tensor, rows: Chain, page_table: None) -> tuple[Tensor, None]:
    ends, back = torch.arange(len(history)), torch.arange(LONGEST_MATCH)

    def before(places: Tensor) -> Tensor:
        earlier = (places[:, None] - back).clamp(0, len(history) - 1)
        return history[:, 0].index_select(0, earlier.flatten()).view_as(earlier)

    own = rows.positions[:, None]
    is_same = (before(ends) == before(rows.positions)[:, None]) & (ends[:, None] >= back)
    lengths = leading(is_same) * (ends < own).long()
    best = (lengths * len(history) + ends).argmax(1, keepdim=True)
    places = torch.where(lengths.gather(1, best) > 0, best + 1, own).clamp(max=len(history) - 1)
    return history.index_select(0, places[:, 0]), None


def leading(is_true: Tensor) -> Tensor:
    """How many are true before the first false. ONNX has no cumulative product."""
    return ((1 - is_true.long()).cumsum(-1) == 0).long().sum(-1)


def choose(logits: Tensor, positions: Tensor, temperature: Tensor, seed: Tensor) -> Tensor:
    """The token for each of `positions`."""
    scaled = (logits - logits.amax(1, keepdim=True)) / temperature.clamp(min=1e-6)
    noisy = scaled + gumbel(seed, positions, logits.shape[1])
    return torch.where(temperature > 0, noisy, logits).argmax(1, keepdim=True)


def gumbel(seed: Tensor, positions: Tensor, tokens: int) -> Tensor:
    """Words are kept in int64, since MLIR's and ONNX's unsigned ops are patchy."""
    keys = []
    for salt in KEY_SALTS:
        key = _mix(_mix(_mix(seed[:1] ^ torch.full([1], salt)) ^ seed[1:]))  # the last word is choice 0
        keys.append(_mix(key ^ positions)[:, None])
    bits = _mix((_mix(torch.arange(tokens) ^ keys[0]) + keys[1]) & _WORD)
    uniform = (((bits >> 1).float() + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    # The winning draws are those near 0, where `1 - uniform` would lose their bits.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    return -torch.where(uniform < 0.03, series, -(1 - uniform).log()).log()


def _mix(word: Tensor) -> Tensor:
    for shift, multiplier in MIX_STEPS:
        word = (word ^ (word >> shift)) * (multiplier - (1 << 32)) & _WORD  # so that it cannot overflow
    return word ^ (word >> MIX_LAST_SHIFT)
