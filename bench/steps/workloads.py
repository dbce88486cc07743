"""Models to time a step on. The cost model was tuned on `TUNED_ON`, and on none of `UNSEEN`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.races.deterministic_problems import tanh_network

GRADIENT_BATCH = 32


class Workload(NamedTuple):
    params: list[Tensor]
    loss: Callable[[], Tensor]
    hessian_loss: Callable[[], Tensor]


class Task(NamedTuple):
    """A model, a function from a batch size to inputs and targets, and a criterion."""

    model: nn.Module
    draw: Callable[[int], tuple[Tensor, Tensor]]
    criterion: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy

    def workload(self, hessian_batch: int) -> Workload:
        x, y = self.draw(max(GRADIENT_BATCH, hessian_batch))
        return Workload(
            list(self.model.parameters()),
            lambda: self.criterion(self.model(x), y),
            lambda: self.criterion(self.model(x[:hessian_batch]), y[:hessian_batch]),
        )


def _images(*shape: int) -> Callable[[int], tuple[Tensor, Tensor]]:
    return lambda batch: (torch.randn(batch, *shape), torch.randint(10, (batch,)))


def _tokens(vocabulary: int, length: int) -> Callable[[int], tuple[Tensor, Tensor]]:
    return lambda batch: tuple(torch.randint(vocabulary, (2, batch, length)))


def _next_token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def quadratic() -> Workload:
    """Products are nearly free, so this times the block algebra."""
    weights = torch.randn(4_000_000, requires_grad=True)
    spectrum = torch.arange(1.0, len(weights) + 1).reciprocal()

    def loss() -> Tensor:
        return (spectrum * weights.square()).sum()

    return Workload([weights], loss, loss)


def _poisson(points: int, *widths: int) -> Workload:
    model = tanh_network(2, *widths, 1)
    inside, edge = torch.rand(points, 2, requires_grad=True), torch.rand(4, 30, 2)
    for side, (axis, value) in zip(edge, [(0, 0), (0, 1), (1, 0), (1, 1)], strict=True):
        side[:, axis] = value
    x, y = inside.detach().T * math.pi
    forcing = 5 * math.pi**2 * x.sin() * (2 * y).sin()

    def derivative(field: Tensor) -> Tensor:
        return torch.autograd.grad(field.sum(), inside, create_graph=True)[0]

    def loss() -> Tensor:
        first = derivative(model(inside))
        residual = derivative(first[:, 0])[:, 0] + derivative(first[:, 1])[:, 1] + forcing
        return residual.square().mean() + 100 * model(edge.view(-1, 2)).square().mean()

    return Workload(list(model.parameters()), loss, loss)


def pinn() -> Workload:
    return _poisson(400, 32, 32)


def wide_pinn() -> Workload:
    return _poisson(2000, 128, 128, 128)


def autoencoder() -> Task:
    model = tanh_network(784, 1000, 500, 250, 30, 250, 500, 1000, 784)
    return Task(model, lambda batch: (torch.rand(batch, 784),) * 2, F.mse_loss)


def cnn() -> Task:
    layers: list[nn.Module] = []
    for channels in ((1, 32), (32, 64)):
        layers += [nn.Conv2d(*channels, 3, padding=1), nn.GELU(), nn.AvgPool2d(2)]
    head = nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.GELU(), nn.Linear(128, 10)
    return Task(nn.Sequential(*layers, *head), _images(1, 28, 28))


def transformer() -> Task:
    block = nn.TransformerEncoderLayer(256, 4, 1024, 0.0, "gelu", batch_first=True)
    stack = nn.TransformerEncoder(block, 4, enable_nested_tensor=False)
    model = nn.Sequential(nn.Embedding(256, 256), stack, nn.Linear(256, 256))
    return Task(model, _tokens(256, 32), _next_token_loss)


def _timm(name: str, **options: object) -> nn.Module:
    import timm

    return timm.create_model(name, num_classes=10, **options)


def resnet18() -> Task:
    return Task(_timm("resnet18", zero_init_last=False).eval(), _images(3, 32, 32))


def paper() -> Task:
    """What the paper trains on CIFAR-10: the last stage of ResNet50, and a head."""
    stage, width = _timm("resnet50", zero_init_last=False).layer4, 2048 * 7 * 7
    hidden = nn.Flatten(), nn.BatchNorm1d(width), nn.Linear(width, 64), nn.ReLU()
    model = nn.Sequential(stage, *hidden, nn.BatchNorm1d(64), nn.Linear(64, 10))
    return Task(model.eval(), _images(1024, 13, 13))


def vit() -> Task:
    options = {"img_size": 16, "patch_size": 8, "embed_dim": 96, "depth": 2}
    return Task(_timm("vit_tiny_patch16_224", **options), _images(3, 16, 16))


def depthwise() -> Task:
    layers: list[nn.Module] = [nn.Conv2d(3, 16, 3, 2, 1)]
    for width, stride in ((16, 1), (32, 2), (64, 1)):
        layers += [nn.Conv2d(width, width, 3, stride, 1, groups=width, bias=False)]
        layers += [nn.BatchNorm2d(width), nn.ReLU6(), nn.Conv2d(width, 2 * width, 1), nn.SiLU()]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)
    return Task(nn.Sequential(*layers, *head), _images(3, 12, 12))


class _Output(nn.Module):
    def forward(self, results: tuple[Tensor, ...]) -> Tensor:
        return results[0]


def lstm() -> Task:
    recurrent = nn.LSTM(32, 96, batch_first=True)
    model = nn.Sequential(nn.Embedding(64, 32), recurrent, _Output(), nn.Linear(96, 64))
    return Task(model, _tokens(64, 12), _next_token_loss)


def gpt2() -> Task:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 128, "n_positions": 6, "n_embd": 96, "n_layer": 2, "n_head": 4}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False))
    return Task(nn.Sequential(model, _Output()), _tokens(128, 6), _next_token_loss)


TUNED_ON = quadratic, pinn, wide_pinn, autoencoder, cnn, transformer, resnet18, paper
UNSEEN = vit, depthwise, lstm, gpt2
MODELS = {make.__name__: make for make in (*TUNED_ON, *UNSEEN)}


def build(name: str, hessian_batch: int) -> Workload:
    """A quadratic or a PINN has no batch, and ignores it."""
    torch.manual_seed(0)
    made = MODELS[name]()
    return made.workload(hessian_batch) if isinstance(made, Task) else made
