"""Awkward models through each optimizer: the steps of a plain twin, or a refusal."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

import lrsfn
from tests.optimizers import BY_NAME, DEFAULTS, VARIANTS, Problem, assert_same, each, flat, trained


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


class OnceDifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    @once_differentiable
    def backward(ctx, slope):
        return slope * ctx.saved_tensors[0].cos()


def gains(h):
    return 1 + h[:, :1].square()


TWINS = {
    "fused attention": (
        lambda h: F.scaled_dot_product_attention(*[h[None, None]] * 3, scale=1.0)[0, 0],
        lambda h: (h @ h.T).softmax(1) @ h,
    ),
    "checkpointing": (lambda h: checkpoint(torch.sin, h, use_reentrant=False), torch.sin),
    "weight norm": (
        lambda h: torch._weight_norm(h, gains(h), 0),
        lambda h: h * gains(h) / h.norm(dim=1, keepdim=True),
    ),
    "compiled": (torch.compile(lambda h: h.sin(), backend="aot_eager"), torch.sin),
}


@each(DEFAULTS)
@pytest.mark.parametrize("feature", TWINS)
def test_steps_equal_a_plain_twin(make, feature):
    awkward, plain = (trained(make, 4, Problem(Apply(layer))) for layer in TWINS[feature])
    assert_same(awkward, plain)


@each()
def test_a_step_has_one_dropout_mask_and_moves_statistics_once(make):
    problem = Problem(nn.BatchNorm1d(6), nn.Dropout())
    optimizer, masks = make(problem.params), []
    problem.model[2].register_forward_hook(lambda module, x, y: masks.append(y == 0))
    for step in range(1, 5):
        masks.clear()
        torch.manual_seed(step)
        expected = 0.9 * problem.model[1].running_mean + 0.1 * problem.model[0](problem.x).mean(0)
        optimizer.step(problem.loss)
        assert all(torch.equal(mask, masks[0]) for mask in masks)
        assert problem.model[1].num_batches_tracked == step
        assert_same(problem.model[1].running_mean, expected)


@each([variant for variant in DEFAULTS if not variant.searches])
def test_a_gradient_hook_stays_out_of_the_curvature(make):
    hooked, plain = Problem(), Problem()
    hooked.params[0].register_hook(lambda slope: 3 * slope)
    make(hooked.params).step(hooked.loss)
    make(plain.params).step(lambda: (plain.loss().backward(), plain.params[0].grad.mul_(3)))
    assert_same(hooked.weights, plain.weights)


@each(VARIANTS)
def test_unused_frozen_tied_sparse_empty_and_strided_parameters(make):
    def run(awkward):
        torch.manual_seed(0)
        table, tied, unused, frozen = (torch.randn(4, 4, dtype=torch.float64) for _ in range(4))
        tied = tied.T.contiguous().T if awkward else tied
        params = [p.requires_grad_() for p in (table, tied, unused)]
        extras = [frozen, torch.empty(0, 3, dtype=torch.float64, requires_grad=True)]
        optimizer = make(params + extras * awkward)

        def closure():
            optimizer.zero_grad()
            rows = F.embedding(torch.tensor([0, 2, 2]), table, sparse=awkward)
            loss = ((rows @ tied / 4).tanh() @ tied - frozen[0]).square().mean()
            loss.backward()

        for _ in range(4):
            optimizer.step(closure)
            assert optimizer.last_step.status == "ok"
        return flat([*params, frozen])

    assert_same(run(True), run(False))


@each(DEFAULTS)
def test_a_loss_with_no_curvature_falls(make):
    weights = torch.ones(4, 4, requires_grad=True)
    make([weights]).step(weights.sum)
    assert weights.isfinite().all() and weights.sum() < 16


@each(DEFAULTS)
@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda h: checkpoint(torch.sin, h, use_reentrant=True), "use_reentrant=False"),
        (OnceDifferentiable.apply, "OnceDifferentiable.*finite_differences"),
        (lambda h: F.embedding_bag(torch.arange(12)[:, None], h), "embedding_bag.*finite_diff"),
    ],
)
def test_refused_on_the_first_step(make, layer, message):
    problem = Problem(Apply(layer))
    optimizer = make(problem.params)
    with pytest.raises(RuntimeError, match=message):
        optimizer.step(problem.backward_closure(optimizer))
    assert torch.equal(problem.weights, Problem().weights)


@each(DEFAULTS)
def test_finite_differences_serve_a_refused_model(make):
    problem = Problem(Apply(OnceDifferentiable.apply))
    make(problem.params).step(lrsfn.finite_differences(problem.loss))
    assert_same(problem.weights, trained(make, 1, Problem(Apply(torch.sin))), 1e-6)


@each([BY_NAME["LRSFN"], BY_NAME["AdamLRSFN"], BY_NAME["FullBatchLRSFN"]])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("calls_backward", [False, True])
def test_checkpointed_recurrence(make, kind, calls_backward):
    def run(call):
        torch.manual_seed(0)
        layer, x = kind(3, 4), torch.randn(5, 2, 3)  # oneDNN's LSTM takes only float32
        optimizer = make(layer.parameters())

        def closure():
            optimizer.zero_grad()
            loss = call(layer, x)[0].sub(0.5).square().mean()
            return loss.backward() if calls_backward else loss

        for _ in range(2):
            optimizer.step(closure)
        return flat(layer.parameters())

    checkpointed = run(lambda layer, x: checkpoint(layer, x, use_reentrant=False))
    assert_same(checkpointed, run(lambda layer, x: layer(x)), 1e-5)


@each([BY_NAME["LRSFN"], BY_NAME["AdamLRSFN"], BY_NAME["FullBatchLRSFN"]])
@pytest.mark.parametrize("around", ["step", "loop"])
def test_torch_compile_around_a_step(make, around):
    problem = Problem()
    optimizer = make(problem.params)
    function = optimizer.step if around == "step" else lambda loss: optimizer.step(loss) * 2
    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager")
    for closure in (problem.loss, problem.backward_closure(optimizer)) * 2:
        compiled(closure)
    assert_same(problem.weights, trained(make))


def test_torch_compile_around_a_recording_is_refused():
    problem = Problem()
    optimizer = lrsfn.LRSFN(problem.params)

    @torch.compile(backend="aot_eager")
    def train():
        with optimizer.record():
            problem.loss().backward()

    with pytest.raises(RuntimeError, match="compile the model instead"):
        train()
