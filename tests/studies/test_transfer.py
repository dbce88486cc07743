"""The paper's set-up on a small generated folder in CIFAR's format, with an untrained network."""

import dataclasses
import pickle

import numpy as np
import pytest
import timm
import torch
import torchvision

from bench.studies import transfer, transfer_run, transfer_setup
from bench.studies.transfer_setup import CIFAR, CLASSES, LOSSES, Features, Setup, head

SMALL = Setup("cifar10", "test_resnet", 32, 100, 20, 30, epochs=4, checks=4, rank=2)


@pytest.fixture
def root(tmp_path, monkeypatch):
    """Two classes, of red and of blue images."""
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)
    generator = np.random.default_rng(0)
    for name, dataset in CIFAR.items():
        folder = tmp_path / dataset.base_folder
        folder.mkdir()
        for file, _ in dataset.train_list + dataset.test_list:
            labels = generator.integers(2, size=100)
            pixels = generator.integers(100, size=(100, 3, 1024), dtype=np.uint8)
            pixels[np.arange(100), 2 * labels] += 150
            key = "labels" if name == "cifar10" else "fine_labels"
            entry = {"data": pixels.reshape(100, -1), key: labels.tolist()}
            (folder / file).write_bytes(pickle.dumps(entry))
        meta = {dataset.meta["key"]: list(map(str, range(CLASSES[name])))}
        (folder / dataset.meta["filename"]).write_bytes(pickle.dumps(meta))
    return tmp_path


@pytest.mark.parametrize(("classes", "paper"), [(10, 21_600_074), (100, 28_035_044)])
def test_the_network_has_the_papers_size(classes, paper):
    with torch.device("meta"):
        net = timm.create_model(Setup.backbone)
        width = net.forward_features(torch.empty(1, 3, Setup.pixels, Setup.pixels)).numel()
        size = sum(p.numel() for m in (net.layer4, head(width, classes)) for p in m.parameters())
    # The paper's convolutions also have biases.
    biases = sum(m.out_channels for m in net.layer4.modules() if isinstance(m, torch.nn.Conv2d))
    assert size + biases == paper


@pytest.mark.parametrize(("data", "methods"), [("cifar10", 7), ("cifar100", 3)])
def test_a_study_learns_at_equal_work_and_reports(root, data, methods, monkeypatch):
    if data == "cifar100":
        monkeypatch.setattr(transfer_setup, "CACHE_BYTES", 0)
    # BatchNorm's running statistics need some tens of steps to forget their start.
    setup = dataclasses.replace(SMALL, data=data, epochs=16)
    features, names = Features(setup, root, pretrained=False), list(transfer_run.METHODS)[:methods]
    losses = list(LOSSES)[: 2 if data == "cifar100" else 1]
    runs = transfer.study(features, names, losses, 1, root)
    assert runs["SGD"][0]["work"]["test"] > 90
    assert (runs["SGD"][0]["steps"], runs["LRSFN"][0]["steps"]) == (1600 / 32, 1600 / 64)
    transfer.report(setup, runs, root)
    assert transfer.PAPER["LRSFN"][data] in (root / f"transfer_{data}.md").read_text()


def test_an_interrupted_run_resumes_to_the_same_result(root, monkeypatch):
    features, advance = Features(SMALL, root, pretrained=False), transfer_run.Run.advance
    weights, calls = [], []

    def run(folder):
        [[record]] = transfer.study(
            features, [transfer_run.WARM_START], ["mixed"], 1, folder, 0
        ).values()
        return record["work"], [(epochs, accuracy) for epochs, _, accuracy in record["history"]]

    def watched(self):
        calls.append(self.steps)
        if len(calls) == 8:
            raise KeyboardInterrupt
        advance(self)
        weights.append(self.model[1][2].weight.detach().clone())

    monkeypatch.setattr(transfer_run.Run, "advance", watched)
    whole = run(root / "whole")
    with pytest.raises(KeyboardInterrupt):
        run(root / "cut")
    assert run(root / "cut") == whole == run(root / "cut")
    assert len(calls) == 9 and torch.equal(weights[3], weights[-1])


def test_a_time_budget_scores_the_weights_that_it_reached(root, monkeypatch):
    ticks = iter(range(1000))
    monkeypatch.setattr(transfer_run, "clock", lambda: next(ticks))
    features = Features(dataclasses.replace(SMALL, seconds=20.0), root, pretrained=False)
    [[record]] = transfer.study(features, ["Adam"], ["mixed"], 1, root).values()
    within = [accuracy for _, seconds, accuracy in record["history"] if seconds % 5 == 0]
    assert record["steps"] == 20 and record["time"]["validation"] == max(within)
