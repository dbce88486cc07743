"""AdamLRSFN under Accelerate, with gradient accumulation. Needs `pip install lrsfn[accelerate]`."""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lrsfn

torch.manual_seed(0)
x = torch.randn(1024, 16)
y = x[:, :1].sin() + x[:, 1:2]
network = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1))
print(f"loss before: {nn.functional.mse_loss(network(x), y):.4f}")

accelerator = Accelerator(gradient_accumulation_steps=2)
model, optimizer, loader = accelerator.prepare(
    network,
    lrsfn.AdamLRSFN(network.parameters(), lr=1e-2),
    DataLoader(TensorDataset(x, y), batch_size=32, shuffle=True),
)
for _ in range(5):
    for inputs, targets in loader:
        with accelerator.accumulate(model):
            # record() belongs to the optimizer inside Accelerate's wrapper.
            with optimizer.optimizer.record(hessian="first"):
                accelerator.backward(nn.functional.mse_loss(model(inputs), targets))
            optimizer.step()
            optimizer.zero_grad()
print(f"loss after: {nn.functional.mse_loss(network.cpu()(x), y):.4f}")
