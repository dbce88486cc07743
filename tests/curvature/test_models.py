"""Features of real models that break Hessian products: each works, or is refused by name."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

import lrsfn
from lrsfn.curvature import Layout, Replay, evaluate
from tests.curvature.oracle import assert_close, assert_matches, dense_hessian, hessian_of, kinds


def network(*middle):
    return nn.Sequential(nn.Linear(4, 5), *middle, nn.Tanh(), nn.Linear(5, 2))


def loss_of(model, *shape):
    x = torch.randn(*shape or (3, 4))
    return lambda: model(x).sub(1).square().mean()


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def test_fused_attention(check):
    layer = nn.TransformerEncoderLayer(4, 2, 6, 0.0, "gelu", batch_first=True)
    check(loss_of(layer, 2, 3, 4), layer.parameters())
    assert torch.backends.cuda.flash_sdp_enabled()


def test_cudnn_is_off_only_inside_recurrent_calls(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    rnn, x, seen = nn.RNN(2, 3), torch.randn(2, 1, 2), {}

    def flags(place):
        cudnn = torch.backends.cudnn
        seen[place] = cudnn.enabled, cudnn.deterministic

    def closure():
        with torch.autograd.graph.saved_tensors_hooks(lambda t: flags("inside") or t, lambda t: t):
            y = rnn(x)[0]
        flags("outside")
        return y.square().sum()

    hessian_of(closure, list(rnn.parameters()))
    assert seen == {"inside": (False, True), "outside": (True, True)}


def test_compiled_model_is_eager_only_for_curvature(check):
    model, runs = network(nn.BatchNorm1d(5)), []

    def backend(graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        return lambda *arguments: runs.append(1) or compiled(*arguments)

    compiled, x = torch.compile(model, backend=backend), torch.randn(3, 4)
    params = list(model.parameters())

    def closure():
        return compiled(x).cos().sum()

    check(closure, params, dense_hessian(lambda: model(x).cos().sum(), params))
    assert not runs
    replay = Replay()
    evaluate(closure, Layout(params))
    state = copy.deepcopy(model.state_dict())
    with replay.again():
        evaluate(closure, Layout(params))
    assert len(runs) == 2
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_dropout_keeps_one_mask(check):
    model = network(nn.Dropout())
    loss, replay, calls = loss_of(model), Replay(), []

    def closure():
        calls.append(1)
        with replay.again():
            return loss()

    operator = check(closure, model.parameters())
    calls.clear()
    operator.multiply(*torch.ones(2, 3, operator.size))
    assert not calls


def test_replay_repeats_random_numbers_and_holds_statistics():
    model = network(nn.BatchNorm1d(5), nn.Dropout())
    closure, replay = loss_of(model), Replay()
    first = closure()
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    for _ in range(2):
        with replay.again():
            assert closure() == first
            torch.rand(3)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)
    first.backward()
    assert closure() != first
    assert model[1].num_batches_tracked == 2


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("affine", [True, False])
def test_batch_norm(training, affine, check):
    norm = nn.BatchNorm2d(3, affine=affine)
    model = nn.Sequential(nn.Conv2d(2, 3, 2), norm, nn.Tanh(), nn.Conv2d(3, 2, 2))
    closure = loss_of(model, 2, 2, 4, 4)
    closure()
    model.train(training)
    check(closure, model.parameters())


def test_checkpointing_works_and_moves_statistics_once(every_path):
    attention = Apply(lambda h: F.scaled_dot_product_attention(*[h[None, None]] * 3)[0, 0])
    model, x = network(nn.BatchNorm1d(5), attention), torch.randn(3, 4)
    params = list(model.parameters())
    expected = dense_hessian(lambda: model(x).cos().sum(), params)
    for _ in every_path():
        before = int(model[1].num_batches_tracked)
        operator = hessian_of(lambda: checkpoint(model, x, use_reentrant=False).cos().sum(), params)
        assert_matches(operator, expected)
        assert model[1].num_batches_tracked == before + 1


@pytest.mark.parametrize("calls_backward", [False, True])
def test_reentrant_checkpointing_is_refused(calls_backward):
    model, x = network(), torch.randn(3, 4)

    def closure():
        loss = checkpoint(model[1:], model[0](x), use_reentrant=True).sum()
        return loss.backward() if calls_backward else loss

    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        hessian_of(closure, list(model.parameters()))


class Once(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    @once_differentiable
    def backward(ctx, slope):
        return slope * ctx.saved_tensors[0].cos()


class KeepsIntermediate(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.cosine = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, slope):
        return slope * ctx.cosine


class KinkedCube(Function):
    @staticmethod
    def forward(x, power):
        return x.relu() ** power + x.abs()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.power = inputs[1]

    @staticmethod
    def backward(ctx, slope):
        (x,) = ctx.saved_tensors
        return slope * (ctx.power * x.relu() ** (ctx.power - 1) + x.sign()), None


class OutsideTorch(Function):
    """Doubles, in NumPy, where neither a trace nor vmap can follow."""

    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(2 * x.detach().numpy())

    @staticmethod
    def backward(ctx, slope):
        return OutsideTorch.apply(slope)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "function, message",
    [(Once, "Once is marked once_differentiable"), (KeepsIntermediate, "of KeepsIntermediate")],
)
def test_function_without_a_right_second_derivative_is_named(function, message, dtype):
    model, x = network(Apply(function.apply)).to(dtype), torch.randn(3, 4, dtype=dtype)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"{message}.*finite_differences"):
            hessian_of(lambda: model(x).square().sum(), list(model.parameters()))


def test_custom_operator_is_checked_too():
    @torch.library.custom_op("lrsfn_tests::sine", mutates_args=(), schema="(Tensor x) -> Tensor")
    def sine(x):
        return x.sin()

    def remember(ctx, inputs, output):
        ctx.cosine = inputs[0].cos()

    sine.register_autograd(lambda ctx, slope: slope * ctx.cosine, setup_context=remember)
    model = network(Apply(sine))
    with pytest.raises(RuntimeError, match="lrsfn_tests_sine"):
        hessian_of(loss_of(model), list(model.parameters()))


@pytest.mark.parametrize("function", [lambda h: KinkedCube.apply(h, 3), OutsideTorch.apply])
def test_sound_function_takes_plain_autograd(function, check):
    model = network(Apply(function))
    operator = check(loss_of(model), model.parameters(), traced=False)
    assert "custom Function" in operator.paths[0].reason


def test_finite_differences_serve_what_is_refused():
    model = network(Apply(KeepsIntermediate.apply), nn.BatchNorm1d(5), nn.Dropout(0.2))
    closure, params, replay = loss_of(model, 6, 4), list(model.parameters()), Replay()
    model[1] = Apply(torch.sin)
    with replay.again():
        expected = dense_hessian(closure, params)
    model[1], weights = Apply(KeepsIntermediate.apply), [p.clone() for p in params]
    operator = hessian_of(lrsfn.finite_differences(closure), params)
    assert_matches(operator, expected, 1e-7)
    assert all(map(torch.equal, params, weights))
    assert model[2].num_batches_tracked == 1


@pytest.mark.parametrize("dim", [0, 1])
def test_weight_norm(dim, check):
    layer, x = weight_norm(nn.Linear(4, 3), dim=dim), torch.randn(3, 4)
    g, v = layer.parametrizations.weight.original0, layer.parametrizations.weight.original1
    params = [g, v, layer.bias]

    def plain():
        return F.linear(x, g * F.normalize(v, dim=1 - dim), layer.bias).cos().sum()

    check(lambda: layer(x).cos().sum(), params, dense_hessian(plain, params))


def test_rounding_noise_is_not_taken_for_asymmetry(every_path):
    w = torch.randn(30, requires_grad=True)
    for _ in every_path():
        hessian = lrsfn.HessianOperator(lambda: (3 * w).softmax(0).sum() * 7.7, [w])
        assert lrsfn.randomized_eigh(hessian, 5).eigenvalues.abs().max() < 1e-13


@pytest.mark.parametrize("name", ["ctc_loss", "embedding_bag"])
def test_operation_without_a_second_derivative_is_named(name, every_path):
    w, tokens = torch.randn(5, 3, requires_grad=True), torch.tensor([[1, 2]])

    def closure():
        if name == "ctc_loss":
            return F.ctc_loss(w[:, None].log_softmax(2), tokens, [5], [2])
        return F.embedding_bag(tokens, w).square().sum()

    for _ in every_path():
        with pytest.raises(RuntimeError, match=f"{name}.*finite_differences"):
            lrsfn.HessianOperator(closure, [w]) @ torch.ones(15, 2)
    found = lrsfn.HessianOperator(lrsfn.finite_differences(closure), [w]) @ torch.eye(15)
    assert found.norm() > 0.1
    assert_close(found, found.T, 1e-7)


@pytest.mark.parametrize("place", ["parameter", "activation", "module"])
def test_gradient_hook_stays_out_of_the_curvature(place, check):
    model = network()
    closure, params = loss_of(model), list(model.parameters())
    expected, layout = dense_hessian(closure, params), Layout(params)
    plain = evaluate(closure, layout).gradient
    if place == "parameter":
        params[0].register_hook(lambda slope: 3 * slope)
    elif place == "activation":
        model[0].register_forward_hook(lambda _, x, y: y.register_hook(lambda g: 3 * g) and None)
    else:
        model[1].register_full_backward_hook(lambda _, slopes, __: (3 * slopes[0],))
    check(closure, params, expected)
    assert_close(evaluate(closure, layout, curvature=True).gradient[:20], 3 * plain[:20], 1e-12)


def test_unusual_parameters(check):
    unused, frozen, empty = torch.randn(3), torch.randn(4, 4), torch.randn(0, 4)
    strided, scalar = torch.randn(4, 8)[:, ::2].T, torch.tensor(0.7)
    kernel = torch.randn(2, 2, 2, 2).contiguous(memory_format=torch.channels_last)
    params = [unused, empty, strided, scalar, kernel]
    params, x = [frozen, *[p.requires_grad_() for p in params]], torch.randn(2, 4)

    def closure():
        h = (x @ frozen @ strided).tanh() * scalar
        return F.conv2d(h.view(1, 2, 2, 2), kernel).cos().sum() + F.linear(h, empty).sum()

    check(closure, params)


def test_product_that_is_its_direction(check):
    a, b = torch.randn(4, requires_grad=True), torch.randn(4, requires_grad=True)
    ones = torch.ones(4)
    check(lambda: (a * b) @ ones + (a + b).square().sum(), [a, b])
    check(lambda: a @ b, [a, b])


def test_sparse_gradient(every_path):
    table, tokens = nn.Embedding(6, 3, sparse=True), torch.tensor([1, 4, 1])
    params = [table.weight]
    expected = dense_hessian(lambda: table.weight[tokens].prod(1).square().sum(), params)
    for _ in every_path():
        assert_matches(hessian_of(lambda: table(tokens).prod(1).square().sum(), params), expected)


def test_loss_with_no_curvature(check):
    layer, x = nn.Linear(3, 2), torch.randn(4, 3)
    check(lambda: layer(x).sum(), layer.parameters(), torch.zeros(8, 8))


def test_complex_intermediates_take_plain_autograd(check):
    w = torch.randn(6, requires_grad=True)
    check(lambda: torch.fft.rfft(w).abs().pow(3).sum(), [w], traced=False)


def test_derivative_with_a_nonlinear_step_takes_plain_autograd(check):
    w = torch.randn(3, 3, requires_grad=True)
    operator = check(lambda: w.matrix_exp().sin().sum(), [w], traced=False)
    assert "matrix_exp" in operator.paths[0].reason


def test_fused_dropout(check):
    w, replay = torch.randn(9, requires_grad=True), Replay()

    def closure():
        with replay.again():
            return torch.native_dropout(w.sin(), 0.3, True)[0].sum().square()

    check(closure, [w])


def test_mask_stops_an_infinite_curvature(check):
    w = torch.tensor([-1.0, 2.0, 3.0], requires_grad=True)
    check(lambda: w.relu().sqrt().sum(), [w], torch.diag(-0.25 * w.detach() ** -1.5).nan_to_num())


@pytest.mark.filterwarnings("ignore:a step was skipped")
def test_nan_curvature_leaves_weights_finite(every_path):
    for _ in every_path():
        for damping, status in ((1.0, "non-finite curvature"), ("auto", "ok")):
            w = torch.zeros(50, requires_grad=True)
            optimizer = lrsfn.LRSFN([w], rank=3, damping=damping)
            optimizer.step(lambda w=w: w.abs().pow(1.5).sum() + w.norm() + (w - 1).square().sum())
            assert w.isfinite().all()
            assert optimizer.last_step.status == status


@pytest.mark.parametrize("how", ["autocast", "bfloat16", "mixed"])
def test_reduced_precision(how, every_path):
    model = nn.Sequential(nn.Conv2d(2, 6, 2), nn.Tanh(), nn.Flatten(), nn.Linear(12, 5)).bfloat16()
    x = torch.randn(1, 2, 2, 3).bfloat16()
    exact = copy.deepcopy(model).double()
    expected = dense_hessian(lambda: exact(x.double()).cos().sum(), list(exact.parameters()))
    if how != "bfloat16":
        (model if how == "autocast" else model[3]).float()

    def closure():
        with torch.autocast("cpu", enabled=how != "bfloat16"):
            return model(x).float().cos().sum()

    for name in every_path():
        operator = hessian_of(closure, list(model.parameters()))
        assert operator.dtype == torch.float32
        assert ("compact" in kinds(operator)) == (name == "compact")
        assert_matches(operator, expected, 0.03)
