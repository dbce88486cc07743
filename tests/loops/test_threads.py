"""A step leaves other threads their random numbers, and the process its flags."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils import _python_dispatch
from torch.utils.checkpoint import checkpoint

from lrsfn.curvature import Layout, Replay, replay, second_order
from lrsfn.curvature.private_draws import PrivateDraws
from lrsfn.curvature.traced.operator import _paused_collector
from tests.loops.test_interruption import global_state
from tests.loops.test_models import Apply
from tests.optimizers import BY_NAME, Problem, assert_same, each, trained

FULL_BATCH, PAPER = BY_NAME["FullBatchLRSFN"], BY_NAME["LRSFN-paper"]
PATIENCE = 60


@pytest.fixture
def elsewhere():
    """Runs a function in another thread, which lives throughout the test."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield lambda function: pool.submit(function).result(PATIENCE)


@each([FULL_BATCH, BY_NAME["LRSFN-armijo"], BY_NAME["NewtonCG"]])
@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("quiet_steps", [0, 1])
def test_no_draw_of_another_thread_repeats(make, dropout, quiet_steps, elsewhere):
    problem, drawn, masks = Problem(nn.Dropout(dropout), nn.Dropout(dropout)), [], []
    optimizer = make(problem.params)
    for _ in range(quiet_steps):
        optimizer.step(problem.loss)

    def draw(*ignored):
        drawn.append(elsewhere(lambda: torch.rand((), dtype=torch.float64).item()))

    for layer in problem.model[:3]:
        layer.register_forward_hook(draw)
    problem.model[2].register_forward_hook(lambda module, x, y: masks.append(y == 0))
    for _ in range(3):
        masks.clear()
        optimizer.step(problem.loss)
        draw()
        assert len(masks) > 1 and all(torch.equal(mask, masks[0]) for mask in masks)
    assert len(set(drawn)) == len(drawn)


def reseeding(h):
    torch.manual_seed(3)
    return h + torch.rand_like(h)


RANDOM_LAYERS = {
    "dropout": nn.functional.dropout,
    "fused dropout": lambda h: torch.native_dropout(h, 0.3, True)[0],
    "in place": lambda h: nn.functional.rrelu(h.clone(), training=True, inplace=True),
    "factories": lambda h: h[:, torch.randperm(6)] + torch.randn(6) + torch.randint(2, (6,)),
    "distributions": lambda h: (
        torch.distributions.Normal(h, 0.1).rsample() + torch.poisson(h * 0 + 1)
    ),
    "own generator": lambda h: h + torch.rand(6, generator=torch.Generator().manual_seed(1)),
    "checkpointed": lambda h: checkpoint(nn.Dropout(), h, use_reentrant=False),
    "reseeding": reseeding,
    "compiled": torch.compile(lambda h: nn.functional.dropout(h.sin()), backend="aot_eager"),
}


@pytest.mark.parametrize("layer", RANDOM_LAYERS)
def test_a_run_is_the_same_alone_and_among_threads(layer, monkeypatch):
    def run(alone):
        monkeypatch.setattr(replay, "_is_alone", lambda: alone)
        torch.manual_seed(0)
        return trained(FULL_BATCH, 3, Problem(Apply(RANDOM_LAYERS[layer]))), torch.get_rng_state()

    (expected, alone), (found, state) = run(True), run(False)
    assert_same(found, expected)
    assert torch.equal(state, alone)
    if layer not in ("distributions", "in place"):  # their draws vary in number
        problem = Problem(Apply(RANDOM_LAYERS[layer]))
        torch.manual_seed(0)
        for _ in range(3):
            problem.loss().backward()
        assert torch.equal(state, torch.get_rng_state())


