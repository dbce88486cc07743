"""Running a linear program on a chunk of directions, in an order that holds little memory."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lrsfn.curvature import costs
from lrsfn.curvature.traced import heap, views
from lrsfn.curvature.traced.elementwise import ONE, Accumulate, Combine, Pointwise, Scale
from lrsfn.curvature.traced.matmul import MatMul
from lrsfn.curvature.traced.nodes import Node, consumers, ordered


class Output(NamedTuple):
    """`node` goes to the columns from `offset` of the `target`-th block."""

    node: Node
    target: int
    offset: int


class _Step(NamedTuple):
    run: Callable[..., Any]
    operands: list[int]
    result: int
    finished: list[int]  # values that no later step reads


class _Span(Node):
    """Columns of a block. Block 0 holds the directions, and the targets follow."""

    def __init__(self, block: int, offset: int, like: Node) -> None:
        super().__init__((), like.shape, like.dtype)
        self.block, self.offset = block, offset

    def run(self, blocks: Sequence[Tensor]) -> Tensor:
        columns = blocks[self.block].narrow(1, self.offset, self.size)
        span = columns.view(len(columns), *self.shape)
        return span if self.block else span.to(self.dtype)


class _Store(Node):
    """Writes to its last operand: a copy of the first, or the result of a pointwise `step`."""

    def __init__(self, operands: Sequence[Node], step: Pointwise | None) -> None:
        super().__init__(operands, operands[-1].shape, operands[-1].dtype)
        self._step = step

    def run(self, *values: Tensor) -> None:
        if self._step is None:
            values[1].copy_(values[0])
        else:
            self._step.run(*values[:-1], out=values[-1])


class Program:
    """The first target may be the directions themselves, if its spans are those of the inputs."""

    def __init__(
        self,
        inputs: Mapping[Node, int],
        outputs: Sequence[Output],
        device: torch.device,
        samples_last: bool | None = None,
    ) -> None:
        heap.keep()
        self._depth: dict[Node, int] = {}
        self._base: dict[Node, Node] = {}
        lowered = {node: self._note(_Span(0, offset, node)) for node, offset in inputs.items()}
        for node in ordered([output.node for output in outputs], set(lowered)):
            lowered[node] = self._lower(node, [lowered[operand] for operand in node.operands])
        nodes = self._schedule([output._replace(node=lowered[output.node]) for output in outputs])
        self.samples_last = (
            _is_narrow_network(nodes, inputs) if samples_last is None else samples_last
        )
        peak = self._compile(nodes, self.samples_last)
        made = [node for node in nodes if node.operands and not node.is_view]
        work, weights = sum(node.work for node in made), sum(node.weights for node in made)
        sizes = [node.size for node in made]
        self.chunk = costs.traced_chunk(device, len(nodes), sizes, work, weights, peak)
        del self._depth, self._base

    def run(self, rows: Tensor, targets: Sequence[Tensor]) -> None:
        chunk = even_chunk(len(rows), self.chunk)
        for start in range(0, len(rows), chunk):
            values: list[Any] = [None] * (len(self._steps) + 1)
            values[0] = [block[start : start + chunk] for block in (rows, *targets)]
            for run, operands, result, finished in self._steps:
                values[result] = run(*[values[index] for index in operands])
                for index in finished:
                    values[index] = None

    def _note(self, node: Node) -> Node:
        if node not in self._depth:
            for operand in node.operands:
                self._note(operand)
            self._depth[node] = 1 + max(map(self._depth.__getitem__, node.operands), default=0)
            self._base[node] = self._base[node.operands[0]] if node.is_view else node
        return node

    def _lower(self, node: Node, operands: list[Node]) -> Node:
        if not isinstance(node, Combine):
            return self._note(node.rebuilt(operands))
        # A whole operand with no coefficient starts the sum for free, and sets its layout.
        terms = sorted(
            zip(operands, node.terms.values(), strict=True),
            key=lambda term: (term[0].size != node.size, term[1] != ONE, -self._depth[term[0]]),
        )
        total = terms[0][0] if terms[0][1] == ONE else self._note(Scale(*terms[0]))
        for operand, factor in terms[1:]:
            total = self._note(Accumulate(total, operand, factor))
        return self._note(views.expand(total, node.shape))

    def _schedule(self, outputs: Sequence[Output]) -> list[Node]:
        """Shallow outputs first; and no span is written until all its readers have run."""
        roots = [output.node for output in outputs]
        readers = consumers(ordered(roots))
        stores: list[tuple[Node, int | None]] = []
        for node, target, offset in sorted(outputs, key=lambda output: self._depth[output.node]):
            destination = self._note(_Span(target + 1, offset, node))
            alone = not readers[node] and roots.count(node) == 1
            if isinstance(node, Pointwise) and alone and self._may_overwrite(node, offset):
                store = _Store([*node.operands, destination], node)
            elif isinstance(self._base[node], _Span):
                store = _Store([self._note(Scale(node, ONE)), destination], None)
            else:
                store = _Store([node, destination], None)
            stores.append((self._note(store), offset if target == 0 else None))
        waits: dict[int | None, list[Node]] = {}
        for node in ordered([store for store, _ in stores]):
            if not node.is_view and not isinstance(node, _Store):
                for base in map(self._base.__getitem__, node.operands):
                    if isinstance(base, _Span):
                        waits.setdefault(base.offset, []).append(node)
        nodes: list[Node] = []
        seen: set[Node] = set()
        for last, span in stores:
            nodes += self._deepest_first([*last.operands, *waits.get(span, ()), last], seen)
        return nodes

    def _may_overwrite(self, node: Node, offset: int) -> bool:
        """Whether the only directions that `node` reads are the very ones it would replace."""
        return all(
            operand is base and base.offset == offset and base.size == node.size
            for operand in node.operands
            if isinstance(base := self._base[operand], _Span)
        )

    def _deepest_first(self, roots: Sequence[Node], seen: set[Node]) -> list[Node]:
        """Leaves shallow operands until they are needed, so that they are still in the cache."""
        nodes, stack = [], [(root, False) for root in roots[::-1]]
        while stack:
            node, ready = stack.pop()
            if ready:
                nodes.append(node)
            elif node not in seen:
                seen.add(node)
                stack.append((node, True))
                stack += [(o, False) for o in sorted(node.operands, key=self._depth.__getitem__)]
        return nodes

    def _compile(self, nodes: Sequence[Node], samples_last: bool) -> int:
        """Makes the steps, and returns the most elements that one direction holds at a time."""
        slots = {node: index + 1 for index, node in enumerate(nodes)}
        last = {operand: node for node in nodes for operand in node.operands}
        last_of_memory = {self._base[o]: node for node in nodes for o in node.operands}
        overlapping: set[Node] = set()
        self._steps: list[_Step] = []
        held = peak = 0
        for node in nodes:
            bases, run = [self._base[operand] for operand in node.operands], node.run
            if node.is_view and (
                isinstance(node, views.Expand | views.Strided) or node.operands[0] in overlapping
            ):
                overlapping.add(node)
            if (
                isinstance(node, Pointwise)
                and last_of_memory[bases[0]] is node
                and bases.count(bases[0]) == 1
                and not isinstance(bases[0], _Span)
                and node.operands[0].shape == node.shape
                and node.operands[0] not in overlapping
            ):
                run = _in_place(node)
            elif samples_last and isinstance(node, Pointwise) and len(node.shape) == 2:
                run = _samples_last(node)
            elif samples_last and isinstance(node, MatMul):
                run = node.run_samples_last
            finished = [slots[operand] for operand in node.operands if last[operand] is node]
            operands = [slots[operand] for operand in node.operands] or [0]
            self._steps.append(_Step(run, operands, slots[node], finished))
            if node.operands and not node.is_view and not isinstance(node, _Store):
                held += node.size
            peak = max(peak, held)
            held -= sum(b.size for b in set(bases) if b.operands and last_of_memory[b] is node)
        return peak


def _in_place(node: Pointwise) -> Callable[..., Tensor]:
    return lambda *values: node.run(*values, out=values[0])


def _samples_last(node: Pointwise) -> Callable[..., Tensor]:
    order = (1, 0, 2) if node.shape[0] < node.shape[1] else (2, 0, 1)

    def run(*values: Tensor) -> Tensor:
        shape, device = (values[0].shape[0], *node.shape), values[0].device
        out = torch.empty_permuted(shape, order, dtype=node.dtype, device=device)
        return node.run(*values, out=out)

    return run


def _is_narrow_network(nodes: Sequence[Node], inputs: Iterable[Node]) -> bool:
    """Whether nearly everything is a matrix with more samples than any weight is wide."""
    width = max(max(node.shape, default=1) for node in inputs)
    made = [node for node in nodes if node.operands and not node.is_view]
    fitting = [
        node
        for node in made
        if isinstance(node, Pointwise | MatMul) and len(node.shape) == 2 and max(node.shape) > width
    ]
    return sum(node.size for node in fitting) > 0.6 * sum(node.size for node in made)


def even_chunk(rows: int, most: int) -> int:
    """The smallest chunk that needs no more runs than `most` does."""
    return -(-rows // -(-rows // most)) if rows else 1
