"""When a full-batch run sketches the Hessian, and at what rank: from counted work and progress."""

from dataclasses import asdict, dataclass, field
from typing import Any

LOWEST_RANK, HIGHEST_RANK = 4, 16
# Iterations between sketches, for each unit of rank. A product costs about two gradients, so a
# sketch costs 4 iterations for each: between a third and a fiftieth of the work.
SHORTEST, LONGEST, GRADIENTS_PER_RANK = 8, 200, 4
WINDOW = 16


@dataclass
class RefreshSchedule:
    """Sketches more while they speed the descent by more than they cost, and less otherwise."""

    rank: int = LOWEST_RANK
    spacing: int = 2 * SHORTEST
    age: int = 0
    gain_before: float | None = None
    losses: list[float] = field(default_factory=list)

    def is_due(self, refresh_every: int | str) -> bool:
        interval = refresh_every if isinstance(refresh_every, int) else self.spacing * self.rank
        return self.age >= interval

    def sketched(self) -> None:
        self.age, self.gain_before = 0, self._gain()

    def moved(self, loss: float) -> None:
        self.age, self.losses = self.age + 1, [*self.losses[-WINDOW:], loss]
        gain = self._gain()
        if self.age != WINDOW or self.gain_before is None or gain is None:
            return
        if gain <= self.gain_before * (1 + GRADIENTS_PER_RANK * self.rank / WINDOW):
            self.spacing = min(2 * self.spacing, LONGEST)
        elif self.spacing > SHORTEST:
            self.spacing = max(self.spacing // 2, SHORTEST)
        else:
            self.rank = min(2 * self.rank, HIGHEST_RANK)

    def _gain(self) -> float | None:
        return self.losses[0] - self.losses[-1] if len(self.losses) > WINDOW else None

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state, losses=list(state["losses"]))
