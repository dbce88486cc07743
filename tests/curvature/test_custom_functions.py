"""A custom Function works if its second derivative is right, and is otherwise refused by name."""

import gc
import random
import threading
import weakref

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function
from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import checkpoint

import lrsfn
from lrsfn.curvature import Layout, SecondDerivativeError, evaluate
from tests.curvature.oracle import assert_close, dense_hessian

TYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


def function(name, forward, backward):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name, (Function,), methods)


def unary(name, value, slope):
    """y = value(x), whose backward is slope(x, gradient)."""

    def forward(ctx, x):
        ctx.save_for_backward(x)
        return value(x)

    return function(name, forward, lambda ctx, g: slope(*ctx.saved_tensors, g))


def dense(closure, *params):
    hessian = lrsfn.HessianOperator(closure, params)
    return hessian @ torch.eye(hessian.shape[0])


def assert_as_plain(custom, plain, w, tolerance=1e-10):
    wide = w.detach().double().requires_grad_()
    expected = dense_hessian(lambda: plain(wide * 1).square().sum(), [wide])
    assert_close(dense(lambda: custom(w * 1).square().sum(), w), expected, tolerance)


def assert_refused(custom, w, message):
    before = w.clone()
    with pytest.raises(SecondDerivativeError, match=message):
        dense(lambda: custom(w * 1).square().sum(), w)
    assert torch.equal(w, before) and w.grad is None


@pytest.fixture
def w():
    return torch.randn(6, requires_grad=True)


def only(dtype, operation):
    def checked(x):
        assert x.dtype == dtype
        return operation(x)

    return checked


def filled(x, g):
    buffer = torch.empty_like(x)
    buffer.data.copy_(g * x.cos())
    return buffer


WRONG = {
    "Numpy": lambda x, g: g * g.new_tensor(numpy.cos(x.detach().double().numpy())),
    "NumpyThatRaises": lambda x, g: g * torch.from_numpy(numpy.cos(x.numpy())),
    "Buffers": filled,
    "PartlyDetached": lambda x, g: g * (x.cos() + x.detach().cos()) / 2,
    "DetachedGradient": lambda x, g: g.detach() * x.cos(),
    "Clipping": lambda x, g: g.clamp(-1, 1) * x.cos(),
    "SineCheckpoint": lambda x, g: g * x.detach().cos(),
}


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", WRONG)
def test_wrong_in_the_only_type_that_it_takes(name, dtype):
    w = torch.randn(40, dtype=dtype, requires_grad=True)
    assert_refused(unary(name, only(dtype, torch.sin), WRONG[name]).apply, w, name)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("scale", [0.0, 0.01, 1.0, 30.0])
def test_right_in_the_only_type_that_it_takes(scale, dtype):
    w = (scale * torch.randn(40)).to(dtype).requires_grad_()
    tanh = unary(
        "CheckpointFunction", only(dtype, torch.tanh), lambda x, g: g * (1 - x.tanh() ** 2)
    )
    assert_as_plain(tanh.apply, torch.tanh, w, 30 * torch.finfo(dtype).eps)


def test_the_remedy_for_numpy_works():
    w = torch.tensor([1.0, 2.0], requires_grad=True)
    quartic = unary(
        "Quartic", lambda x: x**4, lambda x, g: g * torch.from_numpy(4 * x.detach().numpy() ** 3)
    )

    def closure():
        return (quartic.apply(w) + w**2).sum()

    with pytest.raises(SecondDerivativeError, match="Quartic.*finite_differences"):
        dense(closure, w)
    assert_close(dense(lrsfn.finite_differences(closure), w), torch.tensor([14.0, 50]).diag(), 1e-8)


@pytest.mark.parametrize("start", [0.0, 1.0])
def test_a_hidden_term_that_vanishes_at_the_start(start):
    quartic = unary("Flat", lambda x: (x - start) ** 4, lambda x, g: 4 * g * (x - start).data ** 3)
    assert_refused(quartic.apply, torch.full((3,), start, requires_grad=True), "Flat")


@pytest.mark.parametrize("dtype", TYPES[:3])
def test_a_pole_at_the_origin_is_not_taken_for_saturation(dtype):
    force = unary("Repulsion", lambda r: r**-12, lambda r, g: -12 * g / r * r.detach() ** -12)
    assert_refused(force.apply, (1 + torch.rand(9)).to(dtype).requires_grad_(), "Repulsion")


def test_float64_does_not_vouch_for_another_formula():
    def slope(x, g):
        return filled(x, g) if x.dtype == torch.bfloat16 else g * x.cos()

    w = torch.randn(9, dtype=torch.bfloat16, requires_grad=True)
    assert_refused(unary("Fused", torch.sin, slope).apply, w, "Fused")


