"""Train a classifier on scikit-learn's digits with LRSFN's defaults and a small Hessian batch."""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from tqdm import trange

import lrsfn
import lrsfn_kernels

torch.manual_seed(0)
digits = load_digits()
images, labels = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
train, test = torch.randperm(len(images)).tensor_split([1408])

model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 10))
optimizer = lrsfn.LRSFN(model.parameters())
print("backend:", lrsfn_kernels.active_backend(images))


def train_on(batch: torch.Tensor) -> float:
    x, y = images[batch], labels[batch]
    loss = optimizer.step(
        lambda: cross_entropy(model(x), y), lambda: cross_entropy(model(x[:16]), y[:16])
    )
    return loss.item()


losses, accuracies = [], []
for _ in (progress := trange(30, desc="epochs")):
    batches = train[torch.randperm(len(train))].split(64)
    losses.append(sum(map(train_on, batches)) / len(batches))
    accuracies.append((model(images[test]).argmax(1) == labels[test]).float().mean().item())
    progress.set_postfix(loss=losses[-1])
print(f"held-out accuracy: {accuracies[-1]:.1%}")

figure, (left, middle, right) = plt.subplots(1, 3, figsize=(11, 3.2), layout="constrained")
left.semilogy(losses)
left.set(xlabel="epoch", title="Training loss")
middle.plot(accuracies)
middle.set(xlabel="epoch", title="Held-out accuracy")
right.plot(optimizer.last_step.eigenvalues, "o")
right.set(xlabel="index", title="Last sketch's eigenvalues")
Path("output").mkdir(exist_ok=True)
figure.savefig("output/digits.png")
print("plot: output/digits.png")
