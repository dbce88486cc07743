"""Each way of stacking directions into a matrix product, on operands in every memory order."""

import itertools

import pytest
import torch

from lrsfn.curvature import costs
from lrsfn.curvature.traced.matmul import MatMul
from lrsfn.curvature.traced.nodes import Input, in_order
from tests.curvature.oracle import assert_close


@pytest.mark.parametrize("smallest_onednn", [0, 100_000, 10**9])
@pytest.mark.parametrize("left", [False, True])
def test_every_shape_and_layout(left, smallest_onednn, monkeypatch):
    monkeypatch.setattr(costs, "SMALLEST_ONEDNN", smallest_onednn)
    for count, free, inner, new in itertools.product([1, 3], [2, 33], [1, 40, 130], [3, 33, 64]):
        # The slices stand for a span of a padded block, and a constant that is not dense.
        shape, sides = ((inner, free), (new, inner)) if left else ((free, inner), (inner, new))
        value = torch.randn(count, free * inner + 5).float()[:, 5:].view(count, *shape)
        matrix = torch.randn(*sides, 2).float()[..., 0]
        expected = matrix.double() @ value.double() if left else value.double() @ matrix.double()
        node = MatMul(Input(shape, value.dtype), matrix, left)
        for laid in [
            value,
            *[in_order(value, order) for order in itertools.permutations(range(3))],
        ]:
            assert_close(node.run(laid), expected, 1e-6)
            assert_close(node.run_samples_last(laid), expected, 1e-6)
