"""Collecting candidates, and choosing the drafts among them. References: ops.trees."""

from specc.codegen.tvm.builder import (
    Expr,
    Pointer,
    both,
    cast,
    div,
    either,
    equal,
    larger,
    mod,
    select,
    smaller,
)
from specc.codegen.tvm.kernel import Kernel, Matrix, kernel
from specc.codegen.tvm.kernels.cache import token_at
from specc.codegen.tvm.kernels.drafting import longest_match
from specc.codegen.tvm.kernels.recycling import Recall, text_at
from specc.codegen.tvm.maths import number
from specc.ir import ops
from specc.ir.ops.round.recycling import ORDERS
from specc.ir.ops.round.trees import ALONE, BESIDE, PER_STEP, RECALLED, SUREST, TABLE_BESIDE
from specc.runtime.artifact.tables import CANDIDATES, Origin, Outcome, Row, Sampling, SequenceField


@kernel(ops.no_candidates, serial=True)
def no_candidates(k: Kernel, candidates: Matrix, chances: Matrix, outcome: Matrix, steps: int) -> None:
    with k.loop(0, outcome.count) as sequence, k.loop(0, candidates.width) as node:
        candidates[sequence][node] = 0
        chances[sequence][node] = 0.0


@kernel(ops.step_rows, serial=True)
def step_rows(
    k: Kernel,
    rows: Matrix,
    history: Matrix,
    outcome: Matrix,
    candidates: Matrix,
    chances: Matrix,
    page_table: Matrix,
    sampling: Matrix,
    step: int,
    lanes: int,
) -> None:
    count, before = k.cell(0), (step - 1) * PER_STEP

    def add_row(sequence: Expr, position: Expr, lane: Expr) -> None:
        row = rows[count.get()]
        row[Row.SEQUENCE], row[Row.POSITION], row[Row.SLOT], row[Row.PARENT] = (
            sequence,
            position,
            position + lane,
            -1,
        )
        count.add(1)

    with k.loop(0, outcome.count) as sequence:
        fields, least, first = outcome[sequence], sampling[sequence][Sampling.MIN_SURVIVAL], count.get()
        is_due = both(equal(fields[Outcome.DRAFTED], step), fields[Outcome.DRAFT_STEPS] > step)
        position, trunk = k.let(fields[Outcome.ANCHOR] + step), k.cell(number(1.0))
        with k.when(both(fields[Outcome.COUNT] > 0, is_due)):
            if step:
                with k.loop(0, before, PER_STEP) as node:
                    trunk.set(trunk.peek() * chances[sequence][node])
                with k.loop(0, lanes) as lane:
                    survival = k.let(trunk.get() * chances[sequence][before + lane])
                    is_likely = both(survival >= least, either(equal(lane, 0), survival > 0.0))
                    with k.when(both(is_likely, equal(count.get(), first + lane))):
                        token = candidates[sequence][before + lane]
                        token_at(history, page_table[sequence], position + lane)[0] = token
                        add_row(sequence, position, lane)
            else:
                add_row(sequence, position, 0)
    rows.set_count(count.get())


@kernel(ops.append_candidates, serial=True)
def append_candidates(
    k: Kernel,
    outcome: Matrix,
    candidates: Matrix,
    chances: Matrix,
    rows: Matrix,
    tokens: Matrix,
    probabilities: Matrix,
    confidences: Matrix,
    sampling: Matrix,
    step: int,
    absorbed: bool,
) -> None:
    one = number(1.0)
    with k.loop(0, rows.count) as row:
        sequence, position = rows[row][Row.SEQUENCE], rows[row][Row.POSITION]
        lane, options = k.let(rows[row][Row.SLOT] - position), sampling[sequence]
        first, stated = k.let(lane * CANDIDATES + step * PER_STEP), confidences[row][0]
        stated = k.let(select(stated > 0.0, smaller(stated, SUREST), 0.0))
        odds = k.let(stated * options[Sampling.FIRST_ODDS])
        chance, left = k.let(odds / (odds + one - stated)), larger(one - probabilities[row][0], 1 - SUREST)
        aside = k.let(select(lane > 0, smaller(options[Sampling.ASIDE_ODDS], 1.0), 1.0))
        for rank in range(tokens.width):
            share = smaller(probabilities[row][rank] / left * options[Sampling.RIVAL_ODDS], 1.0)
            candidates[sequence][first + rank] = tokens[row][rank]
            chances[sequence][first + rank] = ((one - chance) * share if rank else chance) * aside
        with k.when(equal(lane, 0)):
            outcome[sequence][Outcome.DRAFTED] = step + 1
            if absorbed:
                outcome[sequence][Outcome.ABSORBED] = position + 1


