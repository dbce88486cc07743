import pytest
import torch
from torch.utils.data import DataLoader

from tests.optimizers import BY_NAME, DEFAULTS, RECORDING, Problem, assert_same, each, trained

lightning = pytest.importorskip("lightning.pytorch")
from lightning.fabric import Fabric  # noqa: E402

from lrsfn.integrations.lightning import RecordCallback  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
PAPER = BY_NAME["LRSFN-paper"]


class Module(lightning.LightningModule):
    def __init__(self, make, dtype=torch.float64):
        super().__init__()
        self.problem, self.make = Problem(dtype=dtype), make
        self.model = self.problem.model

    def training_step(self, rows, index):
        return self.problem.loss(rows)

    def configure_optimizers(self):
        return self.make(self.parameters())


def fit(module, batch=12, epochs=4, resume=None, **options):
    quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=epochs, **dict.fromkeys(quiet, False), **options
    )
    trainer.fit(module, DataLoader(range(12), batch), ckpt_path=resume)
    return trainer


@each(DEFAULTS)
def test_automatic_optimization_and_resuming(make, tmp_path):
    fit(Module(make), epochs=2).save_checkpoint(tmp_path / "saved.ckpt")
    module = Module(make)
    fit(module, resume=tmp_path / "saved.ckpt")
    assert_same(module.problem.weights, trained(make))


@each([variant for variant in DEFAULTS if variant in RECORDING])
@pytest.mark.parametrize("hessian", ["first", "all"])
def test_accumulation(make, hessian):
    module, plain = Module(make), Problem()
    fit(module, 4, accumulate_grad_batches=3, callbacks=[RecordCallback(hessian)])
    optimizer = make(plain.params)
    for _ in range(4):
        optimizer.step(plain.loss, lambda: plain.loss(slice(4 if hessian == "first" else 12)))
    assert_same(module.problem.weights, plain.weights)


def test_a_short_last_window_and_skipped_batches():
    module, plain = Module(PAPER), Problem()
    module.training_step = lambda rows: module.problem.loss(rows) if rows[0] % 8 else None
    fit(module, 2, 1, accumulate_grad_batches=4, callbacks=[RecordCallback("all")])
    optimizer = PAPER(plain.params)
    optimizer.step(lambda: plain.loss(slice(2, 8)) * 3 / 4)
    optimizer.step(lambda: plain.loss(slice(10, 12)) / 4)
    assert_same(module.problem.weights, plain.weights)


def test_accumulation_that_would_be_wrong_is_refused():
    with pytest.raises(RuntimeError, match="RecordCallback"):
        fit(Module(PAPER), 4, accumulate_grad_batches=3)
    with pytest.raises(RuntimeError, match="runs the whole batch"):
        fit(
            Module(BY_NAME["FullBatchLRSFN"]),
            4,
            accumulate_grad_batches=3,
            callbacks=[RecordCallback()],
        )


def test_bfloat16_with_clipping():
    module, plain = Module(PAPER, torch.float32), Problem(dtype=torch.float32)
    fit(module, precision="bf16-mixed", gradient_clip_val=0.1)
    optimizer = PAPER(plain.params)

    def closure():
        optimizer.zero_grad()
        torch.autocast("cpu", torch.bfloat16)(plain.loss)().backward()
        torch.nn.utils.clip_grad_norm_(plain.params, 0.1)

    for _ in range(4):
        optimizer.step(closure)
    assert_same(module.problem.weights, plain.weights, 1e-6)


def test_an_exception_closes_the_block():
    module, backward = Module(PAPER), torch.autograd.backward
    module.training_step = lambda rows: 1 / 0
    with pytest.raises(ZeroDivisionError):
        fit(module, 4, accumulate_grad_batches=3, callbacks=[RecordCallback()])
    assert torch.autograd.backward is backward and not torch._C._len_torch_function_stack()


class Manual(Module):
    def __init__(self, make, loop):
        super().__init__(make)
        self.automatic_optimization, self.loop = False, loop

    def training_step(self, rows, index):
        self.loop(self.optimizers(), lambda rows: self.manual_backward(self.problem.loss(rows) / 2))


HALVES = slice(6), slice(6, 12)


def recorded(optimizer, backward):
    optimizer.zero_grad()
    for rows in HALVES:
        with optimizer.record():
            backward(rows)
    optimizer.step()
    assert optimizer.last_step.status == "ok"


def with_closure(optimizer, backward):
    optimizer.zero_grad()
    optimizer.step(closure=lambda: [backward(rows) for rows in HALVES] and None)


def unrecorded(optimizer, backward):
    optimizer.zero_grad()
    backward(HALVES[0])
    optimizer.step()


def with_fabric(make, loop):
    fabric, problem = Fabric(accelerator="cpu"), Problem()
    problem.model, optimizer = fabric.setup(problem.model, make(problem.params))
    for _ in range(4):
        loop(optimizer, lambda rows: fabric.backward(problem.loss(rows) / 2))
    return problem.weights


def with_trainer(make, loop):
    module = Manual(make, loop)
    fit(module)
    return module.problem.weights


@pytest.mark.parametrize("host", [with_trainer, with_fabric])
@pytest.mark.parametrize(
    ("name", "loop"),
    [("LRSFN", recorded), ("AdamLRSFN", recorded), ("FullBatchLRSFN", with_closure)],
)
def test_manual_optimization(host, name, loop):
    assert_same(host(BY_NAME[name], loop), trained(BY_NAME[name]))


@pytest.mark.parametrize("host", [with_trainer, with_fabric])
def test_manual_optimization_that_hides_its_loss_is_refused(host):
    with pytest.raises(RuntimeError, match=r"with optimizer.record\(\)"):
        host(PAPER, unrecorded)


@pytest.mark.parametrize("host", [with_trainer, with_fabric])
def test_a_wrapper_loads_into_the_optimizer(host):
    def loop(optimizer, backward):
        saved = optimizer.state_dict()
        saved["param_groups"][0]["lr"] = 0.05
        optimizer.load_state_dict(saved)
        recorded(optimizer, backward)

    assert_same(host(PAPER, loop), trained(PAPER, lr=0.05))
