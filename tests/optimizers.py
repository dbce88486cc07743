"""Every exported optimizer, its main variants, and a small problem to run them on."""

import copy
import inspect
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import lrsfn
from lrsfn.optim.base import CurvatureOptimizer

# Short sketches and intervals, so that a few steps on a few weights cross several refreshes.
_SMALL = {"rank": 3, "refresh_every": 3, "max_iter": 2, "inner_steps": 3, "cg_steps": 4, "seed": 0}


@dataclass
class Variant:
    name: str
    kind: type
    options: dict

    def __call__(self, params, **options):
        return self.kind(params, **self.options | options)

    @property
    def searches(self):
        """Whether a step evaluates the loss again, and so needs a closure."""
        optimizer = self([torch.zeros(1, requires_grad=True)])
        return optimizer._part_types(optimizer.param_groups[0])[1].searches


def _variant(kind, suffix="", **options):
    parameters = inspect.signature(kind).parameters
    small = {name: value for name, value in _SMALL.items() if name in parameters}
    # An undamped Newton step would magnify rounding until no two runs could be compared.
    if "damping" in parameters and parameters["damping"].default != "auto":
        small["damping"] = 3.0
    return Variant(kind.__name__ + suffix, kind, small | options)


_EXPORTED = [getattr(lrsfn, name) for name in lrsfn.__all__]
DEFAULTS = [
    _variant(kind)
    for kind in _EXPORTED
    if isinstance(kind, type) and issubclass(kind, CurvatureOptimizer)
]
VARIANTS = [
    *DEFAULTS,
    _variant(lrsfn.LRSFN, "-paper", lr=0.2, damping=1.0, refresh_every=1, safeguard=False),
    _variant(lrsfn.LRSFN, "-momentum", lr=0.3, momentum=0.5),
    _variant(lrsfn.LRSFN, "-armijo", step_control="armijo"),
    _variant(lrsfn.LRSFN, "-trust-region", step_control="trust_region"),
    _variant(lrsfn.LRSFN, "-adaptive", rank=12, rank_tolerance=0.3),
]
# Its first step uses no curvature, which most tests expect.
WARM_START = _variant(lrsfn.LRSFN, "-warm-start", warmup_steps=2)
BY_NAME = {variant.name: variant for variant in [*VARIANTS, WARM_START]}
RECORDING = [variant for variant in VARIANTS if not variant.searches]


def each(variants=VARIANTS):
    return pytest.mark.parametrize("make", variants, ids=lambda variant: variant.name)


class Problem:
    """A regression with 44 weights and 12 samples, the same at every construction."""

    def __init__(self, *middle, dtype=torch.float64):
        generator = torch.Generator().manual_seed(1)
        with torch.random.fork_rng(devices=[]):
            self.model = nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 2))
        self.model.to(dtype)
        self.x, self.y = torch.randn(12, 6, generator=generator).to(dtype).split([4, 2], 1)
        for p in [*self.model[0].parameters(), *self.model[-1].parameters()]:
            p.data.copy_(torch.randn(p.shape, generator=generator) / 2)
        self.params = list(self.model.parameters())

    def loss(self, rows=slice(None)):
        return (self.model(self.x[rows]) - self.y[rows]).square().mean()

    def backward_closure(self, optimizer):
        def closure():
            optimizer.zero_grad()
            loss = self.loss()
            loss.backward()
            return loss

        return closure

    @property
    def weights(self):
        return flat(self.params)


def flat(params):
    return torch.cat([p.detach().reshape(-1) for p in params])


def trained(make, steps=4, problem=None, **options):
    """The weights after some steps of the plainest loop, which other loops must reproduce."""
    problem = problem or Problem()
    optimizer, start = make(problem.params, **options), problem.weights
    for _ in range(steps):
        optimizer.step(problem.loss)
    assert not torch.equal(problem.weights, start)
    return problem.weights


def assert_same(found, expected, tolerance=1e-9):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def snapshot(optimizer):
    return copy.deepcopy(optimizer.state_dict())


def assert_equal_states(found, expected):
    found, expected = tree_leaves(found), tree_leaves(expected)
    for one, other in zip(found, expected, strict=True):
        if isinstance(one, torch.Tensor | float):
            torch.testing.assert_close(one, other, rtol=0, atol=0, equal_nan=True)
        else:
            assert one == other
