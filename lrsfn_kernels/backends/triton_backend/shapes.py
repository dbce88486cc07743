"""Every launch shape. They follow from sizes and layouts alone, so runs repeat bit for bit."""

from typing import NamedTuple


class Shape(NamedTuple):
    """A program holds `tiles` tiles of `tile` rows, over a strip of `columns` columns."""

    tile: int
    tiles: int
    columns: int
    warps: int
    resident: int = 1  # programs that fit on one sm_90 processor, by registers and shared memory
    stages: int = 3  # strips in flight from memory

    @property
    def rows(self) -> int:
        return self.tile * self.tiles

    def for_itemsize(self, itemsize: int) -> "Shape":
        """Strips are sized for float32."""
        if itemsize == 8:
            return self._replace(columns=max(self.columns // 2, 16), stages=3)
        return self

    def options(self) -> dict[str, int]:
        return {
            "TILE": self.tile,
            "COUNT": self.tiles,
            "COLUMNS": self.columns,
            "num_warps": self.warps,
            "num_stages": self.stages,
        }


class Shapes(NamedTuple):
    """A pass's shapes, by rising rank. Rows off 16-element boundaries need an address and a mask
    for each element, which leaves registers for a single tile only."""

    aligned: tuple[Shape, ...]
    unaligned: tuple[Shape, ...]
    # In place of `aligned`, where its largest shapes leave no registers to unpack bfloat16.
    bfloat16: tuple[Shape, ...] = ()


# Up to this rank, one program holds a whole Gram matrix or eigenproblem.
ONE_PROGRAM_RANK = 64
# Above this rank, a transform that also sums the next Gram matrix runs out of registers. It would
# be bound by arithmetic anyway.
FUSED_GRAM_RANK = 32

# Tiles of 16 rows pad rank 40 to 48, where one tile would pad it to 64 and be bound by arithmetic.
# Triton gives a 16 x 16 product to one warp, and any others repeat its work. 32 columns fill a
# 128-byte line.
_ONE_TILE = (
    Shape(16, 1, 32, warps=1, resident=8),
    Shape(32, 1, 16, warps=2, resident=4),
    Shape(64, 1, 16, warps=4, resident=2),
)
GRAM = Shapes(
    aligned=(
        Shape(16, 1, 32, warps=1, resident=16),
        Shape(16, 2, 32, warps=1, resident=8),
        Shape(16, 3, 16, warps=1, resident=8),
        Shape(32, 2, 32, warps=4, resident=2),
    ),
    unaligned=_ONE_TILE,
    bfloat16=(
        Shape(16, 1, 32, warps=1, resident=16),
        Shape(16, 2, 32, warps=1, resident=8),
        Shape(64, 1, 32, warps=4, resident=2),
    ),
)
TRANSFORM = Shapes(
    aligned=(
        Shape(16, 1, 32, warps=1, resident=8),
        Shape(32, 1, 32, warps=2, resident=4),
        Shape(16, 3, 32, warps=2, resident=4),
        Shape(64, 1, 32, warps=4, resident=2),
    ),
    unaligned=_ONE_TILE,
)
PROJECT = Shapes(
    aligned=(
        Shape(16, 1, 32, warps=1, resident=16),
        Shape(16, 2, 32, warps=1, resident=8),
        Shape(16, 3, 32, warps=1, resident=8),
        Shape(16, 4, 32, warps=1, resident=8),
    ),
    unaligned=_ONE_TILE[:2],
    bfloat16=(Shape(16, 2, 32, warps=1, resident=8),),
)
TALL_GRAM = Shapes(aligned=(Shape(64, 1, 32, warps=4, resident=2),), unaligned=_ONE_TILE[2:])
# In place, a program must hold every row of its strip, so strips narrow as the rank grows.
TALL_TRANSFORM = (
    Shape(128, 1, 64, warps=8, stages=2),
    Shape(256, 1, 32, warps=8, stages=2),
    Shape(512, 1, 16, warps=8, stages=1),
)
TALL_DEPTH = 16  # rows read at a time: the fewest that `tl.dot` takes
SMALL = (Shape(16, 1, 16, warps=1), Shape(32, 1, 32, warps=4), Shape(64, 1, 64, warps=8))
PROBES = Shape(1, 1, 4096, warps=4)
UPDATE = Shape(1, 8, 512, warps=4)


def shape_for(table: tuple[Shape, ...], rank: int) -> Shape:
    """The smallest shape that holds `rank` rows, or else the largest."""
    return next((shape for shape in table if shape.rows >= rank), table[-1])
