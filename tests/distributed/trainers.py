"""The program of two ranks that train a sharded LRSFN in each trainer, save it and resume."""

import sys
from pathlib import Path

import torch.distributed as dist

import lrsfn
from lrsfn.integrations.lightning import RecordCallback
from tests.integrations.test_hugging_face import (
    TOKENS,
    language_model,
    trainable,
    trainer_for,
)
from tests.integrations.test_lightning import Module, fit
from tests.optimizers import BY_NAME, Variant, assert_same, flat, trained

PLAIN = BY_NAME["LRSFN"]


def in_lightning(make, folder):
    options = {"strategy": "ddp", "devices": 2, "accumulate_grad_batches": 2}
    callbacks = [RecordCallback("all")]
    fit(Module(make), 3, 2, callbacks=callbacks, **options).save_checkpoint(folder / "saved.ckpt")
    module = Module(make)
    fit(module, 3, resume=folder / "saved.ckpt", callbacks=callbacks[:1], **options)
    assert_same(module.problem.weights, trained(PLAIN, process_group=False))


def in_hugging_face(make, folder):
    for resume in (None, str(folder / "checkpoint-2")):
        trainer = trainer_for(make, folder, batch=2, ddp_backend="gloo")
        trainer.train(resume_from_checkpoint=resume)
        dist.barrier()
    model = language_model()
    optimizer, start = PLAIN(trainable(model), process_group=False), flat(trainable(model))
    for _ in range(4):
        optimizer.step(lambda: model(TOKENS, labels=TOKENS).loss)
    expected = flat(trainable(model))
    assert (flat(trainable(trainer.model)) - expected).norm() < 1e-3 * (expected - start).norm()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    sharding = {"process_group": dist.group.WORLD, "shard_basis": True}
    for train in (in_lightning, in_hugging_face):
        train(Variant("sharded", lrsfn.LRSFN, PLAIN.options | sharding), Path(sys.argv[1]))
    dist.destroy_process_group()
