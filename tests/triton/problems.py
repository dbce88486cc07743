import torch
from torch import nn


def regression(device, dtype=torch.float32, width=8):
    """A small network and its closure, the same at every call."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 2)).to(device, dtype)
    inputs = torch.randn(32, 4).to(device, dtype)
    return model, lambda: (model(inputs) - inputs[:, :2].sin()).square().mean()


def weights_of(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().clone()
