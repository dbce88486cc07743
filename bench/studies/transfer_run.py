"""One training run of the transfer-learning study, which resumes from its last validation."""

import copy
import json
import time
from pathlib import Path

import torch
from torch import Tensor, nn

import lrsfn
from bench.studies.report import exact_lrsfn, take_step
from bench.studies.transfer_setup import CLASSES, LOSSES, Features, head
from lrsfn.diagnostics import Work, signed_spectrum

BATCH, HESSIAN_BATCH = 32, 8
WARM_START = "Adam, then LRSFN"
METHODS = {
    "SGD": lambda params, rank: torch.optim.SGD(params, 0.1, fused=True),
    "Adam": lambda params, rank: torch.optim.Adam(params, 1e-4, fused=True),
    "LRSFN": lambda params, rank: exact_lrsfn(params, 1e-5, rank, 1e-3),
    # Outside its sketch, the LRSFN above is this.
    "SGD at α/γ": lambda params, rank: torch.optim.SGD(params, 1e-5 / 1e-3, fused=True),
    WARM_START: lambda params, rank: exact_lrsfn(params, 1e-5, rank, 1e-3),
    "LRSFN, defaults": lambda params, rank: lrsfn.LRSFN(params),
    "AdamLRSFN, defaults": lambda params, rank: lrsfn.AdamLRSFN(params),
    "SGD at 0.03": lambda params, rank: torch.optim.SGD(params, 0.03, fused=True),
    "SGD at 0.3": lambda params, rank: torch.optim.SGD(params, 0.3, fused=True),
    "SGD at 1": lambda params, rank: torch.optim.SGD(params, 1.0, fused=True),
    "SGD at 3": lambda params, rank: torch.optim.SGD(params, 3.0, fused=True),
}


def clock() -> float:
    """Process time on a CPU, where it leaves out whatever else the machine is doing."""
    if not torch.cuda.is_available():
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


class Run:
    """Trains until the work and the time are both spent, keeping the best weights within each."""

    def __init__(self, features: Features, method: str, loss: str, seed: int) -> None:
        self.features, self.setup, self.criterion = features, features.setup, LOSSES[loss]
        torch.manual_seed(seed)
        top = head(features.width, CLASSES[self.setup.data])
        self.model = nn.Sequential(copy.deepcopy(features.last_stage), top).to(features.device)
        params, rank = list(self.model.parameters()), self.setup.rank
        # A warm start takes the first half of the work, so that the budgets stay equal.
        names = ["Adam", method] if method == WARM_START else [method]
        self.optimizers = [METHODS[name](params, rank) for name in names]
        self.work, self.seconds, self.steps = Work(self.setup.train), 0.0, 0
        self.order = features.train[:0]  # what is left of this epoch
        self.history: list[tuple[float, float, float]] = []  # epochs, seconds, accuracy
        self.checked = dict.fromkeys(self._shares(), 0)
        self.best: dict[str, tuple[float, dict[str, Tensor]]] = {}

    def _shares(self) -> dict[str, float]:
        shares = {"work": self.work.epochs / self.setup.epochs}
        return shares | ({"time": self.seconds / self.setup.seconds} if self.setup.seconds else {})

    def _closure(self, rows: Tensor):
        def loss() -> Tensor:
            inputs, labels = self.features[rows]
            return self.criterion(self.model(inputs), labels)

        return loss

    def _step(self) -> None:
        if len(self.order) < BATCH:
            self.order = torch.randperm(self.setup.train)
        rows, self.order = self.order[:BATCH], self.order[BATCH:]
        loss = self.work.counted(self._closure(rows), BATCH)
        optimizer = self.optimizers[-1 if self._shares()["work"] >= 0.5 else 0]
        start = clock()
        self.model.train()
        if hasattr(optimizer, "last_step"):
            optimizer.step(loss, self._closure(torch.randperm(self.setup.train)[:HESSIAN_BATCH]))
            self.work.add(optimizer.last_step.hessian_products, HESSIAN_BATCH)
        else:
            take_step(optimizer, loss)
        self.seconds += clock() - start
        self.steps += 1

    @torch.no_grad()
    def _accuracy(self, rows: Tensor) -> float:
        self.model.eval()
        batches = map(self.features.__getitem__, rows.split(200))
        return 100 * sum(int((self.model(x).argmax(1) == y).sum()) for x, y in batches) / len(rows)

    def advance(self) -> None:
        """Train to the next validation."""
        checks, due = self.setup.checks, {}
        while not due:
            self._step()
            reached = {name: min(int(s * checks), checks) for name, s in self._shares().items()}
            due = {name: count for name, count in reached.items() if count > self.checked[name]}
        accuracy = self._accuracy(self.features.validation)
        self.history.append((self.work.epochs, self.seconds, accuracy))
        for budget in due:
            if budget not in self.best or accuracy > self.best[budget][0]:
                self.best[budget] = accuracy, copy.deepcopy(self.model.state_dict())
        self.checked |= due

    def spectrum(self) -> list[float]:
        with torch.random.fork_rng():
            loss, params = (
                self._closure(torch.arange(HESSIAN_BATCH)),
                self.model.train().parameters(),
            )
            return signed_spectrum(loss, params, 2 * self.setup.rank).eigenvalues.tolist()

    _SAVED = ("seconds", "steps", "order", "history", "checked", "best")

    def save(self, path: Path) -> None:
        state = {name: getattr(self, name) for name in self._SAVED} | {
            "parts": [part.state_dict() for part in (self.model, *self.optimizers)],
            "evaluations": self.work.evaluations,
            "random": [torch.get_rng_state(), *torch.cuda.get_rng_state_all()],
        }
        torch.save(state, path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)

    def load(self, path: Path) -> None:
        state = torch.load(path, map_location="cpu")
        for name in self._SAVED:
            setattr(self, name, state[name])
        for part, saved in zip((self.model, *self.optimizers), state["parts"], strict=True):
            part.load_state_dict(saved)
        self.work.evaluations = state["evaluations"]
        torch.set_rng_state(state["random"][0])
        torch.cuda.set_rng_state_all(state["random"][1:])

    def scores(self) -> dict[str, dict[str, float]]:
        scores = {}
        for budget, (validation, weights) in self.best.items():
            self.model.load_state_dict(weights)
            scores[budget] = {"validation": validation, "test": self._accuracy(self.features.test)}
        return scores


def result(
    features: Features, method: str, loss: str, seed: int, folder: Path, save_every: float
) -> dict:
    """A finished run's record, from `folder` if it is there. `save_every` is in seconds."""
    name = "".join(c if c.isalnum() else "-" for c in f"{method} {loss} {seed}")
    finished, checkpoint = folder / f"{name}.json", folder / f"{name}.pt"
    if not finished.exists():
        run, spectra = Run(features, method, loss, seed), {}
        if checkpoint.exists():
            run.load(checkpoint)
        saved_at = run.seconds
        while min(run.checked.values()) < features.setup.checks:
            run.advance()
            if run.seconds - saved_at >= save_every:
                run.save(checkpoint)
                saved_at = run.seconds
        if (method, seed) == ("LRSFN", 0):
            spectra["after LRSFN"] = run.spectrum()
            spectra["at the start"] = Run(features, method, loss, seed).spectrum()
        record = {"history": run.history, "steps": run.steps, "spectra": spectra} | run.scores()
        finished.write_text(json.dumps(record))
        checkpoint.unlink(missing_ok=True)
    return json.loads(finished.read_text())
