"""The benchmarked shapes. This imports nothing, so it can be read before lrsfn is built."""

RANKS, LENGTHS = (8, 40, 128), (1_000, 100_000, 4_000_000, 21_600_000)


def shape_id(rank: int, length: int) -> str:
    """Selects one shape with pytest's -k."""
    return f"r{rank}_d{length}_"