@kernel(ops.grow_tree, serial=True)
def grow_tree(
    k: Kernel,
    drafts: Matrix,
    parents: Matrix,
    confidences: Matrix,
    origins: Matrix,
    outcome: Matrix,
    candidates: Matrix,
    chances: Matrix,
    history: Matrix,
    page_table: Matrix,
    sequences: Matrix,
    sampling: Matrix,
    most: int,
    table: Matrix,
) -> None:
    # The last tokens of the anchor's path, and of each draft's. The newest is first.
    contexts = k.private((most + 1) * ORDERS, "int32")
    with k.loop(0, outcome.count) as sequence:
        fields, size, count = outcome[sequence], sequences[sequence][SequenceField.TREE_SIZE], k.cell(0)
        nodes = _NodeTable(k, candidates[sequence], chances[sequence], candidates.width, most)
        with k.loop(0, most) as i:
            drafts[sequence][i] = parents[sequence][i] = origins[sequence][i] = 0
            confidences[sequence][i] = 0.0

        def propose(node: Expr, parent: Expr) -> None:
            i = count.get()
            drafts[sequence][i], confidences[sequence][i] = nodes.tokens[node], nodes.chances[node]
            parents[sequence][i], origins[sequence][i] = parent, nodes.origins[node]
            count.add(1)

        with k.when(equal(size, 0)), k.loop(0, fields[Outcome.DRAFTED]) as step:
            propose(step * PER_STEP, step - 1)
        with k.when(both(size > 0, fields[Outcome.COUNT] > 0)):
            text = history, page_table[sequence], fields[Outcome.ANCHOR]
            nodes.join_copy(*text, size, sampling[sequence])
            recall = Recall(k, table, *text)
            with k.loop(0, ORDERS) as back:
                contexts[back] = text_at(k, history, text[1], text[2] - back)
            chosen, best = k.cell(-1), k.cell(number(1.0))
            with k.repeat_while(both(count.peek() < size, best.peek() > 0.0)):
                context = contexts + count.get() * ORDERS
                nodes.join_recalled(chosen.get(), recall, context, sampling[sequence])
                node, survival = nodes.next_best(chosen.get(), best.get(), count.get() - 1)
                chosen.set(node)
                best.set(survival)
                with k.when(survival > 0.0):
                    above = contexts + (nodes.above[node] + 1) * ORDERS
                    for back in range(ORDERS):
                        context[ORDERS + back] = above[back - 1] if back else nodes.tokens[node]
                    propose(node, nodes.above[node])
        fields[Outcome.PROPOSED] = count.get()


