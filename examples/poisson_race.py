"""FullBatchLRSFN, LBFGS and Adam get equal time on a physics-informed network for −Δu = f."""

import math
import time
from collections.abc import Callable
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import Tensor, nn
from tqdm import tqdm

import lrsfn

SECONDS = 5
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "FullBatchLRSFN": lrsfn.FullBatchLRSFN,
    "LBFGS": lambda params: torch.optim.LBFGS(
        params, history_size=30, tolerance_grad=0, tolerance_change=0, line_search_fn="strong_wolfe"
    ),
    "Adam": lambda params: torch.optim.Adam(params, lr=1e-2),
}

torch.manual_seed(0)
inside, edge, test = torch.rand(400, 2, requires_grad=True), torch.rand(120, 2), torch.rand(999, 2)
edge[:60, 0], edge[60:, 1] = edge[:60, 0].round(), edge[60:, 1].round()


def solution(points: Tensor) -> Tensor:
    return (math.pi * points.detach() * torch.tensor([1, 2])).sin().prod(1)


def slope(values: Tensor) -> Tensor:
    return torch.autograd.grad(values.sum(), inside, create_graph=True)[0]


def race(name: str) -> None:
    torch.manual_seed(1)
    model = nn.Sequential(
        nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
    )
    optimizer = OPTIMIZERS[name](model.parameters())

    def closure() -> Tensor:
        optimizer.zero_grad()
        u_x, u_y = slope(model(inside)).unbind(1)
        residual = slope(u_x)[:, 0] + slope(u_y)[:, 1] + 5 * math.pi**2 * solution(inside)
        loss = residual.square().mean() + 100 * model(edge).square().mean()
        loss.backward()
        return loss

    times, losses, start = [], [], time.perf_counter()
    with tqdm(total=SECONDS, desc=f"{name:>14}", bar_format="{l_bar}{bar}|") as progress:
        while (elapsed := time.perf_counter() - start) < SECONDS:
            if name == "Adam":
                optimizer.param_groups[0]["lr"] = 1e-2 * (1 - elapsed / SECONDS)
            times.append(elapsed)
            losses.append(optimizer.step(closure).item())
            progress.update(elapsed - progress.n)
        progress.update(SECONDS - progress.n)
    error = (model(test)[:, 0] - solution(test)).norm() / solution(test).norm()
    print(f"{name:>14}: loss {min(losses):.1e}, held-out error {error.item():.1e}")
    plt.semilogy(times, losses, label=name)


for contender in OPTIMIZERS:
    race(contender)
plt.gca().set(xlabel="seconds", ylabel="training loss", title="Poisson's equation")
plt.legend()
Path("output").mkdir(exist_ok=True)
plt.savefig("output/poisson_race.png")
print("plot: output/poisson_race.png")
