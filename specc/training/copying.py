"""First weights with which a P-EAGLE already copies from its context.

Learning that from examples takes far more text than a short run has. The first layer's heads each look a
fixed distance back, and leave a short hash of the token there in the residual stream; the mask's hash is
zero. The second layer's heads compare those hashes with the ones before each earlier row, and fetch the
token of the row that matches. So every row of a block finds its own place in the earlier copy.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

HEAD_SIZE, GROUP, GROUPS = 128, 4, 3
ROPE_THETA = 1e20  # a few pairs of a head tell positions apart, and the rest hardly turn
LEAST_HIDDEN, LEAST_LAYERS = 512, 2
_HASH = 20
_DISTANCES = (0, 1, 2, 3, 0, 4, 5, 6, 0, 7, 8, 9)  # of each head in the first layer
_CODE_AT = _HASH * max(_DISTANCES)  # the row's own token, its hash first, follows the earlier ones' hashes
_RESERVED = _CODE_AT + HEAD_SIZE
_TURNING_PAIRS, _FIRST_STILL_PAIR = 9, 14
_NATS_A_PAIR, _NATS_A_MATCH = 16.0, 24.0
_WINDOW_STARTS, _WINDOW_WEIGHTS = (0, 2, 4), (1.0, 0.85, 0.7, 0.55, 0.45)  # of the second layer's groups
_FAINT = 0.25  # what is reserved reaches the logits as noise
_COPY_NATS = 8.0
_STIFFNESS = 3.0  # under a head's norm, larger weights only move more slowly
_FIRST, _SECOND = "layers.0.self_attn.", "layers.1.self_attn."


def wire(
    tensors: dict[str, Tensor], embedding: Tensor, head: Tensor, counts: Tensor, mask_token: int
) -> None:
    """Changes random first `tensors` in place. `counts` say how common each token is."""
    inputs = functional.rms_norm(embedding.float().cpu(), embedding.shape[1:])
    shares = (counts.float() + 1).sqrt()
    shares /= shares.sum()
    codes = _whitening(inputs, shares, inputs[mask_token])
    for name, rows in _wired_rows().items():
        tensors[name][rows] = 0
    _look_back(tensors, _constant(inputs), codes)
    _match(tensors)
    tensors["norm.weight"][:] = 1
    tensors["fc.weight"] *= 2 * _FAINT
    decoder = _decoder(inputs @ codes[:HEAD_SIZE].T, head.float().cpu(), shares)
    for group in range(GROUPS):
        tensors[_SECOND + "o_proj.weight"][:, _head(group * GROUP)] = decoder * _COPY_NATS / (1 + group)


def hold(drafter: nn.Module) -> None:
    """Keeps training off what the first layer wires, so that the second always finds clean hashes."""
    for name in ("layers.0.input_layernorm", _FIRST + "q_norm", _FIRST + "k_norm"):
        drafter.get_submodule(name).requires_grad_(False)
    for name, rows in _wired_rows().items():
        if len(rows) == len(matrix := drafter.get_parameter(name)):
            matrix.requires_grad_(False)
        else:
            matrix.register_hook(partial(_without, rows.to(matrix.device)))


def _without(rows: Tensor, gradient: Tensor) -> Tensor:
    return gradient.index_fill(0, rows, 0)


def _wired_rows() -> dict[str, Tensor]:
    reserved, first_heads = torch.arange(_RESERVED), torch.arange(GROUPS * HEAD_SIZE)
    return {
        "fc.weight": reserved,
        "layers.0.mlp.down_proj.weight": reserved,
        _FIRST + "o_proj.weight": reserved,
        _FIRST + "q_proj.weight": torch.arange(len(_DISTANCES) * HEAD_SIZE),
        _FIRST + "k_proj.weight": first_heads,
        _FIRST + "v_proj.weight": first_heads[(first_heads < HEAD_SIZE) | (first_heads % HEAD_SIZE < _HASH)],
    }


def _look_back(tensors: dict[str, Tensor], constant: Tensor, codes: Tensor) -> None:
    """Queries and keys are the same in every row, so RoPE alone decides where a head looks."""
    queries, keys, values, outputs = (tensors[f"{_FIRST}{each}_proj.weight"] for each in "qkvo")
    hidden, pairs = len(constant), torch.arange(HEAD_SIZE // 2)
    frequencies, is_turning = ROPE_THETA ** (-2 * pairs / HEAD_SIZE), pairs < _TURNING_PAIRS

    def turned(distance: int) -> Tensor:
        angles = -distance * frequencies
        return torch.outer(torch.cat([angles.cos() * is_turning, angles.sin() * is_turning]), constant)

    for number, distance in enumerate(_DISTANCES):
        queries[_head(number), :hidden] = turned(distance)
        if distance:
            outputs[_hash(distance), _head(number)][:, :_HASH] = _FAINT * torch.eye(_HASH)
    outputs[_CODE_AT:_RESERVED, _head(0)] = _FAINT * torch.eye(HEAD_SIZE)
    own = HEAD_SIZE - _HASH
    for group in range(GROUPS):
        keys[_head(group), :hidden] = turned(0)
        values[_head(group)] = 0
        values[_head(group), :hidden] = torch.cat([codes[:_HASH], codes[_HASH + group * own :][:own]])
    for name in ("q_norm.weight", "k_norm.weight"):
        tensors[_FIRST + name][:] = (_NATS_A_PAIR * _TURNING_PAIRS / HEAD_SIZE**0.5) ** 0.5


def _match(tensors: dict[str, Tensor]) -> None:
    """A late row of a block knows only distant tokens, so each group compares its own range of them."""
    queries, keys, values = (tensors[f"{_SECOND}{each}_proj.weight"] for each in "qkv")
    still = torch.arange(HEAD_SIZE).view(2, -1)[:, _FIRST_STILL_PAIR:].flatten().split(_HASH)

    def compare(rows: Tensor, first: int, skipped: int = 0) -> None:
        for i, weight in list(enumerate(_WINDOW_WEIGHTS))[skipped:]:
            rows[still[i], _hash(first + i)] = weight * _STIFFNESS / _FAINT * torch.eye(_HASH)

    for group, start in enumerate(_WINDOW_STARTS):
        compare(keys[_head(group)], start + 1)
        compare(queries[_head(group * GROUP)], start)
        compare(queries[_head(group * GROUP + 1)], start, skipped=1)
        values[_head(group)] = 0
        values[_head(group), _CODE_AT:_RESERVED] = torch.eye(HEAD_SIZE) * 0.5 / _FAINT
    for name in ("q_norm.weight", "k_norm.weight"):
        tensors[_SECOND + name][:] = (_NATS_A_MATCH / HEAD_SIZE**0.5) ** 0.5


def _constant(inputs: Tensor) -> Tensor:
    """A direction along which every token is about 1. The heads' norms remove what varies."""
    return torch.linalg.solve(inputs.T @ inputs + torch.eye(inputs.shape[1]), inputs.sum(0))


