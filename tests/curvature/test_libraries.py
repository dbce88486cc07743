"""Other libraries' models give the right Hessian, or a refusal whose remedy does."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lrsfn
from lrsfn.curvature import SecondDerivativeError
from tests.curvature.oracle import Products, assert_close, dense_hessian


def dense(closure, params):
    hessian = lrsfn.HessianOperator(closure, params)
    return hessian @ torch.eye(hessian.shape[0])


class Field(nn.Linear):
    def forward(self, t, y):
        return super().forward(y).tanh()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_the_adjoint_method(dtype):
    torchdiffeq = pytest.importorskip("torchdiffeq")
    field, start = Field(2, 2, dtype=dtype), torch.randn(3, 2, dtype=dtype)
    params, times = list(field.parameters()), torch.linspace(0, 1, 4, dtype=dtype)

    def loss(solve):
        return lambda: solve(field, start, times, method="rk4")[-1].square().sum()

    with pytest.raises(SecondDerivativeError, match="OdeintAdjointMethod.*torchdiffeq.odeint"):
        dense(loss(torchdiffeq.odeint_adjoint), params)
    expected = dense_hessian(loss(torchdiffeq.odeint), params).double()
    assert_close(dense(loss(torchdiffeq.odeint), params), expected, 1e-5)
    assert_close(
        dense(lrsfn.finite_differences(loss(torchdiffeq.odeint_adjoint)), params), expected, 1e-3
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "size, scales, culprit", [(30, 2, None), (30, None, "RBFCovariance"), (801, 2, "InvQuadLogdet")]
)
def test_a_gaussian_process(size, scales, culprit):
    gpytorch = pytest.importorskip("gpytorch")
    x = torch.rand(size, 2)
    y = (5 * x).sin().sum(1) + torch.randn(size) / 3
    kernel = gpytorch.kernels.RBFKernel(ard_num_dims=scales)
    noise = gpytorch.likelihoods.GaussianLikelihood()
    params = [*kernel.parameters(), *noise.parameters()]

    def closure():
        return -noise(gpytorch.distributions.MultivariateNormal(0 * y, kernel(x))).log_prob(y)

    def plain():
        squares = ((x[:, None] - x) / kernel.lengthscale).square().sum(2)
        root = torch.linalg.cholesky((-squares / 2).exp() + noise.noise * torch.eye(size))
        whitened = torch.linalg.solve_triangular(root, y[:, None], upper=False)
        return whitened.square().sum() / 2 + root.diagonal().log().sum()

    def remedied():
        with gpytorch.settings.fast_computations(False, False, False):  # noqa: SIM117
            with gpytorch.settings.trace_mode(True):
                return closure()

    vector = torch.randn(sum(p.numel() for p in params))
    if culprit:
        with pytest.raises(SecondDerivativeError, match=f"{culprit}.*fast_computations"):
            lrsfn.HessianOperator(closure, params)
    found = lrsfn.HessianOperator(remedied if culprit else closure, params) @ vector
    assert_close(found, (vector[None] @ Products(plain, params))[0], 1e-8)


SIZES = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
WIDE = {**SIZES, "intermediate_size": 8, "num_key_value_heads": 1, "pad_token_id": 0}
TRANSFORMERS = {
    "gpt2": SIZES,
    "bert": {**WIDE, "is_decoder": True},
    "llama": WIDE,
    "bloom": SIZES,
    "falcon": SIZES,
    "mixtral": {**WIDE, "num_local_experts": 2, "experts_implementation": "eager"},
    "mamba": {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 1, "state_size": 2},
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_a_transformer(name):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(name, initializer_range=0.3, **TRANSFORMERS[name])
    model = transformers.AutoModelForCausalLM.from_config(config).eval().float()
    wide, tokens = copy.deepcopy(model).double(), torch.randint(1, 11, (2, 5))

    def loss(model):
        return lambda: F.cross_entropy(model(tokens).logits[:, :-1].mT, tokens[:, 1:])

    hessian = lrsfn.HessianOperator(loss(model), model.parameters())
    rows = torch.randn(3, hessian.shape[0])
    # Differences are an oracle that no wrong second derivative can mislead.
    exact = lrsfn.HessianOperator(lrsfn.finite_differences(loss(wide)), wide.parameters())
    assert_close(hessian @ rows.T, exact @ rows.T, 0.01)
    assert_close(hessian @ rows.T, (rows @ Products(loss(wide), list(wide.parameters()))).T, 1e-4)


def test_mobilenet():
    model = pytest.importorskip("torchvision").models.mobilenet_v3_small(num_classes=3, dropout=0.0)
    x, y, twin = torch.randn(3, 3, 32, 32), torch.arange(3), copy.deepcopy(model)
    for module in twin.modules():
        if isinstance(module, nn.Hardsigmoid):
            module.forward = lambda h: F.relu6(h + 3) / 6
    hessian = lrsfn.HessianOperator(lambda: F.cross_entropy(model(x), y), model.parameters())
    vector = torch.randn(hessian.shape[0])
    exact = Products(lambda: F.cross_entropy(twin(x), y), list(twin.parameters()))
    assert_close(hessian @ vector, (vector[None] @ exact)[0], 1e-6)
