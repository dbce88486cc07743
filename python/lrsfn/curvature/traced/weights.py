"""The rules for a parameter, read off the program.

For y = x Wᵀ with δ = ∂L/∂y, a direction V in W is read only by products with the constants x and
δ, and (HV)_W is a sum of products with the same constants. Whenever the program has this form, for
however many x and δ, that part of H's range lies in {A Qxᵀ + Qδ B}.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lrsfn.curvature import costs
from lrsfn.curvature.coordinates import Factored, Part, Plain, Reordered, Rows
from lrsfn.curvature.operators import Path
from lrsfn.curvature.traced import views
from lrsfn.curvature.traced.calls import Call
from lrsfn.curvature.traced.convolution import Convolve, channels_last_order, from_rows, to_rows
from lrsfn.curvature.traced.elementwise import ONE, Combine, Factor, add, combine
from lrsfn.curvature.traced.matmul import MatMul, matmul
from lrsfn.curvature.traced.nodes import Constant, Input, Node, inverse

Readers = Mapping[Node, Sequence[Node]]
_TRANSPARENT = (views.Permute, views.Reshape, views.Cast)


class Access(NamedTuple):
    """`leaf` reads a direction, or gives a term of its product, through a `chain` of views."""

    leaf: Node
    chain: tuple[Node, ...]

    def through(self, node: Node) -> Node:
        """`node` after the chain, without its casts."""
        for view in self.chain:
            if isinstance(view, views.Permute):
                node = views.permute(node, view.order)
            elif isinstance(view, views.Reshape):
                node = views.reshape(node, view.shape)
        return node


def find_uses(node: Node, readers: Readers, chain: tuple[Node, ...] = ()) -> list[Access]:
    uses = []
    for reader in readers[node]:
        if isinstance(reader, _TRANSPARENT):
            uses += find_uses(reader, readers, (*chain, reader))
        else:
            uses.append(Access(reader, chain))
    return uses


def find_terms(node: Node, readers: Readers, chain: tuple[Node, ...] = ()) -> list[Access]:
    """Terms that add up to `node`, as far as nothing else reads the partial sums."""
    if len(readers[node]) == 1 and isinstance(node, _TRANSPARENT):
        return find_terms(node.operands[0], readers, (node, *chain))
    if len(readers[node]) != 1 or not isinstance(node, Combine):
        return [Access(node, chain)]
    whole = {o for o, factor in node.terms.items() if factor == ONE and o.shape == node.shape}
    terms = [term for o in node.terms if o in whole for term in find_terms(o, readers, chain)]
    rest = [(o, factor) for o, factor in node.terms.items() if o not in whole]
    return terms + [Access(combine(rest, node.shape), chain)] if rest else terms


class Weight:
    """A parameter in its own coordinates, with the products as they were recorded.

    `inputs` are its coordinates, end to end, and `replacements` make the program read those.
    """

    def __init__(self, source: Input, terms: list[Access], path: Path) -> None:
        self.source, self.terms, self.path = source, terms, path
        self.part: Part = Plain(source.size)
        self.inputs: list[Input] = [source]
        self.replacements: dict[Node, Node] = {}

    def write(self, terms: Sequence[Access]) -> list[Node | None]:
        """The sum of some of the `terms`, as one node per input."""
        return [add([views.cast(term.through(term.leaf), self.source.dtype) for term in terms])]


class _Kernel(Weight):
    """A convolution's weight, channels-last as its kernels want it."""

    def __init__(self, source: Input, terms: list[Access], path: Path) -> None:
        super().__init__(source, terms, path)
        self._order = channels_last_order(len(source.shape))
        self.part = Reordered(list(source.shape))
        self.inputs = [Input([source.shape[axis] for axis in self._order], source.dtype)]
        self.replacements = {source: views.permute(self.inputs[0], inverse(self._order))}

    def write(self, terms: Sequence[Access]) -> list[Node | None]:
        moved = [views.permute(term.through(term.leaf), self._order) for term in terms]
        return [add([views.cast(node, self.source.dtype) for node in moved])]


class _Product(NamedTuple):
    """A use C Vᵀ or a term tᵀ C if `axis` is 1; a use C V or a term Cᵀ t if it is 0."""

    axis: int
    key: Hashable
    constant: Tensor  # C, whose rows run along that axis of the weight's matrix
    flipped: bool  # whether the recorded result, or operand t, is the transpose


def _product(leaf: MatMul, transposed: bool, is_use: bool) -> _Product:
    axis = int(leaf.left == transposed)
    constant = leaf.matrix if leaf.left == is_use else leaf.matrix.T
    key = constant.data_ptr(), constant.shape, constant.stride()
    return _Product(axis, key, constant, not leaf.left)


def _orientation(node: Node, matrix: Node) -> bool | None:
    """Whether `node` is `matrix` transposed; None if it is not `matrix` at all."""
    if node is matrix:
        return False
    return True if type(node) is views.Permute and node.operands[0] is matrix else None


