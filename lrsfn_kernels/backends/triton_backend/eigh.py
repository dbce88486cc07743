"""The symmetric eigenproblem by parallel Jacobi rotations, in one program.

The matrix and the eigenvectors stay in a scratch buffer, where the 2 x 2 blocks of any pairing can
be addressed directly. Barriers order the threads' reads and writes of it.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from lrsfn_kernels.backends.triton_backend.chip import Chip
from lrsfn_kernels.backends.triton_backend.shapes import SMALL, shape_for
from lrsfn_kernels.backends.triton_backend.square import is_finite, load_symmetric, store_rows

# Convergence is quadratic: hard spectra take about 20 sweeps, and most take under 10.
_MAX_SWEEPS = tl.constexpr(60)


@triton.jit
def _matters(coupling: tensor, first: tensor, second: tensor) -> tensor:
    """Whether a coupling exceeds the rounding of its diagonal entries, for a largest entry of 1."""
    return coupling * coupling > tl.maximum(tl.abs(first * second), 2.0**-20) * 2.0**-106


@triton.jit
def _is_diagonal(matrix: tensor, rank: tensor, SIZE: tl.constexpr) -> tensor:
    columns = tl.arange(0, SIZE)[None, :]
    second = tl.load(matrix + columns * (SIZE + 1))
    row, pending = rank * 0, tl.full((16, SIZE), 0, tl.int32)
    while row < rank:  # 16 rows at a time, to spare registers
        rows = row + tl.arange(0, 16)[:, None]
        first = tl.load(matrix + rows * (SIZE + 1))
        couplings = tl.load(matrix + rows * SIZE + columns)
        pending |= (_matters(couplings, first, second) & (rows > columns)).to(tl.int32)
        row += 16
    return tl.max(pending) == 0


@triton.jit
def _rotate_pairs(
    matrix: tensor, vectors: tensor, turn: tensor, turns: tensor, SIZE: tl.constexpr
) -> None:
    """One turn of a round robin: index `turns` stays seated while the others circle."""
    pairs = tl.arange(0, SIZE // 2)
    seated = 2 * pairs < turns
    p = tl.where(turn + pairs < turns, turn + pairs, turn + pairs - turns)
    q = tl.where(pairs == 0, turns, tl.where(turn < pairs, turn - pairs + turns, turn - pairs))
    first = tl.load(matrix + p * (SIZE + 1), seated, other=0.0)
    second = tl.load(matrix + q * (SIZE + 1), seated, other=0.0)
    coupling = tl.load(matrix + tl.maximum(p, q) * SIZE + tl.minimum(p, q), seated, other=0.0)

    p_rows, q_rows = p[:, None] * SIZE, q[:, None] * SIZE
    inside, lanes = seated[:, None] & seated[None, :], tl.arange(0, SIZE)[None, :]
    pp = tl.load(matrix + p_rows + p[None, :], inside, other=0.0)
    pq = tl.load(matrix + p_rows + q[None, :], inside, other=0.0)
    qp = tl.load(matrix + q_rows + p[None, :], inside, other=0.0)
    qq = tl.load(matrix + q_rows + q[None, :], inside, other=0.0)
    p_vectors = tl.load(vectors + p_rows + lanes, seated[:, None], other=0.0)
    q_vectors = tl.load(vectors + q_rows + lanes, seated[:, None], other=0.0)

    # The tangent is the smaller root of t² + 2 t gap / coupling = 1.
    gap = (second - first) * 0.5
    turning = _matters(coupling, first, second)
    root = tl.where(turning, tl.abs(gap) + tl.sqrt(gap * gap + coupling * coupling), 1.0)
    tangent = tl.where(turning, tl.where(gap < 0, -coupling, coupling) / root, 0.0)
    cosine = 1 / tl.sqrt(1 + tangent * tangent)

    # Through memory, or every thread would work out the rotation of each row that it holds.
    cosines, sines = vectors + SIZE * SIZE + pairs, vectors + SIZE * SIZE + SIZE // 2 + pairs
    tl.store(cosines, cosine)
    tl.store(sines, tangent * cosine)
    tl.debug_barrier()

    c, s = tl.load(cosines[None, :]), tl.load(sines[None, :])
    pp, pq, qp, qq = c * pp - s * pq, s * pp + c * pq, c * qp - s * qq, s * qp + c * qq
    c, s = tl.load(cosines[:, None]), tl.load(sines[:, None])
    pp, qp, pq, qq = c * pp - s * qp, s * pp + c * qp, c * pq - s * qq, s * pq + c * qq
    apart = pairs[:, None] != pairs[None, :]
    tl.store(matrix + p * (SIZE + 1), first - tangent * coupling, seated)
    tl.store(matrix + q * (SIZE + 1), second + tangent * coupling, seated)
    tl.store(matrix + p_rows + p[None, :], pp, inside & apart)
    tl.store(matrix + p_rows + q[None, :], tl.where(apart, pq, 0.0), inside)
    tl.store(matrix + q_rows + p[None, :], tl.where(apart, qp, 0.0), inside)
    tl.store(matrix + q_rows + q[None, :], qq, inside & apart)
    tl.store(vectors + p_rows + lanes, c * p_vectors - s * q_vectors, seated[:, None])
    tl.store(vectors + q_rows + lanes, s * p_vectors + c * q_vectors, seated[:, None])
    tl.debug_barrier()


@triton.jit
def diagonalize(symmetric: tensor, start: tensor, rank: tensor, scratch: tensor) -> tl.tuple:
    """Eigenvalues, (eigenvectors as rows) @ start, and each pair's place by falling magnitude."""
    SIZE: tl.constexpr = symmetric.shape[0]
    lanes = tl.arange(0, SIZE)
    offsets = lanes[:, None] * SIZE + lanes[None, :]
    matrix, vectors = scratch, scratch + SIZE * SIZE
    finite = is_finite(symmetric)
    symmetric = tl.where(finite, symmetric, 0.0)
    peak = tl.max(tl.abs(symmetric))
    unit = tl.where(peak > 0, peak, 1.0)
    tl.store(matrix + offsets, symmetric / unit)
    tl.store(vectors + offsets, start)
    tl.debug_barrier()

    # An odd rank plays with one padded index, which is coupled to nothing and so never turns.
    sweep, turns = rank * 0, (rank - 1) | 1
    while (sweep < _MAX_SWEEPS) & ~_is_diagonal(matrix, rank, SIZE):
        turn = rank * 0
        while turn < turns:
            _rotate_pairs(matrix, vectors, turn, turns, SIZE)
            turn += 1
        sweep += 1

    values = tl.load(matrix + lanes * (SIZE + 1))
    mine, others = tl.abs(values)[:, None], tl.abs(values)[None, :]
    ahead = (others > mine) | ((others == mine) & (lanes[None, :] < lanes[:, None]))
    places = tl.sum(ahead.to(tl.int32), 1)
    return tl.where(finite, values * unit, float("nan")), tl.load(vectors + offsets), places


