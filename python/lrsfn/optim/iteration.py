"""The moves within one step: direction, length, update."""

from torch import Tensor

from lrsfn.curvature import Evaluation
from lrsfn.optim.parts import Direction, Length, Step
from lrsfn.optim.status import Halt, Status


def iterate(
    step: Step, first: Evaluation | None, direction: Direction, length: Length
) -> tuple[float | Tensor, int]:
    """Returns the last step size and the number of moves; the guard gets the reason for a halt."""
    size: float | Tensor = 0.0
    moves, whole = 0, True  # whether the direction's state is between two changes
    try:
        if first is None:
            raise Halt(Status.SKIPPED)
        point = step.checked(first)
        while moves < step.options.get("max_iter", 1):
            try:
                whole = False
                proposal = direction.propose(step, point)
                whole = True
                move = length.move(step, point, proposal)
            except Halt as halt:
                if direction.recover(step, halt.status):
                    continue
                raise
            whole = False
            direction.accept(step, point, move)
            size, moves, point = move.size, moves + 1, move.arrival or point
    except Halt as halt:
        step.guard.status = halt.status
    except BaseException:
        if not whole:
            direction.interrupted()
        raise
    if moves and length.searches:
        step.weights.decay()
    return size, moves
