"""The program that each of three ranks runs. It writes each case's outcome to a folder."""

import json
import math
import os
import sys
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import lrsfn
from lrsfn.curvature import costs
from lrsfn.optim import base
from tests.optimizers import BY_NAME, DEFAULTS, RECORDING, Problem, assert_same, flat, trained

CASES = {}
PAPER = BY_NAME["LRSFN-paper"]
SHARDED = [BY_NAME[f"LRSFN{suffix}"] for suffix in ("", "-momentum", "-armijo", "-adaptive")]


def case(variants=(PAPER,)):
    def register(function):
        for make in variants:
            CASES[f"{function.__name__}-{make.name}"] = function, make

    return register


class Share(Problem):
    """One rank's rows of the problem."""

    def __init__(self, *middle, group=None, wrap=True, dtype=torch.float64, **options):
        super().__init__(*middle, dtype=dtype)
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        self.x, self.y = self.x.chunk(ranks)[rank], self.y.chunk(ranks)[rank]
        if wrap:
            self.model = DistributedDataParallel(self.model, process_group=group, **options)


def alone(make, steps=4, problem=None):
    return trained(make, steps, problem, process_group=False)


def assert_identical(tensor, group=None):
    first = tensor.clone()
    dist.broadcast(first, group=group, group_src=0)
    assert torch.equal(tensor, first)


def run(optimizer, closure, steps=4):
    for _ in range(steps):
        optimizer.step(closure)


@case(BY_NAME.values())
def ddp_equals_one_process(make):
    share = Share()
    optimizer = make(share.params, seed=dist.get_rank())
    run(optimizer, share.backward_closure(optimizer))
    assert_identical(share.weights)
    assert_same(share.weights, alone(make))


@case()
def ranks_take_finite_differences_alike(make):
    share = Share()
    optimizer = make(share.params)
    run(optimizer, lrsfn.finite_differences(share.backward_closure(optimizer)))
    assert_identical(share.weights)
    assert_same(share.weights, alone(make), 1e-6)


@case(DEFAULTS)
def ddp_on_two_ranks_of_three(make):
    pair, _ = dist.new_subgroups_by_enumeration([[0, 1], [2]])
    share = Share(group=pair)
    run(make(share.params), share.loss)
    assert_identical(share.weights, pair)
    assert_same(share.weights, alone(make))


@case(DEFAULTS)
def named_group_with_uneven_batches(make):
    problem, rows = Problem(), [slice(0, 1), slice(1, 4), slice(4, 12)][dist.get_rank()]
    weight = 3 * (rows.stop - rows.start) / 12
    run(make(problem.params, process_group=dist.group.WORLD), lambda: weight * problem.loss(rows))
    assert_same(problem.weights, alone(make))


@case([variant for variant in DEFAULTS if variant in RECORDING])
def recorded_accumulation_without_sync(make):
    share = Share()
    optimizer = make(share.params)
    for _ in range(4):
        optimizer.zero_grad()
        with optimizer.record(), share.model.no_sync():
            (share.loss(slice(0, 2)) / 2).backward()
        with optimizer.record():
            (share.loss(slice(2, 4)) / 2).backward()
        optimizer.step()
    assert_same(share.weights, alone(make))


@case()
def ddp_options(make):
    for option in ("find_unused_parameters", "gradient_as_bucket_view", "static_graph"):
        for backward in (True, False):
            share = Share(**{option: True})
            optimizer = make(share.params)
            run(optimizer, share.backward_closure(optimizer) if backward else share.loss)
            assert_same(share.weights, alone(make))


@case([BY_NAME["LRSFN"]])
def compiled_ddp(make):
    share = Share()
    share.model = torch.compile(share.model, backend="eager")
    optimizer = make(share.params)
    run(optimizer, share.backward_closure(optimizer))
    assert_same(share.weights, alone(make))


