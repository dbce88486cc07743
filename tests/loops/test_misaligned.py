"""Tensors at odd addresses, as `from_pretrained` maps them from a file."""

import torch
from torch.utils._pytree import tree_map_only

from tests.awkward import misaligned
from tests.optimizers import Problem, assert_same, each, snapshot, trained


@each()
def test_parameters_gradients_and_inputs(make):
    problem = Problem()
    problem.x, problem.y = misaligned(problem.x), misaligned(problem.y)
    for p in problem.params:
        p.data, p.grad = misaligned(p.data), misaligned(torch.zeros_like(p))
    addresses = [p.data_ptr() for p in problem.params]
    optimizer = make(problem.params, backend="cpp")

    def closure():
        optimizer.zero_grad(set_to_none=False)
        loss = problem.loss()
        loss.backward()
        return loss

    for _ in range(4):
        optimizer.step(closure)
    assert_same(problem.weights, trained(make))
    assert addresses == [p.data_ptr() for p in problem.params]


@each()
def test_checkpoint(make):
    problem = Problem()
    first, second = make(problem.params), make(problem.params, backend="cpp")
    for _ in range(2):
        first.step(problem.loss)
    second.load_state_dict(tree_map_only(torch.Tensor, misaligned, snapshot(first)))
    for _ in range(2):
        second.step(problem.loss)
    assert_same(problem.weights, trained(make))
