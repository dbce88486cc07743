"""A checkpoint that is damaged anywhere is refused, and nothing changes."""

import pytest
import torch
from torch import nn

import lrsfn
from lrsfn.curvature import costs
from tests.checkpoints.test_resume import started
from tests.optimizers import BY_NAME, assert_equal_states, each, snapshot


def damaged(value):
    """Copies of `value` with one fault each, and where it is."""
    if isinstance(value, torch.Tensor):
        yield "cast", value.to(torch.float16 if value.is_floating_point() else torch.int32)
        yield "with an axis more", value[None]
        for axis in range(value.ndim):
            if value.shape[axis]:
                yield f"cut on axis {axis}", value.narrow(axis, 0, value.shape[axis] - 1)
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield f"without {key}", {k: v for k, v in value.items() if k != key}
            if key not in ("losses", "onednn_graphs"):  # of any length
                yield from ((f"{key} {where}", value | {key: bad}) for where, bad in damaged(inner))
    elif isinstance(value, list) and value:
        yield "shortened", value[:-1]
        for index, inner in enumerate(value):
            for where, bad in damaged(inner):
                yield f"{index} {where}", [*value[:index], bad, *value[index + 1 :]]


def check_every_damage(optimizer):
    before, parts, accepted = snapshot(optimizer), optimizer._parts, []
    for where, bad in damaged(snapshot(optimizer)):
        try:
            optimizer.load_state_dict(bad)
        except ValueError:
            continue
        accepted.append(where)
    assert not accepted and optimizer._parts is parts
    assert_equal_states(snapshot(optimizer), before)
    optimizer.load_state_dict(before)


@each(BY_NAME.values())
def test_damage_anywhere(make):
    check_every_damage(started(make, steps=1)[1])


def test_damage_to_compact_coordinates(monkeypatch):
    monkeypatch.setattr(costs, "tracing_pays", lambda *shapes: True)
    model = nn.Sequential(nn.Embedding(400, 300), nn.Linear(300, 300), nn.Tanh())
    optimizer = lrsfn.LRSFN(model.parameters(), rank=3)
    optimizer.step(lambda: model(torch.tensor([3, 7])).sub(0.5).square().mean())
    saved = optimizer.state_dict()["lrsfn"]["direction"]["preconditioner"]["coordinates"]
    assert {"Rows", "Factored"} <= {part["kind"] for part in saved["parts"]}
    check_every_damage(optimizer)


def test_the_error_gives_the_place():
    _, optimizer = started(BY_NAME["AdamLRSFN"])
    saved = snapshot(optimizer)
    saved["lrsfn"]["direction"]["first"] = torch.zeros(43, dtype=torch.float64)
    with pytest.raises(ValueError, match=r"\['direction'\]\['first'\] is .*\(43,\), not .*\(44,\)"):
        optimizer.load_state_dict(saved)


@pytest.mark.parametrize("basis_dtype", [None, torch.bfloat16])
def test_estimates_inherited_from_another_dtype_are_no_damage(basis_dtype):
    problem, optimizer = started(BY_NAME["AdamLRSFN"], dtype=torch.float32, basis_dtype=basis_dtype)
    optimizer.load_state_dict(snapshot(optimizer))
    problem.model.double()
    optimizer.step(lambda: None)
    before = snapshot(optimizer)
    assert before["lrsfn"]["direction"]["preconditioner"]["roots"][0].dtype != torch.float64
    optimizer.load_state_dict(before)
    assert_equal_states(snapshot(optimizer), before)