def test_float64_settles_what_half_precision_cannot():
    """Any step that bfloat16 can take crosses some of these kinks."""
    w, x = torch.randn(16).bfloat16().requires_grad_(), torch.randn(300, 16).bfloat16()

    def value(w):
        return (x.to(w) @ w).relu().sum()

    hinge = unary("Hinge", value, lambda w, g: g * (x.to(w) @ w > 0).to(w) @ x.to(w))
    assert_as_plain(hinge.apply, value, w, 0.03)
    assert dense(lambda: hinge.apply(w).square(), w).any()


def cholesky_slope(a, g):
    return torch.autograd.grad(torch.linalg.cholesky(a), a, g, create_graph=True)[0]


def gram(x):
    return x.view(2, 3) @ x.view(2, 3).T + torch.eye(2)


Cosine = unary("Cosine", torch.cos, lambda x, g: -g * g.new_tensor(x.sin().tolist()))
RIGHT = {
    "single precision inside": (torch.sin, lambda x, g: g * x.float().cos(), torch.positive, 1e-6),
    "bfloat16 inside": (torch.sin, lambda x, g: g * x.bfloat16().cos(), torch.positive, 0.02),
    "a kernel for each derivative": (torch.sin, lambda x, g: g * Cosine.apply(x), torch.abs, 1e-12),
    "flat at the point": (lambda x: x**4 + 1, lambda x, g: 4 * g * x**3, F.relu, 1e-12),
    "large arguments": (torch.sin, lambda x, g: g * x.cos(), lambda x: x + 1e4, 1e-10),
    "near a singularity": (torch.log, lambda x, g: g / x, lambda x: 1e-9 * x.exp(), 1e-10),
    "symmetric": (torch.linalg.cholesky, torch.enable_grad()(cholesky_slope), gram, 1e-10),
    "complex": (lambda z: z.abs() ** 2, lambda z, g: 2 * g * z, torch.fft.rfft, 1e-10),
    "masked": (
        torch.exp,
        lambda x, g: g * x.exp(),
        lambda x: F.pad(x, (1, 0), value=-torch.inf),
        1e-10,
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_right(name, w):
    value, slope, before, tolerance = RIGHT[name]
    custom = unary("Right", value, slope).apply
    assert_as_plain(lambda x: custom(before(x)), lambda x: value(before(x)), w, tolerance)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("margin", [5, 10, 17, 36, 60, 300, 800])
def test_a_saturated_function_is_not_refused(margin, dtype):
    loss = unary(
        "CrossEntropy",
        lambda x: -x.log_softmax(1).diagonal().sum(),
        lambda x, g: g * (x.softmax(1) - torch.eye(3, dtype=x.dtype)),
    )
    w = (margin * torch.eye(3) + torch.rand(3, 3)).to(dtype).requires_grad_()
    wide = w.detach().double().requires_grad_()
    expected = dense_hessian(lambda: F.cross_entropy(wide, torch.arange(3)) * 3, [wide])
    assert (dense(lambda: loss.apply(w), w) - expected).norm() < 5 * torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", TYPES[:3])
def test_surrogate_gradients_keep_working(dtype):
    w = torch.randn(50, dtype=dtype, requires_grad=True)
    rounded = unary("StraightThrough", torch.round, lambda x, g: g)
    sign = unary("Sign", torch.sign, lambda x, g: g * (x.abs() <= 1))
    reverse = unary("Reversal", lambda x: x.view_as(x), lambda x, g: -0.5 * g)
    for layer, slopes in (rounded, 1), (sign, w.abs() <= 1), (reverse, 0.25):
        found = dense(lambda layer=layer: layer.apply(w).square().sum(), w)
        assert torch.equal(found.double(), 2 * torch.eye(50) * slopes)


def test_a_loss_may_ignore_its_constant_gradient(w):
    loss = unary("Loss", lambda x: x.sin().sum(), lambda x, g: x.cos())
    assert_close(dense(lambda: loss.apply(w), w), -w.sin().diag(), 1e-12)
    assert_refused(loss.apply, w, "Loss")


class Power(Function):
    """Hides its slope, which is harmless for a power of 1."""

    @staticmethod
    def forward(ctx, x, power=1):
        ctx.slope = power * x ** (power - 1)
        return x**power

    @staticmethod
    def backward(ctx, g):
        return g * ctx.slope, None


def test_the_verdict_follows_the_arguments(w):
    assert_as_plain(lambda x: Power.apply(x, 1), torch.positive, w)
    assert_refused(lambda x: Power.apply(Power.apply(x, 1), 3), w, "Power")
    layout = Layout([w])
    for _ in range(4):
        evaluate(lambda: Power.apply(w, 1).sum(), layout, curvature=True)
    with pytest.raises(SecondDerivativeError, match="Power"):
        evaluate(lambda: Power.apply(w, 3).sum(), layout, curvature=True)
    assert_close(
        evaluate(lambda: Power.apply(w, 1).sum(), layout, curvature=True).gradient, torch.ones(6), 0
    )


def test_a_fault_that_appears_as_the_weights_move():
    huber = unary("Huber", lambda x: F.huber_loss(x, 0 * x), lambda x, g: g * x.data.clamp(-1, 1))
    w = torch.tensor([5.0], requires_grad=True)
    layout = Layout([w])
    evaluate(lambda: huber.apply(w), layout, curvature=True)
    w.data.fill_(0.5)
    with pytest.raises(SecondDerivativeError, match="Huber"):
        evaluate(lambda: huber.apply(w), layout, curvature=True)


def test_checks_become_rare_under_a_schedule(w):
    calls = []

    def forward(ctx, x, scale):
        calls.append(scale)
        ctx.scale = scale
        return x.clone()

    reverse = function("Reversal", forward, lambda ctx, g: (-ctx.scale * g, None))
    layout = Layout([w])
    for step in range(1, 32):
        evaluate(lambda step=step: reverse.apply(w, step).sum(), layout, curvature=True)
    assert [step for step in range(9, 32) if calls.count(step) > 1] == [16]


@pytest.mark.skipif(torch.__version__ < "2.14", reason="older versions refuse keywords themselves")
def test_keyword_arguments(w):
    assert_as_plain(lambda x: Power.apply(x=x, power=1), torch.positive, w)
    assert_refused(lambda x: Power.apply(x, power=3), w, "Power")


@pytest.mark.parametrize("hide", [False, True])
def test_setup_context_with_keywords_and_under_vmap(hide, w):
    class Scaled(Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(x, scale=1.0):
            return (scale * x).sin()

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(inputs[0])
            ctx.scale = inputs[1]

        @staticmethod
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            return g * ctx.scale * (ctx.scale * (x.detach() if hide else x)).cos(), None

    def layer(x):
        return Scaled.apply(x, scale=2.0)

    for custom in layer, torch.vmap(layer), lambda x: checkpoint(layer, x, use_reentrant=False):
        if hide:
            assert_refused(custom, w, "Scaled")
        else:
            assert_as_plain(custom, lambda x: (2 * x).sin(), w)


def test_classes_made_inside_the_closure_are_checked_and_freed(w):
    made = weakref.WeakSet()

    def layer(x, slope=lambda x, g: g * x.cos()):
        made.add(custom := unary("Fresh", torch.sin, slope))
        return custom.apply(x)

    optimizer = lrsfn.LRSFN([w], rank=2)
    for _ in range(3):
        optimizer.step(lambda: layer(w).sum())
        gc.collect()
    assert optimizer.last_step.status == "ok" and len(made) <= 1
    assert_refused(lambda x: layer(x, WRONG["Numpy"]), w, "Fresh")
    assert "__init__" not in vars(BackwardCFunction)


def test_an_empty_input(w):
    sine = unary("Sine", torch.sin, lambda x, g: g * x.cos())
    assert_as_plain(lambda x: x + sine.apply(x[:0]).sum(), torch.positive, w)


def test_a_call_outside_the_closure_is_refused_only_if_it_matters(w):
    other = torch.randn(6, requires_grad=True)
    outside = Power.apply(other, 3)
    assert_as_plain(lambda x: x * outside * Power.apply(other, 3), lambda x: x * other**6, w)
    with pytest.raises(SecondDerivativeError, match="Power was applied outside"):
        dense(lambda: outside.sum(), other)


def test_in_place_on_a_view(w):
    def forward(ctx, x, hide):
        ctx.mark_dirty(x)
        ctx.save_for_backward(x.exp_())
        ctx.hide = hide
        return x

    def backward(ctx, g):
        (y,) = ctx.saved_tensors
        return g * (y.detach() if ctx.hide else y), None

    exp = function("InPlace", forward, backward)
    assert_as_plain(lambda x: exp.apply(x[:4], False), lambda x: x[:4].exp(), w)
    assert_refused(lambda x: exp.apply(x[:4], True), w, "InPlace")


class Recomputed(Function):
    """Reaches its parameters through a module."""

    @staticmethod
    def forward(ctx, module, graph, x, *params):
        ctx.module, ctx.graph = module, graph
        ctx.save_for_backward(x, *params)
        return module(x)

    @staticmethod
    @torch.enable_grad()
    def backward(ctx, g):
        sources = ctx.saved_tensors
        y = ctx.module(sources[0])
        return None, None, *torch.autograd.grad(y, sources, g, create_graph=ctx.graph)


@pytest.mark.parametrize("dtype, tolerance", [(torch.float64, 1e-12), (torch.float32, 1e-5)])
def test_parameters_reached_through_a_module(dtype, tolerance):
    module = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).to(dtype)
    params = [torch.randn(5, 3, dtype=dtype, requires_grad=True), *module.parameters()]
    weights, expected = (
        [p.clone() for p in params],
        dense(lambda: module(params[0]).prod(), *params),
    )
    found = dense(lambda: Recomputed.apply(module, True, *params).prod(), *params)
    assert_close(found, expected.double(), tolerance)
    with pytest.raises(SecondDerivativeError, match="Recomputed disagrees"):
        dense(lambda: Recomputed.apply(module, False, *params).prod(), *params)
    with pytest.raises(SecondDerivativeError, match="Recomputed reads a parameter"):
        dense(lambda: Recomputed.apply(module, True, params[0]).prod(), *params)
    assert all(map(torch.equal, params, weights))


def test_an_input_that_is_also_read_through_its_data():
    w = torch.randn(6, dtype=torch.float32, requires_grad=True)
    sine = unary("Aliased", torch.sin, lambda x, g: g * w.data.cos())
    with pytest.raises(SecondDerivativeError, match="Aliased"):
        dense(lambda: sine.apply(w).sum(), w)


def test_a_captured_parameter_is_refused_and_a_detached_one_is_not(w):
    def scaled(by):
        return unary("Captures", lambda x: x * by, lambda x, g: g * by).apply

    for by in (lambda: w), w.exp:
        assert_refused(lambda x, by=by: scaled(by())(x), w, "Captures reads a parameter")
    assert_as_plain(scaled(w.detach()), lambda x: x * w.detach(), w)


@pytest.mark.parametrize("namespace", ["onnx_x", "prims_of_mine"])
def test_an_operator_in_any_namespace(namespace, w):
    @torch.library.custom_op(f"{namespace}::sine", mutates_args=())
    def sine(x: list[torch.Tensor], hide: bool) -> torch.Tensor:
        return x[0].sin()

    def remember(ctx, inputs, output):
        ctx.x = inputs[0][0].detach() if inputs[1] else inputs[0][0]

    sine.register_autograd(lambda ctx, g: ([g * ctx.x.cos()], None), setup_context=remember)
    assert_as_plain(lambda x: sine([x], False), torch.sin, w)
    assert_refused(lambda x: sine([x], True), w, f"{namespace}_sine")


def test_torchs_own_functions_are_checked_too(w):
    assert_refused(lambda x: nn.CrossMapLRN2d(3)(x.view(1, 6, 1, 1)), w, "CrossMapLRN2d")
    assert_refused(lambda x: torch.distributions.Dirichlet(x.exp()).rsample(), w, "Dirichlet")


def test_the_check_leaves_no_trace(monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)

    def run(curvature):
        torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
        w, captured = torch.randn(6, requires_grad=True), torch.zeros(())
        generator, norm = torch.Generator().manual_seed(0), nn.BatchNorm1d(1, affine=False)
        norm.calls, other = 0, numpy.random.default_rng(0)

        def forward(ctx, x, mean, norm, other):
            norm(x[:, None].double()), captured.add_(1), mean.lerp_(x.mean(), 0.1)
            norm.calls += 1
            ctx.noise = torch.rand(6, generator=generator) + torch.rand(6)
            ctx.noise += random.random() + numpy.random.rand() + other.random()
            return x * ctx.noise

        noisy = function("Noisy", forward, lambda ctx, g: (g * ctx.noise, None, None, None))
        mean, layout = torch.zeros(()), Layout([w])
        evaluate(lambda: noisy.apply(w, mean, norm, other).sum(), layout, curvature=curvature)
        draws = torch.rand(()), torch.rand((), generator=generator), random.random()
        return (
            *draws,
            numpy.random.rand(),
            other.random(),
            mean,
            captured,
            norm.calls,
            norm.running_var,
        )

    assert run(True) == run(False)


def test_noise_that_cannot_be_replayed_is_named(w):
    generator = numpy.random.default_rng(0)
    noisy = unary("Noisy", torch.clone, lambda x, g: g * generator.random())
    assert_refused(noisy.apply, w, "Noisy gives another gradient.*from torch")


@pytest.mark.filterwarnings("ignore:a step was skipped")
def test_a_bad_batch_is_no_fault_of_the_function(w):
    sine = unary("Sine", torch.sin, lambda x, g: g * x.cos())
    optimizer = lrsfn.LRSFN([w], rank=2)
    optimizer.step(lambda: sine.apply(w * torch.nan).sum())
    assert optimizer.last_step.status != "ok"
    optimizer.step(lambda: sine.apply(w).sum())
    assert optimizer.last_step.status == "ok"
