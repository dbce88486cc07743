import pytest
import torch

from lrsfn.optim.checkpoint import FORMAT_VERSION
from tests.checkpoints.write_fixtures import FIXTURES
from tests.optimizers import BY_NAME, Problem, assert_equal_states


def test_every_optimizer_has_a_fixture_of_the_current_format():
    written = {path.stem for path in FIXTURES.glob(f"version_{FORMAT_VERSION}/*.pt")}
    assert written >= set(BY_NAME), "run python -m tests.checkpoints.write_fixtures"


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("*/*.pt")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_a_released_checkpoint_resumes(path):
    saved, problem = torch.load(path, weights_only=True), Problem()
    problem.model.load_state_dict(saved["model"])
    optimizer = BY_NAME[path.stem].kind(problem.params)
    optimizer.load_state_dict(saved["optimizer"])
    if saved["optimizer"]["lrsfn"]["format_version"] == FORMAT_VERSION:
        assert_equal_states(optimizer.state_dict()["lrsfn"], saved["optimizer"]["lrsfn"])
    before = problem.loss()
    for _ in range(4):
        optimizer.step(problem.loss)
        assert optimizer.last_step.status == "ok"
    assert problem.loss() < before


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("version_1/*.pt")), ids=lambda p: p.stem)
def test_the_first_format_keeps_all_of_its_direction(path):
    saved = torch.load(path, weights_only=True)["optimizer"]
    optimizer = BY_NAME[path.stem].kind(Problem().params)
    optimizer.load_state_dict(saved)
    old, new = saved["lrsfn"]["direction"], optimizer.state_dict()["lrsfn"]["direction"]
    assert_equal_states({name: new[name] for name in old}, old)
