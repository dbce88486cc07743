"""LRSFN on several ranks: torchrun --standalone --nproc-per-node 2 examples/train_with_ddp.py"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import lrsfn

if torch.cuda.is_available():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
device = "cuda" if torch.cuda.is_available() else "cpu"
dist.init_process_group("nccl" if device == "cuda" else "gloo")

torch.manual_seed(dist.get_rank())
x = torch.randn(256, 16, device=device)
y = x[:, :1].sin() + x[:, 1:2]
network = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1)).to(device)
model = DistributedDataParallel(network)
optimizer = lrsfn.LRSFN(model.parameters())

losses = [optimizer.step(lambda: nn.functional.mse_loss(model(x), y)) for _ in range(40)]
if dist.get_rank() == 0:
    print(f"loss before: {losses[0]:.4f}\nloss after: {losses[-1]:.4f}")
dist.destroy_process_group()
