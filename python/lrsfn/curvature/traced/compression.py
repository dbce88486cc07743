"""The second pass: T = Q H Qᵀ without the products H Q.

Two identities each spare a layer some of its six products.

Cut. What autograd carries back from a layer's output y, as a cotangent c, meets direction j as
⟨ẏ_j, c⟩. Taking that inner product at y spares both products of the layer's backward formula.

Cross. The layer's other two products, δᵀẋ and δV, add a matrix C and its transpose to T. Only the
first is computed.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lrsfn.curvature import costs
from lrsfn.curvature.scratch import Scratch, scratch_rows
from lrsfn.curvature.traced import views
from lrsfn.curvature.traced.budget import active_budget
from lrsfn.curvature.traced.convolution import channels_last_order
from lrsfn.curvature.traced.nodes import Node, substitute
from lrsfn.curvature.traced.program import Output, Program, even_chunk
from lrsfn.curvature.traced.record import Trace
from lrsfn.curvature.traced.weights import Readers, Weight
from lrsfn_kernels.backends.interface import Backend


class _Pairing(NamedTuple):
    """`length` columns of the scratch rows, and the columns that they meet in inner products."""

    kind: str  # "block" or "cross" meet the block, and "cut" meets the stored tangents
    start: int
    partner: int
    length: int


class Compression:
    def __init__(
        self,
        trace: Trace,
        readers: Readers,
        weights: Sequence[Weight],
        offsets: Mapping[Node, int],
        block: Tensor,
        samples_last: bool,
    ) -> None:
        cuts = _choose_cuts(trace, readers, block)
        crossed, spared = _choose_crossings(weights, readers)
        replacements: dict[Node, Node | None] = {}
        for weight in weights:
            replacements |= weight.replacements
        replacements |= dict.fromkeys([*spared, *[cotangent for cotangent, _ in cuts]])

        wanted: list[tuple[str, int, Node | None]] = []
        gone = _vanishing(weights, [*spared, *[cotangent for cotangent, _ in cuts]])
        for kind in ("block", "cross"):
            for weight in weights:
                terms = [term for term in weight.terms if term.leaf not in gone]
                terms = [term for term in terms if (term.leaf in crossed) == (kind == "cross")]
                pieces = zip(weight.inputs, weight.write(terms), strict=True)
                wanted += [(kind, offsets[source], node) for source, node in pieces]
        sides = [side for cotangent, tangent in cuts for side in (cotangent.operands[0], tangent)]
        sides = [_as_stored(side, samples_last) for side in sides]
        nodes = substitute([node for _, _, node in wanted] + sides, replacements)

        self._pairings: list[_Pairing] = []
        self._outputs: list[Output] = []
        self._length = self._stored = 0
        for (kind, partner, _), node in zip(wanted, nodes, strict=False):
            if node and node.size:
                self._pair(kind, node, partner)
        paired = nodes[len(wanted) :]
        for cotangent, tangent in zip(paired[::2], paired[1::2], strict=True):
            if cotangent and tangent:
                self._pair("cut", cotangent, self._stored)
                self._outputs.append(Output(tangent, 2, self._stored))
                self._stored += tangent.size
        self._program = Program(offsets, self._outputs, block.device, samples_last)

    def _pair(self, kind: str, node: Node, partner: int) -> None:
        self._outputs.append(Output(node, 1, self._length))
        pairing, last = _Pairing(kind, self._length, partner, node.size), self._pairings[-1:]
        if last and last[0].kind == kind and last[0].partner + last[0].length == partner:
            pairing = self._pairings.pop()._replace(length=last[0].length + node.size)
        self._pairings.append(pairing)
        self._length += node.size

    def run(self, block: Tensor, backend: Backend, memory: Scratch) -> tuple[Tensor, Tensor]:
        """T's lower triangle, and a leading square of T in which both triangles are computed."""
        rank = len(block)
        group = scratch_rows(block, self._length)
        group = even_chunk(rank, max(group, min(self._program.chunk, rank)))
        shapes = [(group, self._length), (rank, self._stored)]
        scratch, tangents = memory.blocks(shapes, keep=block.numel())
        direct, cross = block.new_zeros(2, rank, rank, dtype=torch.float64)
        for first in range(0, rank, group):
            rows = slice(first, stop := min(first + group, rank))
            results = scratch[: stop - first]
            self._program.run(block[rows], [results, results, tangents[rows]])
            for kind, start, partner, length in self._pairings:
                others = (tangents if kind == "cut" else block)[:, partner : partner + length]
                columns = results[:, start : start + length]
                if kind == "cross":
                    cross[rows] += backend.project(others, columns)
                else:
                    direct[rows, :stop] += backend.project(others[:stop], columns)
        compressed = direct + cross + cross.T
        return compressed, compressed[:group, :group]


def _as_stored(node: Node, samples_last: bool) -> Node:
    """Both sides of a pairing in the order that they have in memory, so that copies stream."""
    rank = len(node.shape)
    if samples_last and rank == 2 and node.shape[0] > node.shape[1]:
        return views.transpose(node)
    return views.permute(node, channels_last_order(rank)) if rank > 3 else node


def _vanishing(weights: Sequence[Weight], zeros: Sequence[Node]) -> set[Node]:
    leaves = [term.leaf for weight in weights for term in weight.terms]
    after = substitute(leaves, dict.fromkeys(zeros))
    return {leaf for leaf, node in zip(leaves, after, strict=True) if node is None}


def _work_after(node: Node, readers: Readers) -> int:
    return sum(_work_after(r, readers) if r.is_view else r.work for r in readers[node])


def _is_computed(node: Node, readers: Readers) -> bool:
    return _is_computed(node.operands[0], readers) if node.is_view else bool(readers[node])


def _choose_cuts(trace: Trace, readers: Readers, block: Tensor) -> list[tuple[Node, Node]]:
    """The cuts that save most per stored number, while all directions' tangents fit."""
    saved = {cotangent: _work_after(cotangent, readers) for cotangent, _ in trace.cuts}
    spare = min(active_budget().spare() / block.itemsize, costs.working_elements(block.device))
    room = max(spare, block.numel() // 4) // len(block)
    chosen = []
    for cotangent, tangent in sorted(trace.cuts, key=lambda c: -saved[c[0]] / max(c[0].size, 1)):
        pays = costs.cut_pays(tangent.size, saved[cotangent], len(block))
        if pays and tangent.size <= room and _is_computed(tangent, readers):
            chosen.append((cotangent, tangent))
            room -= tangent.size
    return chosen


def _choose_crossings(weights: Sequence[Weight], readers: Readers) -> tuple[set[Node], list[Node]]:
    """The terms that stand for both of their layer's cross products, and the products spared."""
    products: dict[Hashable, list[Node]] = defaultdict(list)
    for node in readers:
        if node.crossing is not None and readers[node]:
            products[node.crossing].append(node)
    crossed, spared = set(), []
    for weight in weights:
        for leaf, _ in weight.terms:
            pair = products.get(leaf.crossing, [])
            if len(pair) == 2 and len(readers[leaf]) == 1:
                del products[leaf.crossing]
                crossed.add(leaf)
                spared.append(pair[pair[0] is leaf])
    return crossed, spared
