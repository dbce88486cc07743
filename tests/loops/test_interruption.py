"""An exception or Ctrl-C at any point of a step leaves things usable, and nothing behind."""

import gc
import itertools

import pytest
import torch
from torch import nn

from lrsfn.optim import base
from tests.optimizers import RECORDING, Problem, each, trained


def global_state():
    return [
        torch.autograd.backward,
        torch.amp.GradScaler.scale,
        nn.BatchNorm1d.__call__,
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.backends.cuda.flash_sdp_enabled(),
        torch.backends.mkldnn.enabled,
        torch._dynamo.eval_frame._stance.stance,
        gc.isenabled(),
    ]


class Fuse:
    """Raises KeyboardInterrupt at the `count`-th call."""

    def __init__(self, count):
        self.left = count

    def __call__(self, *ignored):
        self.left -= 1
        if self.left == 0:
            raise KeyboardInterrupt


class FusedBackend:
    def __init__(self, backend, fuse):
        self.backend, self.fuse = backend, fuse

    def __getattr__(self, name):
        self.fuse()
        return getattr(self.backend, name)


@each()
@pytest.mark.parametrize("place", ["forward", "backward", "kernel"])
def test_ctrl_c_anywhere_in_a_step(make, place, monkeypatch):
    options = {"max_iter": 1} if "max_iter" in make.options else {}
    start, after, get_backend = Problem().weights, trained(make, 1, **options), base.get_backend
    clean = global_state()
    # Every early call, and fewer of the later ones.
    for count in (n + n * n // 16 for n in itertools.count(1)):
        problem, fuse = Problem(), Fuse(count)
        optimizer = make(problem.params, **options)
        if place == "kernel":
            monkeypatch.setattr(
                base, "get_backend", lambda *a, f=fuse: FusedBackend(get_backend(*a), f)
            )
        elif place == "forward":
            problem.model[1].register_forward_hook(fuse)
        else:
            problem.params[0].register_hook(fuse)
        try:
            optimizer.step(problem.backward_closure(optimizer))
        except KeyboardInterrupt:
            assert global_state() == clean
            assert len(problem.params[0]._backward_hooks or ()) == (place == "backward")
            assert torch.equal(problem.weights, start) or torch.equal(problem.weights, after)
            optimizer.load_state_dict(optimizer.state_dict())
            loss = optimizer.step(problem.loss)
            assert optimizer.last_step.status == "ok" and problem.loss() < loss
        else:
            assert count > 1
            break


@each(RECORDING)
def test_an_exception_inside_record(make):
    problem = Problem()
    optimizer = make(problem.params)
    clean = global_state()
    with pytest.raises(ZeroDivisionError), optimizer.record():
        (100 * problem.loss()).backward()
        raise ZeroDivisionError
    assert global_state() == clean
    optimizer.zero_grad()
    with optimizer.record():
        problem.loss().backward()
    optimizer.step()
    assert torch.equal(problem.weights, trained(make, 1))
