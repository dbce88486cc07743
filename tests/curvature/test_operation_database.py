"""Every operation that torch can differentiate twice, on torch's own sample inputs."""

import itertools

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.curvature.oracle import Products, assert_matches, hessian_of

# The casts round to fewer digits than the comparison asks for. The chunked loss saves its gradient
# as a constant, and is rightly refused.
LEFT_OUT = {"bfloat16", "float", "half", "nn.functional.linear_cross_entropy"}


def as_problem(operation, sample):
    """Parameters and a closure with curvature, or None if plain autograd gives no Hessian."""
    leaves = {}

    def leaf(tensor):
        fits = tensor.requires_grad and tensor.dtype == torch.float64 and not tensor.is_sparse
        return leaves.setdefault(tensor, tensor.detach().clone().requires_grad_(fits))

    inputs = tree_map_only(torch.Tensor, leaf, (sample.input, sample.args, sample.kwargs))
    params = [tensor for tensor in leaves.values() if tensor.requires_grad]

    def closure():
        torch.manual_seed(1)
        first, rest, keywords = tree_map_only(torch.Tensor, torch.clone, inputs)
        results = tree_leaves(operation(first, *rest, **keywords))
        flat = torch.cat([r.reshape(-1) for r in results if getattr(r, "requires_grad", False)])
        return (flat * torch.linspace(0.1, 0.3, len(flat))).sin().sum().square()

    try:
        exact = Products(closure, params)
        rows = torch.randn(2, len(exact.gradient))
        small = rows @ exact @ rows.T
    except (RuntimeError, ValueError):
        return None
    # Operations that assume a symmetric input have no Hessian in general.
    is_hessian = 1e-8 < small.norm() < torch.inf and torch.allclose(small, small.T)
    return (closure, params, exact) if is_hessian else None


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("path", ["traced", "compact"])
def test_every_operation(path, force):
    database = pytest.importorskip("torch.testing._internal.common_methods_invocations").op_db
    force(path)
    checked, wrong = 0, set()
    for operation in database:
        has_float64 = torch.float64 in operation.supported_backward_dtypes("cpu")
        if not (operation.supports_gradgrad and has_float64) or operation.name in LEFT_OUT:
            continue
        samples = operation.sample_inputs("cpu", torch.float64, requires_grad=True)
        for sample in itertools.islice(samples, 0, 30, 3):
            if problem := as_problem(operation, sample):
                closure, params, exact = problem
                checked += 1
                try:
                    assert_matches(hessian_of(closure, params), exact, 1e-8)
                except (AssertionError, RuntimeError):
                    wrong.add(operation.name)
    assert checked > 1000
    assert not wrong
