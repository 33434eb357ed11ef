"""What a drafter's `absorb` and `propose` call to build the `draft` stage of a round.

Rows and values are nodes of the stage's graph. Rows say which sequences and positions are meant; a
value has one vector, or one token, for each of some rows.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from specc.drafters.target_cache import heads_of, share_caches
from specc.frontend.capture import capture_function, capture_model
from specc.frontend.exported import EXAMPLE_LENGTH, Exported
from specc.frontend.incremental import Site, longest_length, make_incremental
from specc.frontend.rope import fixed_rope
from specc.ir import ops
from specc.ir.attention import KvHeads
from specc.ir.errors import CompileError
from specc.ir.formulas import operand
from specc.ir.graph import (
    add_input,
    add_weight,
    call,
    inline,
    is_call,
    maker_of,
    remove_dead_nodes,
    type_of,
    weight_of,
)
from specc.ir.ops.round.drafting import Span
from specc.ir.types import Type, paged
from specc.ir.weights import Weight, dtype_name
from specc.runtime.artifact.plan import DrafterTraits
from specc.runtime.artifact.tables import DRAFT_TABLE, STEP_LANES


@dataclass(frozen=True)
class TargetView:
    """What a drafter may use of its target."""

    taps: list[Type]
    embedding: Weight | None
    head: Weight | None
    cache_writes: Mapping[bool, Node] = field(default_factory=dict)  # see `last_writes`


class Stage:
    def __init__(
        self,
        drafter: nn.Module,
        target: TargetView,
        outcome: Type,
        site: Site,
        rewrite: Callable[[Graph, str], Graph],
        captures: dict[object, Any],
        steps: int,
    ) -> None:
        """`rewrite` runs the passes on a captured graph. `captures` may outlive the stage."""
        self._drafter, self._target, self._site, self._rewrite = drafter, target, site, rewrite
        self._captures, self._steps = captures, steps
        self._graph = Graph()
        self._translated: dict[object, Graph] = {}
        self._known_tokens: dict[tuple[Node, int], Node] = {}
        self._state = {
            "outcome": add_input(self._graph, "outcome", outcome),
            "history": self._input("history"),
        }
        self._candidates = self._call(ops.no_candidates, "outcome", steps)
        self.logits: list[Node] = []  # of each step so far
        self.traits = DrafterTraits(max_steps=steps)

    # Rows

    def accepted(self, width: int) -> tuple[Node, list[Node]]:
        """The rows that the target has just read and kept, and their tapped states, each `width` wide."""
        if others := [tap.width for tap in self._target.taps if tap.width != width]:
            raise CompileError(
                f"the drafter reads states {width} wide, but the target's are {others[0]}; use its own target"
            )
        self.traits = replace(self.traits, reads_states=True)
        rows, origins = self._chains(Span("accepted"))
        taps = [add_input(self._graph, f"tap{i}", type_) for i, type_ in enumerate(self._target.taps)]
        return rows, [self._call(ops.take_rows, tap, origins) for tap in taps]

    def unread(self) -> Node:
        """Every position up to the anchor that is not in the drafter's cache, for one that needs only ids."""
        rows, tokens = self._chains(Span("unread", extra=1))
        self._known_tokens[rows, 0] = tokens
        return rows

    def block(self, spare: int = 0, filler: int = 0) -> tuple[Node, Node]:
        """From the anchor on, a row for each draft that the round wants, and `spare` (0 or 1) more.

        Also their tokens: the anchor, then `filler`.
        """
        if spare not in (0, 1):
            raise CompileError(f"the drafter asks for {spare} spare rows in its block; it may have 0 or 1")
        self.traits = replace(self.traits, drafts_in_blocks=True)
        return self._chains(Span("anchor", spare, self._steps, filler))

    def extended(self, accepted: Node) -> Node:
        """The accepted rows, and then a row for each draft after the first."""
        if type_of(accepted).extent != "accepted" or not is_call(maker_of(accepted), ops.chain_rows):
            raise CompileError("the drafter extends other rows than the accepted; pass those of accepted()")
        return self._chains(Span("accepted", -1, self._steps))[0]

    def shifted(self, rows: Node, offset: int) -> Node:
        return self._call(ops.shifted_rows, rows, offset)

    def step(self) -> Node:
        """A row at the newest token, anchor or draft, of each sequence that wants another draft.

        In a tree, that draft's likeliest rivals have rows too, at the same position.
        """
        step = len(self.logits)
        lanes = min(STEP_LANES, self._site.signature.slack - step)
        tables = ("history", "outcome", *self._candidates, "page_table", "sampling")
        self._state["history"], rows = self._call(ops.step_rows, *tables, step, lanes)
        return rows

    # Values

    def tokens(self, rows: Node, offset: int = 0) -> Node:
        """The token `offset` positions after each row."""
        return self._known_tokens.get((rows, offset)) or self._call(
            ops.read_history, "history", rows, "page_table", offset
        )

    def at(
        self, value: Node, its_rows: Node, rows: Node, offset: int = 0, missing: Tensor | None = None
    ) -> Node:
        """The part of `value` that lies `offset` positions after each of `rows`, or else `missing`."""
        found = self._call(ops.find_rows, rows, its_rows, offset)
        if missing is None:
            return self._call(ops.take_rows, value, found)
        return self._call(ops.take_rows_or, value, found, self._constant(missing.float()))

    def embed(self, tokens: Node) -> Node:
        """Rows of the target's embedding table."""
        return self._call(ops.lookup, self._borrowed(self._target.embedding, "embedding table"), tokens, 0)

    def embedding_table(self) -> Tensor:
        return weight_of(self._borrowed(self._target.embedding, "embedding table")).values()

    def head(self, states: Node) -> Node:
        """Logits from the target's output matrix."""
        head = self._borrowed(self._target.head, "output matrix")
        if (theirs := type_of(head).width) != (ours := type_of(states).width):
            raise CompileError(
                f"the drafter's states are {ours} wide and the target's {theirs}; use its own target"
            )
        return self._call(ops.linear, states, [head], operand(0), [])

    def head_rows(self, ids: Node) -> Node:
        """The rows of the target's output matrix for each of a row's token ids, side by side."""
        head = self._borrowed(self._target.head, "output matrix")
        return self._call(
            ops.concat, [self._call(ops.lookup, head, ids, i) for i in range(type_of(ids).width)]
        )

    def run(self, function: Callable[..., Any], rows: Node, *values: Node) -> Any:
        """Captures `function(positions, *values)`, whose tensors are all `[1, T, ...]`, and calls it on rows.

        Returns a value, or a list of them if the function returns a list or tuple.
        """
        return self._run(function, rows, values, {})

    def run_on_target_cache(
        self, function: Callable[..., Any], rows: Node, head_sizes: Mapping[bool, int], *values: Node
    ) -> Any:
        """As `run`, but for each of `head_sizes` the function also gets keys and values.

        Attention over those reads the cache of the target's last layer with a window (True), or without.
        """
        writes: dict[str, Node] = {}
        for is_sliding, size in head_sizes.items():
            write = self._target.cache_writes.get(is_sliding)
            if write is None or {heads_of(write).key_width, heads_of(write).value_width} != {size}:
                raise CompileError(
                    f"the drafter attends to a {'sliding' if is_sliding else 'full'} layer with heads of "
                    f"{size}, and the target has none; use its own target"
                )
            writes[f"keys{len(writes)}"] = write
        return self._run(function, rows, values, writes)

    def as_ids(self, value: Node) -> Node:
        """Integers that `run` has looked up or computed come back as floats."""
        return call(self._graph, ops.convert, value, "int32")

    def run_model(self, model: nn.Module | ExportedProgram, name: str, rows: Node) -> Node:
        """The logits of a whole causal language model, which gets a cache of its own."""
        tokens = self.tokens(rows)
        if model not in self._captures:
            with fixed_rope(model, self._site.signature.context):
                self._captures[model] = capture_model(model, name)
        graph = self._translate(model, self._captures[model], {"tokens": type_of(tokens)}, {})
        return self._inline(graph, rows, {"tokens": tokens})[0]

    def match_history(self, rows: Node) -> tuple[Node, Node]:
        """The token that followed the longest earlier copy of the text before each row, and a confidence."""
        return self._call(ops.match_history, "history", rows, "page_table")

    # Effects

    def remember(self, layer: int, rows: Node, keys: Node, values: Node, heads: int) -> None:
        """Puts entries in the cache that `attend(..., layer=layer)` reads."""
        _require_rows(rows, keys, values)
        name = f"{self._site.owner}.cache{layer}"
        cache = self._state.get(name) or add_input(
            self._graph, name, paged(type_of(keys).width + type_of(values).width, self._site.dtype)
        )
        kv_heads = KvHeads(heads, type_of(keys).width // heads, type_of(values).width // heads)
        self._state[name] = self._call(ops.write_cache, cache, keys, values, rows, "page_table", kv_heads)

    def draft(
        self,
        rows: Node,
        logits: Node,
        confidence: Node | None = None,
        *,
        ids: Node | Tensor | None = None,
        absorbed: bool = False,
    ) -> None:
        """Picks the token after each of a step's rows, by the target's rule and with its noise.

        `ids` gives the target's token for each column, if they differ. The confidence is the pick's
        probability unless one is given. `absorbed` says that the rows' cache entries depend on the ids
        alone, so `unread` need not bring them again.
        """
        vocabulary, scores = self._site.signature.vocabulary, logits
        if ids is not None:
            columns = self._constant(ids.int()) if isinstance(ids, Tensor) else ids
            if type_of(columns).width != type_of(logits).width or type_of(columns).dtype != "int32":
                raise CompileError(
                    "the drafter's ids do not fit its logits; give one token id for each column"
                )
            scores = self._call(ops.spread, logits, columns, vocabulary)
        elif type_of(logits).width > vocabulary:
            scores = self._call(ops.slice_columns, logits, 0, vocabulary)
        _require_rows(rows, scores, confidence or scores)
        options = self._site.signature.pick_inputs(self._graph)
        tokens, probabilities = self._call(ops.pick, scores, rows, "history", *options, None, None)
        self._append(rows, tokens, probabilities, confidence or probabilities, absorbed)
        self.logits.append(logits)

    def draft_tokens(self, rows: Node, tokens: Node, confidence: Node) -> None:
        """As `draft`, for a drafter that has no logits."""
        self._append(rows, tokens, confidence, confidence, False)
        self.logits.append(tokens)

    def finish(self, observed: bool) -> Graph:
        """With `observed`, each step's logits are results too."""
        likeliest = self._call(ops.likeliest_tokens, "logits", "scored", "rows", "sequences")
        texts = ("scored", "rows", "tokens", "history", "page_table")
        self._state[DRAFT_TABLE] = self._call(ops.recycle, DRAFT_TABLE, *likeliest, *texts)
        tables = ("outcome", *self._candidates, "history", "page_table", "sequences", "sampling")
        tree = self._call(ops.grow_tree, *tables, self._site.signature.max_drafts, DRAFT_TABLE)
        self._state |= zip(
            ("outcome", "drafts", "draft_parents", "confidences", "origins"), tree, strict=True
        )
        self._graph.output(
            self._state | {f"draft_logits{i}": x for i, x in enumerate(self.logits) if observed}
        )
        remove_dead_nodes(self._graph)
        return self._graph

    def _append(
        self, rows: Node, tokens: Node, probabilities: Node, confidence: Node, absorbed: bool
    ) -> None:
        if type_of(rows).extent != f"step{len(self.logits)}":
            raise CompileError(
                "the drafter drafts on other rows than this step's; call step() before each draft"
            )
        _require_rows(rows, tokens, confidence)
        given = (rows, tokens, probabilities, confidence, "sampling", len(self.logits), absorbed)
        self._state["outcome"], *self._candidates = self._call(
            ops.append_candidates, "outcome", *self._candidates, *given
        )

    def _chains(self, span: Span) -> tuple[Node, Node]:
        batch, tables = self._site.signature.batch, ("outcome", "rows", "history", "page_table")
        capacity = span.capacity(batch.rows, batch.sequences)
        self._state["outcome"], rows, inputs = self._call(ops.chain_rows, *tables, span, capacity)
        return rows, inputs

    def _input(self, name: str) -> Node:
        return self._site.signature.input(self._graph, name)

    def _call(self, op: Any, *args: Any) -> Any:
        """A string stands for the current value of that state or input."""
        named = (
            self._state.get(each) or self._input(each) if isinstance(each, str) else each for each in args
        )
        return call(self._graph, op, *named)

    def _constant(self, row: Tensor) -> Node:
        return add_weight(self._graph, self._site.weights.add(row.reshape(1, -1), dtype=dtype_name(row)))

    def _borrowed(self, weight: Weight | None, what: str) -> Node:
        if weight is None:
            raise CompileError(
                f"the drafter borrows the target's {what}, and it has none; choose another drafter"
            )
        return add_weight(self._graph, weight)

    def _run(
        self, function: Callable[..., Any], rows: Node, values: Sequence[Node], writes: Mapping[str, Node]
    ) -> Any:
        named = {f"value{i}": value for i, value in enumerate(values)}
        types = {name: type_of(value) for name, value in named.items()}
        for name, heads in zip(writes, map(heads_of, writes.values()), strict=True):
            types[name] = types[f"values_of_{name}"] = type_of(rows).floats(heads.count * heads.key_width)
        key = (function, *((type_.dtype, type_.width) for type_ in types.values()))
        if key not in self._captures:
            examples = {"positions": torch.arange(EXAMPLE_LENGTH)[None]}
            examples |= {name: _example(type_) for name, type_ in types.items()}
            with fixed_rope(self._drafter, self._site.signature.context):
                self._captures[key] = capture_function(self._drafter, function, examples)
        exported, returns_list = self._captures[key]
        results = self._inline(self._translate(key, exported, types, writes), rows, named)
        return results if returns_list else results[0]

    def _translate(
        self, key: object, exported: Exported, types: Mapping[str, Type], writes: Mapping[str, Node]
    ) -> Graph:
        if key in self._translated:
            return self._translated[key]
        # Past the end of its tables a drafter repeats their last entry, which costs only acceptance.
        site = replace(self._site, length=longest_length(exported, self._site.length))
        rows = site.signature.types()["rows"]
        per_row = {name: replace(rows, width=type_.width, dtype=type_.dtype) for name, type_ in types.items()}
        graph = make_incremental(exported, site, per_row)
        if writes:
            share_caches(graph, writes)
        self._translated[key] = self._rewrite(graph, exported.name)
        return self._translated[key]

    def _inline(self, graph: Graph, rows: Node, values: dict[str, Node]) -> list[Node]:
        _require_rows(rows, *values.values())
        returned = inline(self._graph, graph, self._state | values | {"rows": rows})
        self._state |= {name: node for name, node in returned.items() if not name.startswith("result")}
        return [node for name, node in returned.items() if name.startswith("result")]


def _require_rows(rows: Node, *values: Node) -> None:
    if any(type_of(value).extent != type_of(rows).extent for value in values):
        raise CompileError("the drafter passes a value that belongs to other rows; select its rows with at()")


def _example(type_: Type) -> Tensor:
    if type_.dtype == "int32":
        return torch.zeros(1, EXAMPLE_LENGTH, dtype=torch.long)
    return torch.zeros(1, EXAMPLE_LENGTH, type_.width)