class _Matrix:
    """The products of a weight that is used only as a matrix."""

    def __init__(self, source: Input, uses: list[Access], terms: list[Access]) -> None:
        self.shape = source.shape[0], source.size // source.shape[0]
        self.uses: dict[Node, _Product] = {}
        self.terms: dict[Node, _Product] = {}
        matrix = Input(self.shape, source.dtype)
        for use in uses:
            found = _orientation(use.through(from_rows(matrix, source.shape)), matrix)
            if isinstance(use.leaf, MatMul) and found is not None:
                self.uses[use.leaf] = _product(use.leaf, found, True)
        for term in terms:
            found = _orientation(to_rows(term.through(term.leaf), self.shape[1]), term.leaf)
            if isinstance(term.leaf, MatMul) and found is not None:
                self.terms[term.leaf] = _product(term.leaf, found, False)
        self.is_whole = (len(self.uses), len(self.terms)) == (len(uses), len(terms))
        self.constants: list[dict[Hashable, Tensor]] = [{}, {}]
        for product in (*self.uses.values(), *self.terms.values()):
            self.constants[product.axis][product.key] = product.constant
        self.spans = [sum(map(len, side.values())) for side in self.constants]

    def stacked(self, axis: int, like: Tensor) -> Tensor:
        parts = [constant.to(like.dtype) for constant in self.constants[axis].values()]
        return torch.cat(parts) if parts else like.new_empty(0, self.shape[axis])

    def _rows(self, axis: int) -> dict[Hashable, slice]:
        rows, start = {}, 0
        for key, constant in self.constants[axis].items():
            rows[key] = slice(start, start := start + len(constant))
        return rows

    def replacements(self, axis: int, stacked: Node) -> dict[Node, Node]:
        """Each use along `axis`, as rows of the product with all of that axis's constants."""
        rows, found = self._rows(axis), {}
        for leaf, use in self.uses.items():
            if use.axis == axis:
                node = views.narrow(stacked, 0, rows[use.key].start, len(use.constant))
                found[leaf] = views.cast(views.transpose(node) if use.flipped else node, leaf.dtype)
        return found

    def gather(
        self, axis: int, terms: Sequence[Access], table: Tensor
    ) -> tuple[Node, Tensor] | None:
        """The stacked tangents t of the terms along `axis`, and the rows of `table` they meet."""
        rows, tangents, matching = self._rows(axis), [], []
        for leaf, _ in terms:
            if (term := self.terms[leaf]).axis == axis:
                node = views.transpose(leaf.operands[0]) if term.flipped else leaf.operands[0]
                tangents.append(views.cast(node, table.dtype))
                matching.append(table[rows[term.key]])
        return (views.concatenate(tangents, 0), torch.cat(matching)) if tangents else None


class _Stacked(Weight):
    """A matrix that many thin products share, as in a recurrent layer: one product per side."""

    def __init__(self, source: Input, terms: list[Access], matrix: _Matrix, like: Tensor) -> None:
        reason = f"its {len(matrix.uses)} matrix products are stacked"
        super().__init__(source, terms, Path("layer", reason))
        self._matrix = matrix
        self._tables = [matrix.stacked(axis, like.to(source.dtype)) for axis in (0, 1)]
        for axis, node in enumerate([source, views.transpose(source)]):
            self.replacements |= matrix.replacements(axis, matmul(node, self._tables[axis], True))

    def write(self, terms: Sequence[Access]) -> list[Node | None]:
        parts = []
        if found := self._matrix.gather(0, terms, self._tables[0]):
            parts.append(matmul(found[0], found[1].T, True))
        if found := self._matrix.gather(1, terms, self._tables[1]):
            parts.append(matmul(views.transpose(found[0]), found[1]))
        return [add(parts)]


class _Compact(Weight):
    """V = [Aᵀ, Qδ B] Hᵀ, in the notation of `Factored`. The roles of x and δ may be swapped."""

    def __init__(
        self, source: Input, terms: list[Access], matrix: _Matrix, axis: int, like: Tensor
    ) -> None:
        x, delta = matrix.stacked(axis, like.double()), matrix.stacked(1 - axis, like.double())
        part = Factored.spanning(list(source.shape), axis, x, delta, like.dtype)
        reason = f"it meets only {matrix.spans[1]} input rows and {matrix.spans[0]} output rows"
        super().__init__(source, terms, Path("compact", reason))
        self.part, self._factors, self._matrix, self._axis = part, part, matrix, axis
        self._x = (x @ part.x_basis.double()).to(like.dtype)
        self._delta = torch.cat([delta, delta @ part.delta_basis.double()], 1).to(like.dtype)
        self._cuts = [matrix.shape[1 - axis], len(delta)]
        a, b = self.inputs = [Input(shape, like.dtype) for shape in part.shapes]
        self.replacements = matrix.replacements(axis, matmul(a, self._x, True))
        if len(delta):
            whole, small = self._delta.split(self._cuts, 1)
            sides = [matmul(views.transpose(a), whole, True), matmul(b, small, True)]
            rotated = self._reflect(views.concatenate(sides, 1), part.scaled.T, part.reflectors.T)
            self.replacements |= matrix.replacements(1 - axis, rotated)

    @staticmethod
    def _reflect(node: Node, first: Tensor, second: Tensor) -> Node:
        return combine([(node, ONE), (matmul(matmul(node, first), -second), ONE)], node.shape)

    def write(self, terms: Sequence[Access]) -> list[Node | None]:
        parts, rest = [], None
        if found := self._matrix.gather(self._axis, terms, self._x):
            parts.append(matmul(found[0], found[1].T, True))
        if found := self._matrix.gather(1 - self._axis, terms, self._delta):
            whole, small = found[1].split(self._cuts, 1)
            rotated = self._reflect(found[0], self._factors.reflectors, self._factors.scaled)
            span, remainder = self.inputs[0].shape[0], self.inputs[1].shape[1]
            parts.append(matmul(views.transpose(views.narrow(rotated, 1, 0, span)), whole))
            rest = matmul(views.narrow(rotated, 1, span, remainder), small.T, True)
        return [add(parts), rest]


