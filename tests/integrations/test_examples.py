import re
import runpy
from pathlib import Path

import pytest

from tests.distributed.test_ranks import launch

EXAMPLES = Path(__file__).parents[2] / "examples"


def losses(output):
    return [float(re.search(rf"loss {when}: (\S+)", output)[1]) for when in ("before", "after")]


@pytest.mark.parametrize(
    ("script", "needs", "share"),
    [
        ("train_with_lightning", "lightning", 0.1),
        ("train_with_accelerate", "accelerate", 0.1),
        pytest.param("fine_tune_with_lora", "peft", 1.0, marks=pytest.mark.exhaustive),
    ],
)
def test_the_loss_falls(script, needs, share, capsys):
    pytest.importorskip(needs)
    runpy.run_path(str(EXAMPLES / f"{script}.py"), run_name="__main__")
    before, after = losses(capsys.readouterr().out)
    assert after < share * before


@pytest.mark.exhaustive
def test_the_loss_falls_on_two_ranks():
    result = launch(2, EXAMPLES / "train_with_ddp.py")
    assert result.returncode == 0, result.stderr[-5000:]
    before, after = losses(result.stdout)
    assert after < 0.5 * before
