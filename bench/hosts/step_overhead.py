"""Milliseconds a step through each trainer, beside the same step in a plain loop.

    python -m bench.hosts.step_overhead [--save]

`ratio` is (host − the host's overhead with AdamW) / plain loop. Every loop clips the gradient and
accumulates two batches. A figure is the fastest refresh interval of several interleaved runs.
"""

import argparse
import functools
import logging
import tempfile
import time
from contextlib import nullcontext

import accelerate
import lightning
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

import lrsfn
from bench.steps.measure import report
from lrsfn.integrations import lightning as for_lightning
from lrsfn.integrations import transformers as for_transformers

INTERVAL, STEPS, ROUNDS, BATCH = 8, 32, 5, 64
OPTIMIZERS = {
    "AdamW": functools.partial(torch.optim.AdamW, fused=True),
    "AdamLRSFN": functools.partial(lrsfn.AdamLRSFN, refresh_every=INTERVAL),
    "LRSFN": functools.partial(lrsfn.LRSFN, refresh_every=INTERVAL),
}
IMAGES = torch.rand(BATCH, 784)
BATCHES = [{"x": IMAGES}] * (2 * STEPS)


class Autoencoder(lightning.LightningModule):
    def __init__(self, make):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(784, 512), nn.Tanh(), nn.Linear(512, 784))
        self.optimizer, self.times = make(self.parameters()), []

    def forward(self, x):
        self.times.append(time.perf_counter())
        return {"loss": (self.layers(x) - x).square().mean()}

    def training_step(self, batch):
        return self(**batch)

    def configure_optimizers(self):
        return self.optimizer


def recording(optimizer):
    return optimizer.record("first") if hasattr(optimizer, "record") else nullcontext()


def plain(model):
    for index, batch in enumerate(BATCHES):
        with recording(model.optimizer):
            (model(**batch)["loss"] / 2).backward()
        if index % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            model.optimizer.step()
            model.optimizer.zero_grad()


def in_lightning(model):
    quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        callbacks=[for_lightning.RecordCallback()],
        **dict.fromkeys(quiet, False),
    ).fit(model, DataLoader(BATCHES, None))


def in_accelerate(model):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, optimizer = accelerator.prepare(model, model.optimizer)
    for batch in BATCHES:
        with accelerator.accumulate(model):
            with recording(optimizer.optimizer):
                accelerator.backward(model(**batch)["loss"])
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


def in_trainer(model):
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            num_train_epochs=1,
            lr_scheduler_type="constant",
            save_strategy="no",
            use_cpu=True,
            report_to="none",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            model, arguments, lambda items: items[0], BATCHES, optimizers=(model.optimizer, None)
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(for_transformers.RecordCallback(trainer))
        trainer.train()


HOSTS = {"Lightning": in_lightning, "Accelerate": in_accelerate, "Trainer": in_trainer}


def milliseconds(loop, make) -> float:
    # Accelerate's state is global, and the last Trainer's would override this run's accumulation.
    accelerate.state.GradientState._reset_state()
    model, steps = Autoencoder(make), []
    model.optimizer.register_step_post_hook(lambda *_: steps.append(1))
    loop(model)
    if len(steps) != STEPS:
        raise SystemExit(f"{loop.__name__} took {len(steps)} steps instead of {STEPS}")
    marks = torch.tensor(model.times[1 :: 2 * INTERVAL], dtype=torch.float64)
    return marks.diff().min().item() / INTERVAL * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", action="store_true")
    save = parser.parse_args().save
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    best: dict[tuple[str, str], float] = {}
    for _ in range(ROUNDS):
        for name, make in OPTIMIZERS.items():
            for host, loop in ({"plain": plain} | HOSTS).items():
                best[name, host] = min(best.get((name, host), 1e9), milliseconds(loop, make))
    for name in OPTIMIZERS:
        for host in HOSTS:
            overhead = best["AdamW", host] - best["AdamW", "plain"]
            figures = {"plain_ms": best[name, "plain"], "host_ms": best[name, host]}
            figures["ratio"] = (best[name, host] - overhead) / best[name, "plain"]
            report("host_overhead", f"{name} in {host}", figures, save)


if __name__ == "__main__":
    main()