@case()
def parameters_outside_the_ddp_module(make):
    share = Share(wrap=False)
    share.model[0] = DistributedDataParallel(share.model[0])
    optimizer = make(share.params)
    run(optimizer, share.backward_closure(optimizer))
    assert_same(share.weights, alone(make))


@case([PAPER, BY_NAME["FullBatchLRSFN"]])
def batch_norm_and_a_hessian_batch(make):
    share, thirds = Share(nn.BatchNorm1d(6)), Problem(nn.BatchNorm1d(6))
    optimizer, expected = make(share.params), make(thirds.params, process_group=False)
    for _ in range(3):
        optimizer.step(share.backward_closure(optimizer), lambda: share.loss(slice(3)))
        expected.step(
            lambda: sum(thirds.loss(slice(start, start + 4)) for start in (0, 4, 8)) / 3,
            lambda: sum(thirds.loss(slice(start, start + 3)) for start in (0, 4, 8)) / 3,
        )
    assert_same(share.weights, thirds.weights)


@case([BY_NAME["LRSFN"]])
def layers_that_would_be_compact_alone(make):
    def wide(rows, **options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(300, 300), nn.Tanh()).double()
        x, optimizer = torch.randn(3, 300).double()[rows], make(model.parameters(), **options)
        run(optimizer, lambda: model(x).sub(0.5).square().mean(), 2)
        return flat(model.parameters())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(costs, "tracing_pays", lambda *shapes: False)
        expected = wide(slice(None), process_group=False)
        patch.setattr(costs, "tracing_pays", lambda *shapes: True)
        for shard in (False, True):
            found = wide([dist.get_rank()], process_group=dist.group.WORLD, shard_basis=shard)
            assert_same(found, expected)


@case([BY_NAME["LRSFN"]])
def a_nan_curvature_on_one_rank_makes_all_go_on_without_it(make):
    for shard in (False, True):
        share = Share()
        optimizer = make(share.params, process_group=dist.group.WORLD, shard_basis=shard)

        def loss(share=share):
            zero = share.params[0] - share.params[0].detach()
            return share.loss() + (dist.get_rank() == 1 and zero.pow(1.5).sum())

        run(optimizer, loss)
        assert optimizer.last_step.status == "ok"
        assert optimizer.last_step.eigenvalues.isnan().all()
        assert_identical(share.weights)


@case([PAPER, *DEFAULTS])
def a_nan_on_one_rank_makes_all_skip(make):
    for deferred in (False, True):
        share = Share()
        optimizer, zero = make(share.params), share.params[0] - share.params[0].detach()
        faults = {"curvature": lambda z=zero: z.pow(1.5).sum(), "loss": lambda: math.nan}
        if make.name == "LRSFN":
            del faults["curvature"]
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
            patch.setattr(base, "_defers_checks", lambda device, d=deferred: d)
            for name, fault in faults.items():
                optimizer.step(lambda s=share, f=fault: s.loss() + (dist.get_rank() == 1 and f()))
                assert optimizer.last_step.status == f"non-finite {name}"
                assert torch.equal(share.weights, Problem().weights)
            optimizer.step(share.loss)
        assert optimizer.last_step.status == "ok"
        assert_identical(share.weights)


