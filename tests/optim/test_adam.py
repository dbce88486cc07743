import copy

import pytest
import torch
from torch import nn

import lrsfn
from lrsfn.curvature import DenseOperator, Layout
from lrsfn.linalg.layerwise import LayerwisePreconditioner
from lrsfn_kernels.backends.interface import Moments, arithmetic_dtype
from tests.matrices import F64, orthonormal_rows, relative_error


def test_rank_zero_is_adamw():
    ours = nn.Sequential(nn.Linear(9, 7), nn.Tanh(), nn.Linear(7, 2)).double()
    theirs, x = copy.deepcopy(ours), torch.randn(5, 9, dtype=F64)
    optimizer, adamw = (
        lrsfn.AdamLRSFN(ours.parameters(), rank=0),
        torch.optim.AdamW(theirs.parameters()),
    )
    for _ in range(5):
        optimizer.step(lambda: ours(x).square().mean())
        adamw.zero_grad()
        theirs(x).square().mean().backward()
        adamw.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    ("dtype", "error"), [(F64, 1e-9), (torch.float32, 1e-4), (torch.bfloat16, 1e-4)]
)
def test_the_kernel_is_adam_between_two_shrinks(backend, dtype, error):
    shapes, device, work = (
        [(7, 33), (5,), (0, 4), (301, 70), (1, 9)],
        backend.device,
        arithmetic_dtype(dtype),
    )
    factors = [
        (0.7 * orthonormal_rows(rank, shape[1])).to(device, dtype).contiguous() if rank else None
        for rank, shape in zip([13, 0, 0, 16, 1], shapes, strict=True)
    ]
    sizes = [torch.Size(shape).numel() for shape in shapes]

    def shrink(flat):
        pieces = zip(flat.split(sizes), shapes, factors, strict=True)
        return torch.cat(
            [
                p if f is None else (p.view(s) - p.view(s) @ f.double().T @ f.double()).flatten()
                for p, s, f in pieces
            ]
        )

    moments = Moments(
        *torch.zeros(2, sum(sizes), dtype=work, device=device),
        torch.zeros(len(sizes), device=device),
    )
    first = second = 0
    for count in (1, 2, 3):
        gradient = torch.randn(sum(sizes)).to(device, work)
        shrunk = shrink(gradient.double())
        first, second = 0.9 * first + 0.1 * shrunk, 0.99 * second + 0.01 * shrunk**2
        expected = -shrink(first / (1 - 0.9**count) / ((second / (1 - 0.99**count)).sqrt() + 1e-2))
        backend.kernels.adam(
            gradient, moments, sizes, factors, frozenset(), (0.9, 0.99), 1e-2, None
        )
        assert relative_error(gradient, expected) < error

    before, off = copy.deepcopy(moments), torch.tensor(False, device=device)
    gradient.fill_(torch.nan)
    backend.kernels.adam(gradient, moments, sizes, factors, frozenset(), (0.9, 0.99), 1e-2, off)
    assert all(map(torch.equal, before, moments))


@pytest.mark.parametrize("backend_name", ["cpp", "torch"])
def test_rank_zero_is_adamw_while_heads_take_turns_freeze_and_join(backend_name):
    def run(kind, **options):
        torch.manual_seed(0)
        body, *heads = (torch.nn.Linear(5, 5, dtype=F64) for _ in range(4))
        params = [p for layer in (body, *heads) for p in layer.parameters()]
        optimizer = kind(params[:6], lr=0.05, weight_decay=0.3, **options)
        for step, x in enumerate(torch.randn(14, 8, 5, dtype=F64)):
            if step == 5:
                optimizer.add_param_group({"params": params[6:]})
            body.requires_grad_(step < 10)

            def closure(x=x, head=heads[step % (2 if step < 5 else 3)]):
                optimizer.zero_grad()
                head(body(x).tanh()).square().mean().backward()

            optimizer.step(closure)
        return torch.cat([p.detach().flatten() for p in params])

    found = run(lrsfn.AdamLRSFN, rank=0, backend=backend_name)
    assert relative_error(found, run(torch.optim.AdamW)) < 1e-12


def test_freezing_keeps_the_other_layers_moments_and_estimates():
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 3)), torch.randn(9, 8)
    optimizer = lrsfn.AdamLRSFN(model.parameters())
    for step in range(4):
        model[0].requires_grad_(step < 3)
        optimizer.step(lambda: model(x).square().mean())
    assert optimizer.last_step.hessian_products == 2
    state = optimizer.state_dict()["lrsfn"]["direction"]
    assert state["steps"].tolist() == [4, 4]
    # One refresh alone leaves squares that sum to at most 1.
    assert state["preconditioner"]["roots"][0].square().sum() > 1.2


def test_the_estimate_finds_the_stiff_inputs_of_an_indefinite_kronecker_product():
    stiff = orthonormal_rows(2, 12)
    inputs = torch.eye(12) + 100 * stiff.T @ stiff
    hessian = DenseOperator(torch.kron(((-1.0) ** torch.arange(20, dtype=F64)).diag(), inputs))
    layout = Layout([torch.zeros(20, 12, dtype=F64)])
    kernels = lrsfn.AdamLRSFN([layout.params[0].requires_grad_()])._current_parts().weights.backend
    preconditioner = LayerwisePreconditioner(layout, kernels, seed=0)
    for _ in range(3):
        preconditioner.absorb(preconditioner.sample(hessian), 4, F64)
    shrink = torch.eye(12) - preconditioner.factors[0].T @ preconditioner.factors[0]
    assert torch.linalg.cond(shrink @ inputs @ shrink) < 3 < 100 < torch.linalg.cond(inputs)


@pytest.mark.parametrize("basis_dtype", [None, torch.bfloat16])
def test_it_beats_adamw_at_equal_steps_on_correlated_inputs(basis_dtype):
    x = torch.randn(512, 32) * torch.logspace(0, -2, 32) @ orthonormal_rows(32, 32).float()
    y = x @ torch.randn(32, 16)

    def final_loss(optimizer_type, lr, **options):
        torch.manual_seed(1)
        model = nn.Linear(32, 16)
        optimizer = optimizer_type(model.parameters(), lr, weight_decay=0, **options)

        def closure():
            optimizer.zero_grad()
            rows = torch.randint(512, (64,))
            loss = (model(x[rows]) - y[rows]).square().mean()
            loss.backward()
            return loss

        for step in range(200):
            optimizer.param_groups[0]["lr"] = lr * (1 - step / 200)
            optimizer.step(closure)
        return (model(x) - y).square().mean()

    rates = (0.03, 0.1, 0.3, 1)
    ours = min(final_loss(lrsfn.AdamLRSFN, lr, basis_dtype=basis_dtype) for lr in rates)
    assert ours < min(final_loss(torch.optim.AdamW, lr) for lr in rates) / 2


def test_only_a_refresh_builds_a_second_order_graph():
    w, building, refreshes = torch.randn(4, 8, requires_grad=True), [], []
    optimizer = lrsfn.AdamLRSFN([w], refresh_every=20)

    def closure():
        hidden = w.tanh()
        hidden.grad_fn.register_prehook(lambda _: building.append(torch.is_grad_enabled()))
        return hidden.square().sum()

    for step in range(70):
        building.clear()
        optimizer.step(closure)
        assert any(building) == bool(optimizer.last_step.hessian_products)
        refreshes += [step] * any(building)
    assert refreshes == [0, 8, 24, 44, 64]