class _NodeTable:
    def __init__(self, k: Kernel, candidates: Pointer, chances: Pointer, width: int, room: int) -> None:
        self._k, self._first_copied, self._count = k, width, k.cell(width + room)
        most = width + room * (1 + RECALLED)
        self.tokens, self.parents, self.origins, self.above, self._children = (
            k.private(most, "int32") for _ in range(5)
        )
        self.chances, self._survivals, self._added = (k.private(most) for _ in range(3))
        with k.loop(0, width + room) as node:
            step, place = div(node, PER_STEP), mod(node, PER_STEP)
            self.parents[node] = select(step > 0, (step - 1) * PER_STEP + div(place, CANDIDATES), -1)
            origin = select(equal(mod(node, CANDIDATES), 0), Origin.FIRST.value, Origin.RIVAL.value)
            origin += select(place >= CANDIDATES, Origin.ASIDE.value, 0)
            self.origins[node] = origin + select(equal(place, 0), Origin.CHAIN.value, 0)
            self.chances[node] = self._survivals[node] = 0.0
            with k.when(node < width):
                self.tokens[node], self.chances[node] = candidates[node], chances[node]

    def join_copy(self, history: Matrix, pages: Pointer, last: Expr, count: Expr, options: Pointer) -> None:
        k, parent, one = self._k, self._k.cell(-1), number(1.0)
        length, source = longest_match(k, lambda at: token_at(history, pages, at)[0], last)
        with k.loop(0, select(length > 0, count, 0)) as depth:
            token = token_at(history, pages, k.let(source + mod(depth, last + 1 - source)))[0]
            matched, fresh = cast(length + depth, "float32"), k.let(depth + self._first_copied)
            node, origin = k.cell(fresh), k.cell(Origin.COPY_ALONE.value)
            odds = options[Sampling.BESIDE_ODDS] * (matched * matched / BESIDE)
            beside = k.let(odds / (odds + one))
            with k.loop(0, self._first_copied) as child:
                is_child = equal(self.parents[child], parent.get())
                with k.when(both(is_child, self.chances[child] > 0.0)):
                    origin.set(Origin.COPY_BESIDE.value)
                    self.chances[child] = self.chances[child] * (one - beside)
                    node.set(
                        select(equal(self.tokens[child], token), smaller(child, node.peek()), node.peek())
                    )
            with k.when(equal(node.get(), fresh)):
                self.tokens[fresh], self.parents[fresh], self.origins[fresh] = token, parent.get(), 0
            odds, at = options[Sampling.ALONE_ODDS] * (matched / ALONE), node.get()
            weight = select(equal(origin.get(), Origin.COPY_ALONE.value), odds / (odds + one), beside)
            self.chances[at] = self.chances[at] + weight
            self.origins[at] = self.origins[at] + origin.get()
            parent.set(at)

    def join_recalled(self, parent: Expr, recall: Recall, context: Pointer, options: Pointer) -> None:
        k, children, added = self._k, self._children, self._added
        count, is_beside, left, total = k.cell(0), k.cell(0), k.cell(number(1.0)), k.cell(number(1.0))

        def adopt(node: Expr) -> None:
            children[count.get()], added[node] = node, 0.0
            count.add(1)

        with (
            k.loop(0, self._count.get()) as node,
            k.when(both(equal(self.parents[node], parent), self.chances[node] > 0.0)),
        ):
            adopt(node)
            left.set(left.peek() - self.chances[node])
            is_beside.set(select(node < self._first_copied, 1, is_beside.peek()))
        beside, alone = options[Sampling.TABLE_BESIDE_ODDS] / TABLE_BESIDE, options[Sampling.TABLE_ALONE_ODDS]
        factor = k.let(select(is_beside.get() > 0, beside, alone) * larger(left.get(), 0.0))
        with recall.after(context) as (token, odds), k.when(odds * factor > 0.0):
            same = k.cell(fresh := self._count.get())
            with k.loop(0, count.get()) as i, k.when(equal(self.tokens[children[i]], token)):
                same.set(smaller(children[i], same.peek()))
            with k.when(equal(same.get(), fresh)):
                self.tokens[fresh], self.parents[fresh], self.origins[fresh] = token, parent, 0
                self.chances[fresh] = self._survivals[fresh] = 0.0
                self._count.add(1)
                adopt(fresh)
            added[same.get()] = added[same.get()] + odds * factor
            total.add(odds * factor)
        origin = select(is_beside.get() > 0, Origin.TABLE_BESIDE.value, Origin.TABLE_ALONE.value)
        with k.loop(0, count.get()) as i:
            node = children[i]
            self.origins[node] = self.origins[node] + select(added[node] > self.chances[node], origin, 0)
            self.chances[node] = (self.chances[node] + added[node]) / total.get()

    def next_best(self, chosen: Expr, survival: Expr, place: Expr) -> tuple[Expr, Expr]:
        """Opens the children of the node that was `chosen` for `place`, and takes the likeliest open one."""
        k, best, where = self._k, self._k.cell(number(0.0)), self._k.cell(0)
        with k.loop(0, self._count.get()) as node:
            with k.when(equal(self.parents[node], chosen)):
                self._survivals[node], self.above[node] = survival * self.chances[node], place
            with k.when(self._survivals[node] > best.get()):
                best.set(self._survivals[node])
                where.set(node)
        self._survivals[where.get()] = 0.0
        return where.get(), best.get()
