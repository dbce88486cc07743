"""Seeded random networks that mix uses the rules apply to with uses they must leave alone."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.awkward import broadcast, misaligned

WIDTH = 6


def written_in_part(h):
    h = h.clone()
    h[:, 1::2] = h[:, :3].tanh()
    h[0].mul_(2)
    return h


MIXERS = [
    *(torch.tanh, torch.sigmoid, torch.sin, F.gelu, F.silu, F.mish, F.elu, F.softplus),
    *(F.relu, F.relu6, F.leaky_relu, F.hardswish, written_in_part),
    lambda h: (h + 1).relu_(),
    lambda h: h.softmax(1) + h.log_softmax(0),
    lambda h: F.layer_norm(h, [WIDTH]),
    lambda h: F.rms_norm(h, [WIDTH]),
    lambda h: F.group_norm(h, 2),
    lambda h: F.batch_norm(h, None, None, training=True, eps=0.1),
    lambda h: F.normalize(h + 1),
    lambda h: h / (2 + h.square().mean(0)) - h.mean(),
    lambda h: h.flip(1).cumsum(1).roll(2, 1),
    lambda h: torch.cat([F.glu(h), h.chunk(2, 1)[0]], 1),
    lambda h: torch.stack(h.unbind(1)[::-1], -1) * h,
    lambda h: torch.where(h > 0, h, h.square()).masked_fill(h < -1, 0.5),
    lambda h: h[:, [0, 0, 2, 5, 4, 1]] * h.amax(1, keepdim=True),
    lambda h: h.sort(1).values * h.detach().cos(),
    lambda h: h + (h @ h.T).softmax(1) @ h,
    lambda h: h + (h.T @ h).diagonal() / 9,
    lambda h: F.pad(h.unfold(1, 3, 1).prod(2), (1, 1)) + h,
    lambda h: F.avg_pool2d(h[None], 3, 1, 1)[0] + F.max_pool1d(h, 3, 1, 1),
    lambda h: F.interpolate(h[None, :, :3], WIDTH, mode="linear")[0] * h,
    lambda h: F.scaled_dot_product_attention(*[h[None, None]] * 3, is_causal=True)[0, 0],
    lambda h: torch.linalg.solve(h @ h.T + torch.eye(len(h)), h),
]
LAYERS = [
    lambda h, w, b: F.linear(h, w, b),
    lambda h, w, b: F.linear(h[None], w, b)[0],
    lambda h, w, b: h @ w,
    lambda h, w, b: torch.addmm(b, h, w),
    lambda h, w, b: F.linear(h, w) + F.linear(h.cos(), w) * b,
    lambda h, w, b: F.conv1d(h.T[None], w[..., None], b)[0].T,
    lambda h, w, b: F.conv1d(h.view(-1, 2, 3), w.view(6, 2, 3), b)[..., 0],
    lambda h, w, b: F.conv2d(h.view(-1, 2, 1, 3), w.view(2, 2, 3, 3), padding=1).flatten(1),
    lambda h, w, b: F.linear(h, w.tanh(), b),
    lambda h, w, b: F.layer_norm(h, [WIDTH], w[0], b),
    lambda h, w, b: h * F.embedding(torch.arange(len(h)) % 2, w),
]


def with_idle_call(call, h, w, b):
    idle = F.linear(h[:0], w, b).tanh()
    return torch.cat([idle, call(h, w, b), idle * h[:1]]) + idle.sum(0) + h[:, :0] @ w[:0]


# Each calls a layer on, or beside, tensors that are empty, of stride zero or misaligned.
AWKWARD = [
    with_idle_call,
    lambda call, h, w, b: call(h, w, b) + F.linear(broadcast(h), w, broadcast(b)),
    lambda call, h, w, b: call(h, w, b) * broadcast(call(h, w, b).T).T,
    lambda call, h, w, b: call(h, w, b) + (h @ broadcast(w)).sum() / 9,
    lambda call, h, w, b: call(misaligned(h), w, b),
]


@pytest.mark.parametrize("seed", range(80))
def test_random_architecture(seed, check):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    layers = [nn.Linear(WIDTH, WIDTH) for _ in range(3)]
    params = [p for layer in layers for p in layer.parameters()]
    chance.choice(params).requires_grad_(chance.random() < 0.7)
    x = torch.randn(chance.choice([2, 3, 8]), WIDTH, requires_grad=chance.random() < 0.3)
    blocks = [
        (chance.choice(LAYERS), layer, chance.choice(MIXERS), chance.choice("-+-+c"))
        for layer in layers + chance.choices(layers, k=chance.randrange(3))
    ]
    penalised = chance.choices(params, k=chance.randrange(2))
    if seed >= 50:
        blocks = [(partial(chance.choice(AWKWARD), call), *rest) for call, *rest in blocks]
        for p in chance.sample(params, 2):
            p.data = misaligned(p.data)

    def block(h, call, layer, mixer):
        return mixer(call(h.contiguous(), layer.weight, layer.bias).contiguous())

    def closure():
        h = x
        for *parts, wiring in blocks:
            if wiring == "c":
                h = checkpoint(block, h, *parts, use_reentrant=False)
            else:
                h = block(h, *parts) + (h if wiring == "+" else 0)
        loss = F.cross_entropy(h, torch.arange(len(h)) % WIDTH)
        return loss + sum(p.square().sum() for p in penalised)

    check(closure, params, tolerance=1e-9)
