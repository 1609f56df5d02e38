"""How far a run has come, and which phase it is in."""

import math
from dataclasses import dataclass
from enum import Enum, auto


class Phase(Enum):
    CHECKING = auto()  # nothing is written yet, so a refused resume leaves the run as it was
    SETTING_UP = auto()  # up to here, a signal stops the run at once
    BETWEEN_STEPS = auto()  # the only phase whose state is consistent and may be saved
    IN_STEP = auto()
    OUTSIDE_STEPS = auto()  # in the rest of someone's own loop, such as its validation
    SAVING = auto()
    ENDING = auto()


@dataclass
class Progress:
    step: int = 0
    validated_step: int = 0
    best_step: int | None = None
    best: dict[str, float] | None = None  # the validation scores at `best_step`
    stale: int = 0  # validations since the metric last improved

    def add_validation(self, scores: dict[str, float], metric: str, higher_is_better: bool) -> bool:
        """Returns whether these weights are the best so far. A tie goes to the later ones."""
        gain = 1.0
        if scores and self.best:
            gain = (scores[metric] - self.best[metric]) * (1 if higher_is_better else -1)
            if math.isnan(gain):  # an undefined score replaces only another one
                gain = 1 if math.isnan(self.best[metric]) else -1
        self.validated_step, self.stale = self.step, 0 if gain > 0 else self.stale + 1
        if gain >= 0:
            self.best_step, self.best = self.step, scores
        return gain >= 0