@triton.jit(do_not_specialize=["eigenvalues", "eigenvectors", "small", "rank"])
def eigh_kernel(
    eigenvalues: tensor,
    eigenvectors: tensor,
    small: tensor,
    rank: tl.int32,
    scratch: tensor,
    SIZE: tl.constexpr,
) -> None:
    lanes = tl.arange(0, SIZE)
    identity = tl.where(lanes[:, None] == lanes[None, :], 1.0, 0.0).to(tl.float64)
    values, rows, places = diagonalize(load_symmetric(small, rank, SIZE), identity, rank, scratch)
    tl.store(eigenvalues + places, values, places < rank)
    store_rows(eigenvectors, rows, places, rank)


def new_scratch(small: Tensor, size: int) -> Tensor:
    """Room for the matrix, the eigenvectors, and a row of cosines and sines."""
    return small.new_empty(2 * size + 1, size)


def eigh(chip: Chip, small: Tensor) -> tuple[Tensor, Tensor]:
    rank, shape = len(small), shape_for(SMALL, len(small))
    values, vectors = small.new_empty(rank), small.new_empty(rank, rank)
    arguments = values, vectors, small, rank, new_scratch(small, shape.tile)
    chip.launch(eigh_kernel, (1,), *arguments, SIZE=shape.tile, num_warps=shape.warps)
    return values, vectors
