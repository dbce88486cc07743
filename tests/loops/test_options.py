"""An option in a group is honoured or refused, whenever it is set."""

import pytest
import torch
from torch.optim import lr_scheduler, swa_utils

import lrsfn
from tests.optimizers import (
    BY_NAME,
    DEFAULTS,
    Problem,
    assert_equal_states,
    each,
    snapshot,
    trained,
)

FOREIGN = {"maximize": True, "amsgrad": True, "max_iter": 20, "nesterov": True, "momentum": 0.9}
FOREIGN |= {"betas": (0.9, 0.99), "fused": True, "line_search_fn": "strong_wolfe", "cg_steps": 3}
FOREIGN |= {"shard_basis": True, "decoupled_weight_decay": False, "ns_steps": 5}


@each(DEFAULTS)
def test_an_option_that_is_not_honoured_is_refused(make):
    problem = Problem()
    optimizer = make(problem.params[:2])
    before = snapshot(optimizer)
    for name in FOREIGN.keys() - make.kind.allowed.keys():
        option, refusal = {name: FOREIGN[name]}, f"{name}=.*{make.kind.__name__} does not honour"
        with pytest.raises(ValueError, match=refusal):
            make([{"params": problem.params} | option])
        with pytest.raises(ValueError, match=refusal):
            optimizer.add_param_group({"params": problem.params[2:]} | option)
        with pytest.raises(ValueError, match=refusal):
            optimizer.load_state_dict(
                before | {"param_groups": [before["param_groups"][0] | option]}
            )
        optimizer.param_groups[0] |= option
        with pytest.raises(ValueError, match=refusal):
            optimizer.step(problem.loss)
        del optimizer.param_groups[0][name]
    assert torch.equal(problem.weights, Problem().weights)
    assert_equal_states(snapshot(optimizer), before)


@each(DEFAULTS)
def test_harmless_values_and_other_keys_pass(make):
    harmless = {"maximize": False, "foreach": None, "dampening": 0, "decoupled_weight_decay": True}
    problem = Problem()
    optimizer = make([{"params": problem.params, "name": "all", "lr_scale": 0.5} | harmless])
    for _ in range(2):
        optimizer.step(problem.loss)
        optimizer.load_state_dict(optimizer.state_dict())
    assert torch.equal(problem.weights, trained(make, 2))
    optimizer.param_groups[0]["maximize"] = True
    with pytest.raises(ValueError, match="maximize=True"):
        optimizer.step(problem.loss)


@each([BY_NAME["LRSFN"], BY_NAME["AdamLRSFN"]])
@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, [0.01, 0.02], total_steps=9),
        lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.001, 0.01),
        lambda optimizer: swa_utils.SWALR(optimizer, 0.01),
    ],
)
def test_schedulers_add_their_keys(make, schedule):
    problem = Problem()
    optimizer = make([{"params": problem.params[:2]}, {"params": problem.params[2:]}])
    scheduler, start = schedule(optimizer), problem.loss()
    for _ in range(3):
        optimizer.step(problem.loss)
        scheduler.step()
    assert problem.loss() < start


@pytest.mark.parametrize("group", [0, 1])
def test_a_shared_option_changes_in_every_group_or_in_none(group):
    problem = Problem()
    groups = [{"params": problem.params[:2]}, {"params": problem.params[2:]}]
    optimizer = lrsfn.LRSFN(groups, rank=3, refresh_every=1)
    optimizer.step(problem.loss)
    optimizer.param_groups[group]["rank"] = 5
    for attempt in (lambda: optimizer.step(problem.loss), optimizer.record().__enter__):
        with pytest.raises(ValueError, match=r"rank is . in one group"):
            attempt()
    optimizer.param_groups[1 - group]["rank"] = 5
    optimizer.step(problem.loss)
    assert len(optimizer.last_step.eigenvalues) == 5
    optimizer.param_groups[0]["rank"] = optimizer.param_groups[1]["rank"] = -1
    with pytest.raises(ValueError, match="rank=-1 is not allowed"):
        optimizer.step(problem.loss)


@pytest.mark.parametrize("option", [{"seed": 5}, {"history_size": 8}])
def test_an_option_that_the_state_is_built_with_takes_effect_later(option):
    make, problem, plain = BY_NAME["FullBatchLRSFN"], Problem(), Problem()
    optimizer = make(problem.params)
    optimizer.step(problem.loss)
    plain.model.load_state_dict(problem.model.state_dict())
    optimizer.param_groups[0] |= option
    for _ in range(4):
        optimizer.step(problem.loss)
    assert torch.equal(problem.weights, trained(make, 4, plain, **option))


def test_a_rank_of_zero_set_later_drops_the_curvature():
    problem = Problem()
    optimizer = BY_NAME["AdamLRSFN"](problem.params)
    optimizer.step(problem.loss)
    optimizer.param_groups[0]["rank"] = 0
    optimizer.step(problem.loss)
    state = optimizer.state_dict()["lrsfn"]["direction"]
    assert state["preconditioner"]["factors"] == [None] * 4 and state["steps"].eq(2).all()


@each(DEFAULTS)
@pytest.mark.parametrize("name", ["lr", "weight_decay"])
def test_a_negative_rate_set_later_is_refused(make, name):
    problem = Problem()
    optimizer = make(problem.params)
    optimizer.step(problem.loss)
    group, before = optimizer.param_groups[0], snapshot(optimizer)
    kept = group[name]
    for value in (-0.1, -1e-8, torch.tensor(-0.1)):
        group[name] = value
        with pytest.raises(ValueError, match=f"{name}=-.* is not allowed"):
            optimizer.step(problem.loss)
    group[name] = kept
    assert_equal_states(snapshot(optimizer), before)
    optimizer.step(problem.loss)
    assert torch.equal(problem.weights, trained(make, 2))


@each(DEFAULTS)
@pytest.mark.parametrize("rounded", [{"lr": -1e-17}, {"lr": -1e-8, "initial_lr": 0.1}])
def test_a_rate_that_rounding_made_negative_is_zero(make, rounded):
    def stepped(rates):
        problem = Problem()
        optimizer = make([{"params": problem.params[:2]}, {"params": problem.params[2:]}])
        optimizer.param_groups[0] |= rates
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.step(problem.loss)
        return problem.weights

    assert torch.equal(stepped(rounded), stepped({"lr": 0.0}))
