"""Every operation that torch can differentiate twice, on torch's own sample inputs."""

import itertools
import random

import pytest
import torch
from hypothesis import settings
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.awkward import broadcast, misaligned
from tests.curvature.oracle import Products, assert_matches, hessian_of, kinds

pytestmark = pytest.mark.filterwarnings("ignore")

# The casts round to fewer digits than the comparison asks for. The chunked loss saves its gradient
# as a constant, and is rightly refused.
LEFT_OUT = {"bfloat16", "float", "half", "nn.functional.linear_cross_entropy"}
# Their derivatives use complex numbers, or have a step that is not linear.
NOT_TRACED = ("fft.", "grid_sampler", "logcumsumexp", "matrix_exp", "nn.functional.grid_sample")
MEMORY = {"plain": torch.clone, "broadcast": broadcast, "misaligned": misaligned}


def as_problem(operation, sample, place):
    """Parameters and a closure with curvature, or None if plain autograd gives no Hessian."""
    leaves = {}

    def leaf(tensor):
        fits = tensor.requires_grad and tensor.dtype == torch.float64 and not tensor.is_sparse
        return leaves.setdefault(tensor, tensor.detach().clone().requires_grad_(fits))

    inputs = tree_map_only(torch.Tensor, leaf, (sample.input, sample.args, sample.kwargs))
    # It gives curvature to the samples that are empty.
    extra = torch.ones(1, requires_grad=True)
    params = [extra, *[tensor for tensor in leaves.values() if tensor.requires_grad]]

    def placed(tensor):
        return place(tensor) if tensor.requires_grad else tensor.clone()

    def closure():
        torch.manual_seed(1)
        first, rest, keywords = tree_map_only(torch.Tensor, placed, inputs)
        results = tree_leaves([extra, operation(first, *rest, **keywords)])
        flat = torch.cat([r.reshape(-1) for r in results if getattr(r, "requires_grad", False)])
        return (flat * torch.linspace(0.1, 0.3, len(flat))).sin().sum().square()

    try:
        exact = Products(closure, params)
        rows = torch.randn(2, len(exact.gradient))
        small = rows @ exact @ rows.T
    except (IndexError, RuntimeError, ValueError):
        return None
    # Operations that assume a symmetric input have no Hessian in general.
    is_hessian = 1e-8 < small.norm() < torch.inf and torch.allclose(small, small.T)
    return (closure, params, exact) if is_hessian else None


def check_operations(operations, memory, traces=True):
    """Returns how many samples had a Hessian. Each is traced, unless it is known not to be."""
    checked, faults = 0, {}
    for operation in operations:
        if (operation.name, memory) == ("view_as_complex", "misaligned"):
            continue  # torch itself crashes
        samples = operation.sample_inputs("cpu", torch.float64, requires_grad=True)
        for sample in itertools.islice(samples, 0, 30, 3):
            if problem := as_problem(operation, sample, MEMORY[memory]):
                closure, params, exact = problem
                checked += 1
                try:
                    operator = hessian_of(closure, params)
                    assert_matches(operator, exact, 1e-8)
                    traced = not traces or "autograd" not in kinds(operator)
                    assert traced or operation.name.startswith(NOT_TRACED), operator.paths[0]
                except (Exception, pytest.fail.Exception) as error:
                    faults[operation.name] = repr(error)[:200]
    assert not faults
    return checked


@pytest.fixture(scope="module")
def operations():
    with pytest.MonkeyPatch.context() as patch:
        # The import would freeze the backends' flags for all later tests, and sets its own profile.
        patch.setattr(torch.backends, "disable_global_flags", lambda: None)
        from torch.testing._internal.common_methods_invocations import op_db
    settings.load_profile("seeded")
    return [
        operation
        for operation in op_db
        if operation.supports_gradgrad
        and torch.float64 in operation.supported_backward_dtypes("cpu")
        and operation.name not in LEFT_OUT
    ]


@pytest.mark.parametrize("memory", MEMORY)
@pytest.mark.parametrize("path", ["traced", "compact"])
def test_a_share_of_the_operations(path, memory, operations, force):
    force(path)
    assert check_operations(random.Random(path + memory).sample(operations, 12), memory) > 10


@pytest.mark.exhaustive
@pytest.mark.parametrize("memory", MEMORY)
@pytest.mark.parametrize("path", ["traced", "compact"])
def test_every_operation(path, memory, operations, force):
    force(path)
    assert check_operations(operations, memory) > 1000


@pytest.mark.exhaustive
def test_every_operation_under_vmap(operations, force):
    force("vmap")
    assert check_operations(operations, "plain", traces=False) > 1000