def test_a_closure_that_starts_to_draw_keeps_its_masks(elsewhere):
    problem, masks = Problem(nn.Dropout()), []
    optimizer = FULL_BATCH(problem.params)
    problem.model.eval()
    optimizer.step(problem.loss)
    problem.model.train()
    problem.model[1].register_forward_hook(lambda module, x, y: masks.append(y == 0))
    optimizer.step(problem.loss)
    assert len(masks) > 1 and masks[0].any() and all(torch.equal(m, masks[0]) for m in masks)


def test_a_closure_that_draws_nothing_is_watched_once(elsewhere):
    problem, watched = Problem(), []
    optimizer = FULL_BATCH(problem.params)
    problem.model.register_forward_hook(
        lambda *ignored: watched.append(torch._C._len_torch_dispatch_stack())
    )
    for _ in range(3):
        optimizer.step(problem.loss)
    assert watched[0] == sum(watched) == 1


def test_the_generator_of_the_parameters_gpu_is_replayed(monkeypatch):
    states = {index: torch.tensor(10 * index) for index in range(3)}
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda gpu: states[gpu.index].clone())
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda new, gpu: states[gpu.index].copy_(new))

    def draw():
        return int(states[1].add_(1)), int(states[0].add_(1))

    own = Replay(torch.device("cuda", 1))
    with own.first():
        assert draw() == (11, 1)
    with own.again():
        assert draw() == (11, 2)
    assert (states[1], states[0]) == (11, 2)
    with Replay().again():
        draw()
    assert (states[1], states[0]) == (11, 2)


def test_an_optimizer_replays_on_its_parameters_device(monkeypatch):
    asked = []
    monkeypatch.setattr(replay, "_gpus", lambda device: asked.append(device) or [])
    for make in (FULL_BATCH, PAPER):
        trained(make, 1)
    assert set(asked) == {Layout(Problem().params).device}


def whole_state():
    patched = [torch.lstm, torch._VF.lstm, torch.random.default_generator]
    flags = [torch.backends.cudnn.enabled, _python_dispatch.is_in_torch_dispatch_mode()]
    return global_state() + patched + flags


def overlap(first, second):
    """Each is called with a function to pause in. They begin in order, and end in that order."""
    first_in, second_in = threading.Event(), threading.Event()
    with ThreadPoolExecutor(2) as pool:
        early = pool.submit(first, lambda: first_in.set() or second_in.wait(PATIENCE))
        assert first_in.wait(PATIENCE)
        late = pool.submit(second, lambda: second_in.set() or early.result(PATIENCE))
        return early.result(), late.result()


@each([PAPER, BY_NAME["LRSFN-armijo"]])
def test_overlapping_steps_restore_everything(make):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, slope):
            return 3 * slope * ctx.saved_tensors[0] ** 2

    def train(pause, lstm):
        def pausing(h):
            # This pauses inside the recurrent call, where the most is changed.
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
                return Cube.apply(lstm(h)[0])

        def pack(tensor):
            if not flash:
                pause()
                flash.append(
                    torch.backends.cuda.flash_sdp_enabled() or torch.backends.mkldnn.enabled
                )
            return tensor.detach()

        flash = []
        weights = trained(make, 1, Problem(Apply(pausing)))
        assert flash == [False]
        return weights

    lstm, clean = nn.LSTM(6, 6).double().requires_grad_(False), whole_state()
    results = overlap(*[lambda pause: train(pause, lstm)] * 2)
    assert whole_state() == clean and not hasattr(Cube.forward, "__wrapped__")
    for weights in results:
        assert_same(weights, train(int, lstm))


def test_overlapping_passes_keep_hooks_silent_and_restore_them():
    w, clean = torch.ones(1, requires_grad=True), whole_state()
    w.register_hook(lambda slope: 3 * slope)

    def differentiate(pause):
        hooks = second_order.parameter_hooks([w])
        with second_order.silenced(hooks), _paused_collector, PrivateDraws(None):
            pause()
            return torch.autograd.grad(w.sum(), w)[0].item()

    assert overlap(differentiate, differentiate) == (1, 1)
    assert torch.autograd.grad(w.sum(), w)[0] == 3 and whole_state() == clean
