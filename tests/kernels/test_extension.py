"""What is particular to the C++ backend: threads, huge blocks and hostile buffers."""

import numpy as np
import pytest
import torch

import lrsfn_kernels
from lrsfn_kernels.backends import cpp_backend
from lrsfn_kernels.block_qr import orthonormalize_rows
from lrsfn_kernels.blocks import probe_key
from tests.matrices import F64

CPU = torch.device("cpu")
KERNELS = cpp_backend.load(CPU)


def test_it_is_the_default_on_the_cpu():
    assert lrsfn_kernels.active_backend(torch.zeros(1)) == "cpp"


@pytest.mark.parametrize("instruction_set", cpp_backend.instruction_sets())
@pytest.mark.parametrize("dtype", [torch.float32, F64])
def test_the_same_bits_at_any_thread_count(instruction_set, dtype):
    kernels, vector = cpp_backend.CppBackend(instruction_set), torch.randn(200_003, dtype=dtype)
    rates = torch.tensor([[0.0, 1.0]], dtype=F64)

    def chain(threads):
        torch.set_num_threads(threads)
        block, out = vector.new_empty(13, len(vector)), torch.empty_like(vector)
        kernels.fill_probes(block, probe_key(1, 2, CPU), 0)
        orthonormalize_rows(block, kernels)
        overlaps = kernels.project(block, vector[None])[0]
        kernels.update([out], rates, block[:-1], overlaps, vector, None, None)
        corrected, _ = kernels.correct(vector, 0.5, block, overlaps, overlaps, block)
        return block, overlaps, out, corrected * kernels.dot(vector, out)

    before = torch.get_num_threads()
    try:
        results = [chain(threads) for threads in (1, 2, 5)]
    finally:
        torch.set_num_threads(before)
    for other in results[1:]:
        assert all(map(torch.equal, results[0], other))


def test_offsets_past_two_to_the_31(tmp_path):
    # A sparse file: only the pages that are touched take any room.
    whole = np.memmap(tmp_path / "block", np.float32, "w+", shape=(3, 2**30 + 64))
    block = torch.from_numpy(whole)[:, -3000:]
    KERNELS.fill_probes(block, probe_key(0, 0, CPU), 0)
    near, gradient, values = block.clone(), torch.randn(3000), torch.ones(3)
    assert torch.equal(lrsfn_kernels.orthonormalize(block), lrsfn_kernels.orthonormalize(near))
    far_step, near_step = (
        lrsfn_kernels.woodbury_apply(b, values, gradient, 1) for b in (block, near)
    )
    assert torch.equal(far_step, near_step)


def valid_arguments():
    block, eye, ones = torch.randn(3, 8), torch.eye(3, dtype=F64), torch.ones(3, dtype=F64)
    rates, vector = torch.ones(1, 2, dtype=F64), torch.ones(8)
    return {
        "fill_probes": [block, probe_key(0, 0, CPU), 0],
        "row_peaks": [block],
        "gram": [block, ones, True],
        "transform": [block, eye, ones],
        "project": [block, block.clone()],
        "dot": [vector, vector.clone()],
        "correct": [vector, 2.0, block, ones, eye, block],
        "whiten": [eye, 0.1, 0.1],
        "eigh": [eye],
        "spectrum": [eye, eye, ones, False],
        "update": [[vector.clone()], rates, block[:2], ones, vector, vector, torch.tensor(True)],
    }


SPOILERS = {
    "integers": lambda t: t.int(),
    "overlapping": lambda t: t.new_ones(()).expand(t.shape or (2,)),
    "strided": lambda t: torch.stack([t, t], -1)[..., 0] if t.ndim else t.repeat(2),
    "oversized": lambda t: t.new_ones(600, 2, 2),
}


@pytest.mark.parametrize("name", valid_arguments())
@pytest.mark.parametrize("spoiler", SPOILERS)
def test_every_buffer_is_checked(name, spoiler):
    good, spoil = valid_arguments()[name], SPOILERS[spoiler]
    getattr(KERNELS, name)(*good)
    for index, value in enumerate(good):
        if isinstance(value, list | torch.Tensor):
            bad = [spoil(value[0])] if isinstance(value, list) else spoil(value)
            with pytest.raises(ValueError, match="must|wrong|unsupported"):
                getattr(KERNELS, name)(*good[:index], bad, *good[index + 1 :])


def test_rows_of_another_length_and_unknown_instruction_sets_are_refused():
    with pytest.raises(ValueError, match="as long as"):
        KERNELS.project(torch.ones(2, 9), torch.ones(1, 8))
    with pytest.raises(ValueError, match="not an instruction set"):
        cpp_backend.CppBackend("mmx")