def _whitening(inputs: Tensor, shares: Tensor, mask: Tensor) -> Tensor:
    """Uncorrelated features of a token, which are zero for the mask and on average."""
    basis = torch.linalg.qr(torch.stack([shares @ inputs, mask], 1), mode="complete").Q[:, 2:]
    rows = inputs @ basis
    variances, directions = torch.linalg.eigh(rows.T @ (rows * shares[:, None]))
    features = (basis @ directions * variances.clamp(min=1e-6).rsqrt()).T.flip(0)
    # The main directions tell common tokens apart, but names only when mixed with the lesser ones.
    mixing = torch.randn(len(features), len(features), generator=torch.Generator().manual_seed(0))
    return torch.linalg.qr(mixing).Q @ features


def _decoder(codes: Tensor, head: Tensor, shares: Tensor) -> Tensor:
    """From a token's code to a state under which its own logit is about 1, and the others about 0."""
    centred = head - shares @ head
    weighted = centred * shares[:, None]
    covariance = centred.T @ weighted
    ridge = 1e-3 * covariance.diagonal().mean() * torch.eye(len(covariance))
    return torch.linalg.solve(covariance + ridge, weighted.T @ codes) / HEAD_SIZE


def _head(number: int) -> slice:
    return slice(number * HEAD_SIZE, (number + 1) * HEAD_SIZE)


def _hash(distance: int) -> slice:
    first = (distance - 1) * _HASH if distance else _CODE_AT
    return slice(first, first + _HASH)
