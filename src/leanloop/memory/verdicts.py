"""Which growth counts as a finding, and when it is sure enough to be announced."""

import logging
from dataclasses import dataclass
from functools import partial

from . import findings
from .diagnosis import Diagnosis
from .explanations import Explanation
from .findings import A_DAY, Finding, Sample

log = logging.getLogger(__name__)

SETTLING_SECONDS = 30  # no finding is announced mid-run on less history than this


@dataclass(frozen=True)
class Situation:
    history: list[Sample]
    room: dict[str, int]  # how much more each part may take
    held: int
    minutes_left: float | None  # if the run's end is known
    starved: list[Finding]
    is_warming_up: bool

    @property
    def seconds(self) -> float:
        return self.history[-1].seconds - self.history[0].seconds if self.history else 0

    @property
    def horizon(self) -> float:
        """How many minutes ahead growth can still matter, with a wide margin."""
        if self.minutes_left is None:
            return max(A_DAY, 2 * self.seconds / 60)
        return 2 * self.minutes_left


class Verdicts:
    def __init__(self, diagnosis: Diagnosis) -> None:
        self._diagnosis = diagnosis
        self._found: dict[str, Finding] = {}
        self._events: dict[str, Finding] = {}  # reported from outside, and never withdrawn
        self._announced: set[tuple[str, str | None]] = set()

    def all(self) -> list[Finding]:
        return list((self._found | self._events).values())

    def add_event(self, finding: Finding) -> None:
        self._announce(finding)
        self._events[finding["kind"]] = finding

    def explanations(self, room: dict[str, int]) -> list[Explanation]:
        return self._diagnosis.explanations(partial(findings.forecast, room))

    def judge(self, now: Situation, is_final: bool) -> None:
        # What has been freed since did grow. What has levelled off was a cache filling.
        found = {kind: each for kind, each in self._found.items() if self._stands(each, now)}
        has_lasted = is_final or now.seconds > SETTLING_SECONDS
        if is_final or (has_lasted and not now.is_warming_up):
            steady = findings.growth(now.history, now.room, now.held, self._cause, now.horizon)
            found |= {finding["kind"]: finding for finding in steady}
        if has_lasted:
            found |= {finding["kind"]: finding for finding in now.starved}
        lasting = set(found)
        for each in self.explanations(now.room):
            # An unsure one may name growth that has no name, but not displace another culprit.
            known = found.get(kind := each.finding["kind"])
            is_open = known and known["culprit"] in (None, each.finding["culprit"])
            if is_open or (each.stands_alone and _matters(each, now)):
                found[kind] = each.finding
            if is_final or each.seconds > SETTLING_SECONDS:
                lasting.add(kind)
        self._found = {k: f for k, f in found.items() if not self._is_harmless(f, found, now)}
        for kind in lasting & self._found.keys():
            self._announce(self._found[kind])

    def _stands(self, finding: Finding, now: Situation) -> bool:
        part = finding["kind"].removesuffix("_growth")
        is_level = part in findings.PARTS and findings.is_level(now.history, part)
        return (finding["kind"], finding["culprit"]) in self._announced and not is_level

    def _cause(self, part: str) -> str | None:
        reason = self._diagnosis.why_unnamed()
        usual = reason and f"{findings.PARTS[part][1]} {reason}"
        return self._diagnosis.without_a_name(part) or usual

    def _is_harmless(self, finding: Finding, found: dict[str, Finding], now: Situation) -> bool:
        if finding["culprit"]:
            return False
        part, main = finding["kind"].removesuffix("_growth"), found.get("main_growth")
        # Each shared page that a growing main process writes to is left to its workers alone.
        if part == "workers" and main and main["culprit"]:
            return not self._diagnosis.without_a_name(part)
        return self._diagnosis.will_level_off(part, now.room["main"])

    def _announce(self, finding: Finding) -> None:
        if (key := (finding["kind"], finding["culprit"])) not in self._announced:
            self._announced.add(key)
            log.warning(finding["message"])


def _matters(named: Explanation, now: Situation) -> bool:
    """A leak with a name is a fault that a longer run would meet, so a day always counts."""
    horizon, room = max(A_DAY, now.horizon), now.room[named.part]
    return not named.rate or findings.matters(named.rate, named.seconds, room, now.held, horizon)