def _call(node: Node, name: str) -> Call | None:
    node = node.operands[0] if isinstance(node, views.Item) else node
    return node if isinstance(node, Call) and node.name == name else None


class _Table(Weight):
    """An embedding, in coordinates that hold only as many rows as it has lookups."""

    def __init__(self, source: Input, terms: list[Access], lookups: Sequence[Call]) -> None:
        indices = torch.cat([lookup.arguments[2].tensor.reshape(-1) for lookup in lookups])
        super().__init__(source, terms, Path("compact", f"it has only {len(indices)} lookups"))
        self.part = rows = Rows.covering(list(source.shape), indices)
        self.inputs = [Input((len(indices), source.shape[1]), source.dtype)]
        self._positions = rows.positions()
        for lookup in lookups:
            arguments = [self.inputs[0], 0, self._moved(lookup.arguments[2])]
            self.replacements[lookup] = Call(lookup.operation, arguments, {}, lookup.size)

    def _moved(self, indices: Constant) -> Constant:
        return Constant(self._positions[indices.tensor])

    def write(self, terms: Sequence[Access]) -> list[Node | None]:
        parts: list[Node] = []
        table = self.inputs[0]
        for call in filter(None, (_call(leaf, "embedding_dense_backward") for leaf, _ in terms)):
            tangent, indices, _, padding, by_frequency = call.arguments
            counted = Constant((indices.tensor != padding)[..., None].to(tangent.dtype))
            tangent = combine([(tangent, Factor(1.0, counted))], tangent.shape)
            arguments = [tangent, self._moved(indices), table.shape[0], -1, by_frequency]
            scattered = Call(call.operation, arguments, {}, table.size)
            parts.append(views.Item(scattered, 0, table.shape, table.dtype))
        return [add(parts)]


def choose(
    source: Input, output: Node | None, readers: Readers, like: Tensor, compact: bool
) -> Weight:
    """The cheapest rule whose form the parameter's uses and terms have.

    `like` has the operator's type and device. Unless `compact`, the coordinates stay flat.
    """
    uses = find_uses(source, readers)
    terms = find_terms(output, readers) if output else []
    if not uses or not terms:
        return Weight(source, terms, Path("traced", "the loss has no curvature in it"))
    general = Path("traced", "it is used other than as a layer's weight")
    if len(source.shape) < 2 or not source.size:
        return Weight(source, terms, general)
    lookups = [_call(leaf, "index_select") for leaf, chain in uses if not chain]
    scatters = [_call(leaf, "embedding_dense_backward") for leaf, chain in terms if not chain]
    if len(uses) == len(terms) == len([*filter(None, lookups)]) == len([*filter(None, scatters)]):
        calls = [*filter(None, lookups)]
        count = sum(call.size for call in calls)
        if compact and costs.SMALLEST_COMPACT <= source.size > 2 * count:
            return _Table(source, terms, calls)
        return Weight(source, terms, Path("layer", "it is an embedding, held in full"))
    matrix = _Matrix(source, uses, terms)
    if compact and matrix.is_whole:
        # The side that is rotated needs constants, and is cheaper the shorter it is.
        axis = min((0, 1), key=lambda axis: (not matrix.spans[axis], matrix.shape[axis]))
        sizes = matrix.shape[1 - axis], matrix.shape[axis]
        if costs.compact_pays(*sizes, matrix.spans[axis], matrix.spans[1 - axis]):
            return _Compact(source, terms, matrix, axis, like)
    thin = sum(matrix.spans) < len(uses) * min(matrix.shape)
    if matrix.is_whole and len(source.shape) == 2 and len(uses) > 2 and thin:
        return _Stacked(source, terms, matrix, like)
    products = [isinstance(use.leaf, MatMul | Convolve) for use in uses]
    reason = "compact coordinates would cost more" if compact else "flat coordinates were asked for"
    path = Path("layer", reason) if all(products) else general
    reorder = compact and len(source.shape) > 2 and any(products)
    reorder &= 1 < source.shape[1] < source.size // source.shape[0]
    return (_Kernel if reorder else Weight)(source, terms, path)