@case()
def refusals(make):
    world, rank = dist.group.WORLD, dist.get_rank()

    def refused(message, share, closure=None, **options):
        before = share.weights
        with pytest.raises((RuntimeError, ValueError), match=message):
            make(share.params, **options).step(closure or share.loss)
        assert torch.equal(share.weights, before)

    refused("process_group=False if each rank", Share(wrap=False))
    refused("same process_group", Share(), process_group=False)
    refused("cannot skip a step alone", Share(), lambda: None)
    refused(r"options differ between rank 0 and ranks \[2\]", Share(), rank=3 + rank // 2)
    refused("needs the ranks", Share(), shard_basis=True)
    unequal = Share(wrap=False)
    unequal.params[0].data += rank
    refused("weights differ", unequal, process_group=world)
    late = Share(wrap=False)
    late.params[0].requires_grad_(False)
    late.model = DistributedDataParallel(late.model)
    late.params[0].requires_grad_(True)
    refused("gradients differ", late, lambda: late.loss().backward())


@case()
def fsdp_is_refused(make):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(Problem().model, mesh=init_device_mesh("cpu", (3,)))
    with pytest.raises(TypeError, match="FSDP"):
        make(model.parameters())


@case(SHARDED)
def sharded_basis(make):
    for dtype, backend, tolerance in [(torch.float64, "cpp", 1e-9), (torch.float32, "torch", 1e-4)]:
        share = Share(dtype=dtype)
        optimizer = make(
            share.params, process_group=dist.group.WORLD, shard_basis=True, backend=backend
        )
        run(optimizer, share.loss)
        assert optimizer._parts.direction.preconditioner.basis.shape[1] == math.ceil(44 / 3)
        assert_identical(share.weights)
        assert_same(share.weights, alone(make, 4, Problem(dtype=dtype)), tolerance)


@case()
def a_basis_too_small_to_shard(make):
    share, whole = Share(), Problem()
    run(make(share.params, rank=20, process_group=dist.group.WORLD, shard_basis=True), share.loss)
    assert_same(share.weights, trained(make, 4, whole, rank=20, process_group=False))


@case([BY_NAME["LRSFN-momentum"]])
def sharded_checkpoint_on_any_number_of_ranks(make):
    world, share = dist.group.WORLD, Share()
    optimizer = make(share.params, process_group=world, shard_basis=True)
    run(optimizer, share.loss, 2)
    with pytest.raises(RuntimeError, match="consolidate_state_dict"):
        optimizer.state_dict()
    optimizer.consolidate_state_dict(to=1)
    saved = [optimizer.state_dict() if dist.get_rank() == 1 else None]
    dist.broadcast_object_list(saved, 1)
    pair, _ = dist.new_subgroups_by_enumeration([[0, 1], [2]])
    results = []
    for group, shard in [(world, True), (world, False), (pair, True)]:
        resumed = Share(group=group)
        resumed.model.load_state_dict(share.model.state_dict())
        loaded = make(resumed.params, process_group=group, shard_basis=shard)
        loaded.load_state_dict(saved[0])
        run(loaded, resumed.loss, 3)
        assert_same(resumed.weights, alone(make, 5))
        results.append(resumed.weights)
    run(optimizer, share.loss, 3)
    assert torch.equal(results[0], share.weights)


@case(DEFAULTS)
def a_single_process_checkpoint_resumes_on_three(make):
    problem, share = Problem(), Share()
    single, optimizer = make(problem.params, process_group=False), make(share.params)
    run(single, problem.loss, 2)
    share.model.module.load_state_dict(problem.model.state_dict())
    optimizer.load_state_dict(single.state_dict())
    run(optimizer, share.loss, 2)
    assert_same(share.weights, alone(make))


@case()
def a_dead_rank_gives_an_error(make):
    """The last case: rank 2 leaves in the middle of a step."""
    share = Share(wrap=False)
    optimizer = lrsfn.LRSFN(share.params, process_group=dist.group.WORLD)
    with pytest.raises(RuntimeError):
        optimizer.step(share.loss, lambda: os._exit(0) if dist.get_rank() == 2 else share.loss())
    assert torch.equal(share.weights, Problem().weights)


def main(folder):
    dist.init_process_group("gloo", timeout=timedelta(seconds=float(sys.argv[2])))
    outcomes = {}
    for name, (function, make) in CASES.items():
        try:
            dist.barrier()
            function(make)
            outcomes[name] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
        (folder / f"{dist.get_rank()}.json").write_text(json.dumps(outcomes))
    # The group is broken by now, and cannot be shut down in order.
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
