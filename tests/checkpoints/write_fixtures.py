"""python -m tests.checkpoints.write_fixtures saves the current format of each optimizer.

A file that exists is kept: it stands for the checkpoints that users hold.
"""

from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only

from lrsfn.optim.checkpoint import FORMAT_VERSION
from tests.optimizers import BY_NAME, Problem

FIXTURES = Path(__file__).parent / "fixtures"


def write(make, path):
    problem = Problem()
    optimizer = make(problem.params)
    optimizer.step(problem.loss)
    saved = {"model": problem.model.state_dict(), "optimizer": optimizer.state_dict()}
    # A clone leaves out a block's padding, which is uninitialised.
    torch.save(tree_map_only(torch.Tensor, torch.clone, saved), path)


if __name__ == "__main__":
    folder = FIXTURES / f"version_{FORMAT_VERSION}"
    folder.mkdir(parents=True, exist_ok=True)
    for name, make in BY_NAME.items():
        if not (folder / f"{name}.pt").exists():
            write(make, folder / f"{name}.pt")
