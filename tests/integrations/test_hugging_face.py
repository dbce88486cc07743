"""Accelerate, and the Trainer that is built on it."""

import pytest
import torch
from torch.utils.data import DataLoader

from tests.optimizers import BY_NAME, DEFAULTS, RECORDING, Problem, assert_same, each, flat, trained

accelerate = pytest.importorskip("accelerate")
peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
from lrsfn.integrations.transformers import RecordCallback  # noqa: E402

RECORDING_DEFAULTS = [variant for variant in DEFAULTS if variant in RECORDING]
TOKENS = torch.arange(48).square().remainder(17).view(8, 6)


@pytest.fixture(autouse=True)
def fresh_accelerator():
    yield
    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.state.GradientState._reset_state()


@each(DEFAULTS)
def test_accelerate_with_a_closure_and_a_checkpoint(make, tmp_path):
    for first_half in (True, False):
        accelerator, problem = accelerate.Accelerator(cpu=True), Problem()
        problem.model, optimizer = accelerator.prepare(problem.model, make(problem.params))
        if not first_half:
            accelerator.load_state(tmp_path)
        for _ in range(2):
            optimizer.zero_grad()
            optimizer.step(lambda a=accelerator, p=problem: a.backward(p.loss()))
        accelerator.save_state(tmp_path)
    assert_same(problem.weights, trained(make))


@each(RECORDING_DEFAULTS)
def test_accelerate_with_accumulation(make):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3)
    problem = Problem()
    problem.model, optimizer, loader = accelerator.prepare(
        problem.model, make(problem.params), DataLoader(range(12), 4)
    )
    for _ in range(4):
        for rows in loader:
            with accelerator.accumulate(problem.model):
                with optimizer.optimizer.record():
                    accelerator.backward(problem.loss(rows))
                optimizer.step()
                optimizer.zero_grad()
    assert_same(problem.weights, trained(make))


def language_model():
    torch.manual_seed(0)
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    sizes = {"vocab_size": 17, "n_positions": 6, "n_embd": 8, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, **dropouts, initializer_range=0.5)
    )
    adapters = peft.LoraConfig(r=2, fan_in_fan_out=True, init_lora_weights=False)
    return peft.get_peft_model(model, adapters).double()


def trainable(model):
    return [p for p in model.parameters() if p.requires_grad]


def trainer_for(make, folder, hessian="all", batch=4, **options):
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=2,
        max_steps=4,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        train_sampling_strategy="sequential",
        save_steps=2,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
        **options,
    )
    trainer = transformers.Trainer(
        language_model(),
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in TOKENS],
        optimizer_cls_and_kwargs=(make.kind, make.options | {"weight_decay": 0.0}),
    )
    if hessian:
        trainer.add_callback(RecordCallback(trainer, hessian))
    return trainer


@each([BY_NAME["LRSFN"], BY_NAME["AdamLRSFN"]])
def test_trainer_with_lora_accumulation_and_resuming(make, tmp_path):
    trainer, model = trainer_for(make, tmp_path), language_model()
    trainer.train()
    found, start = flat(trainable(trainer.model)), flat(trainable(model))
    optimizer = make(trainable(model), weight_decay=0.0)
    for _ in range(4):
        optimizer.step(lambda: model(TOKENS, labels=TOKENS).loss)
    expected = flat(trainable(model))
    # The model computes its loss in float32.
    assert (found - expected).norm() < 1e-3 * (expected - start).norm()

    resumed = trainer_for(make, tmp_path)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert torch.equal(flat(trainable(resumed.model)), found)


def test_trainer_with_bfloat16_and_activation_checkpointing(tmp_path):
    options = {"bf16": True, "gradient_checkpointing": True, "save_strategy": "no"}
    trainer = trainer_for(BY_NAME["AdamLRSFN"], tmp_path, "first", **options)
    model = trainer.model.float()
    before = model(TOKENS, labels=TOKENS).loss.item()
    trainer.train()
    assert model(TOKENS, labels=TOKENS).loss < before


def test_trainer_refusals_and_exceptions_leave_nothing_behind(tmp_path):
    backward = torch.autograd.backward
    with pytest.raises(RuntimeError, match="RecordCallback"):
        trainer_for(BY_NAME["LRSFN"], tmp_path, None).train()
    with pytest.raises(RuntimeError, match="Pass a closure"):
        trainer_for(BY_NAME["FullBatchLRSFN"], tmp_path).train()
    trainer = trainer_for(BY_NAME["LRSFN"], tmp_path)
    trainer.model.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert torch.autograd.backward is backward and not torch._C._len_torch_function_stack()
