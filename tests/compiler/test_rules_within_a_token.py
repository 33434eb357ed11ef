"""Routers, assignments to slices and other work within one token, as people spell them."""

import numpy as np
import pytest
import torch
from graphs import Runner
from kit import VOCABULARY, tokens
from torch import nn

from specc.compiler.phases.target import rewrite_target
from specc.frontend.capture import capture_model
from specc.ir import ops
from specc.ir.errors import CompileError
from specc.ir.graph import arguments, calls, inputs, type_of

WIDTH = 32
_generator = torch.Generator().manual_seed(0)
EXPERTS, BIASES, ROUTER = (
    torch.randn(*shape, generator=_generator) for shape in [(32, 32, 32), (32, 32), (32, 32)]
)
TABLE = torch.randint(WIDTH, (VOCABULARY, 3), generator=_generator)


class OneStep(nn.Module):
    """`step` takes `x[T, WIDTH]` and the ids."""

    def __init__(self, step):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.step = nn.Embedding(VOCABULARY, WIDTH), step

    def forward(self, ids):
        return self.step(self.embedding(ids[0]), ids[0]).flatten(1)[None]


def rewritten(step, dtype="float32"):
    return rewrite_target(capture_model(OneStep(step), "OneStep"), 30, dtype).graph


def through_experts(x, ids):
    repeated, chosen = x.repeat_interleave(ids.shape[1], 0), ids.flatten()
    return (torch.bmm(repeated[:, None], EXPERTS[chosen])[:, 0] + BIASES[chosen]).view(x.shape[0], -1)


def routing_in_groups(groups):
    def step(x, _):
        scores = (x @ ROUTER).sigmoid()
        biased = (scores + BIASES[0]).view(-1, groups, WIDTH // groups)
        best = biased.topk(2).values.sum(-1)
        kept = torch.zeros_like(best).scatter_(1, best.topk(-(-groups // 2)).indices, 1)
        ids = biased.masked_fill(~kept.bool()[..., None], -torch.inf).flatten(1).topk(3).indices
        return torch.cat([through_experts(x, ids), scores.gather(1, ids)], 1)

    return step


def arithmetic_on_ids(x, _):
    ids = x.topk(5).indices
    moved = torch.where(ids >= 20, (ids - 27) * 5 // 3 % 7, ids.clamp(2, 11)).flip(1)
    return through_experts(x, moved[:, 1:]) * (ids == 3).sum(1, keepdim=True).add(1)


def gathers_and_scatters(x, ids):
    heads = x.view(-1, 4, 8)
    values, places = heads.topk(2, dim=1, largest=False)
    put = heads.scatter(1, places, values * 3) + torch.full_like(heads, 2).scatter(1, places, values)
    return torch.cat([put, heads.exp().gather(1, places), heads.max(1, keepdim=True).values], 1)


def assigned_slices(x, ids):
    y = x.new_empty(x.shape[0], 3, WIDTH)
    y[:, 0], y[:, 1:, :5], y[:, 1:, 5:] = x.tanh(), 0.5, x[:, None, 5:]
    y[:, 2, ::2] *= x[:, 16:]
    y[:, 1, :4] = BIASES[0, :4]
    y[ids > 80] = 2.0
    return torch.cat([x.new_zeros(x.shape[0], 0, WIDTH), y], 1)


def every_expert(count, unchosen=-torch.inf, inner=lambda y: y * y.sigmoid(), inputs=lambda x: x):
    """As Llama 4 is written: an expert's input is scaled by its score, which is 0 unless it is chosen."""

    def step(x, _):
        best = (x @ ROUTER[:, :8]).topk(count)
        scores = torch.full_like(x[:, :8], unchosen).scatter(1, best.indices, best.values).sigmoid()
        scaled = inputs(x.repeat(8, 1).view(8, -1, WIDTH)) * scores.T[..., None]
        gate, up = torch.bmm(scaled, EXPERTS[:8] / 6).chunk(2, -1)
        return torch.bmm(inner(gate) * up, EXPERTS[8:16, :16] / 6).sum(0)

    return step


# And the experts that a token then reads, if it is not all of them.
MIXTURES = {
    "one of every expert": (every_expert(1), 1),
    "three of every expert": (every_expert(3, inner=torch.sigmoid), 3),
    "unchosen experts that count": (every_expert(3, unchosen=-1.0), None),
    "experts with biases": (every_expert(3, inner=lambda y: y + BIASES[:8, None, :16]), None),
    "experts with their own inputs": (every_expert(3, inputs=lambda x: x * BIASES[:8, None]), None),
}
STEPS = {name: step for name, (step, _) in MIXTURES.items()} | {
    "groups": routing_in_groups(4),
    "one group": routing_in_groups(1),
    "arithmetic on ids": arithmetic_on_ids,
    "gathers and scatters": gathers_and_scatters,
    "tables of ids": lambda x, ids: x.gather(1, TABLE[ids]) * BIASES[0][x.argmax(1)][:, None],
    "assigned slices": assigned_slices,
    "products": lambda x, _: (
        BIASES[:2, :3].expand(x.shape[0], -1, -1) @ x[:, :12].view(-1, 3, 4) @ x.view(-1, 4, 8)
    ),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_the_rewrite_computes_the_same(step):
    text = tokens(30)
    graph, given = rewritten(step), {"tokens": np.c_[text], "rows": [[0, i, i, i - 1] for i in range(30)]}
    found = Runner(graph)(**{name: given[name] for name in inputs(graph)})
    np.testing.assert_allclose(found["result0"], OneStep(step)(torch.tensor([text]))[0].detach(), atol=1e-4)


@pytest.mark.parametrize(("step", "count"), MIXTURES.values(), ids=MIXTURES)
def test_experts_whose_inputs_are_zero_are_not_read(step, count):
    graph = rewritten(step)
    chosen = [type_of(arguments(each)[2]).width for each in calls(graph, ops.routed_linear)]
    assert (chosen, len(calls(graph, ops.linear))) == (([count] * 2, 1) if count else ([], 17))


def test_a_single_group_costs_nothing_and_a_router_is_not_quantized():
    graph = rewritten(lambda x, ids: routing_in_groups(1)(x, ids)[:, :WIDTH] @ BIASES, "int8")
    assert len(calls(graph, ops.top_k)) == 1
    assert [type_of(arguments(each)[1][0]).dtype for each in calls(graph, ops.linear)] == ["float16", "int8"]


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda x, ids: x * (ids * 1_000_003 % 7)[:, None], "mul makes integers that may be too large"),
        (lambda x, ids: x.gather(0, x.argmax(1, keepdim=True) % 2), "gather mixes positions"),
        (lambda x, ids: x * x.long(), "rounds floats to integers"),
    ],
)
def test_what_floats_or_one_row_cannot_do_is_refused(step, cause):
    with pytest.raises(CompileError, match=cause):
        rewritten(step)
