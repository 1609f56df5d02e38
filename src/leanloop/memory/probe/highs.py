"""When a process's size calls for a note of the running line, or for a look at its variables."""

from collections.abc import Callable
from time import monotonic

from .stacks import Place

MIB = 2**20
RECENT_SECONDS, LEAST_RISE, LEAST_UNSEEN = 2, MIB // 4, 16 * MIB
# A look is due at so many times the size of the last one: at once, or when the rise has ended.
AT_ONCE, ONCE_LEVEL, AFTER_A_DIP = 1.5, 1.1, 1.01
SAVED_SECONDS, SHARE = 1.0, 0.005  # looks of the second kind may take so long, plus this share
SURGE = 512 * MIB  # more than imports take
RETRIES, RETRY_SECONDS = 2, 3


class Highs:
    def __init__(self, level: int, known_rise: int = 0) -> None:
        """A worker needs no look at a rise that another has had, or each new one would take one."""
        self._level = self._highest = self._noted_level = level
        self._looked_level, self._has_dipped = level + known_rise, False
        self.dips = 0  # what was looked at before a dip may have been freed in it
        self._rise = self._rise_before = self._retries = 0  # in the last tick, and the one before
        self._noted_at = self._looked_at = monotonic()
        self._credit = SAVED_SECONDS
        self._noted_place: Place | None = None
        self._looked_place: Place | None = None

    def is_new_high(self, level: int) -> bool:
        """Of the last seconds. The whole tree's peak may come below this process's own."""
        self._rise_before, self._rise = self._rise, level - self._level
        self._level, self._highest = level, max(self._highest, level)
        if not self._has_dipped and level < self._looked_level / AT_ONCE:
            self._has_dipped, self.dips = True, self.dips + 1
        is_stale = monotonic() > self._noted_at + RECENT_SECONDS
        if is_high := is_stale or level > self._noted_level + LEAST_RISE:
            self._noted_at, self._noted_level = monotonic(), level
        else:
            self._noted_place = None
        return is_high

    def blamed(self, place: Place | None) -> Place | None:
        """The end of a line's rise is seen only once the next line has begun."""
        before, self._noted_place = self._noted_place, place
        return before if before and MIB < self._rise < 2 * self._rise_before else place

    @property
    def is_surging(self) -> bool:
        return self._level > self._looked_level + SURGE

    def wants_a_look(self, place: Callable[[], Place | None]) -> bool:
        if self._level < self._highest / ONCE_LEVEL:
            return False
        unseen = self._level - self._looked_level
        if unseen > 4 * LEAST_UNSEEN and self._level > AT_ONCE * self._looked_level:
            return True
        if self._credit_now() <= 0:
            return False
        is_higher = (
            self._level > (AFTER_A_DIP if self._has_dipped else ONCE_LEVEL) * self._looked_level
        )
        if is_higher and (unseen > LEAST_UNSEEN or self._has_dipped) and self._rise < MIB:
            return True
        # What a line is building has no name until the next line, which may be the fatal one.
        is_soon = monotonic() < self._looked_at + RETRY_SECONDS
        return bool(self._retries) and is_soon and place() != self._looked_place

    def looked(self, place: Place | None, own_bytes: int, seconds: float) -> None:
        """Any look counts. `own_bytes` is what it has found in the user's own variables."""
        if self._level < self._highest / ONCE_LEVEL:
            return
        is_higher = self._level > max(
            ONCE_LEVEL * self._looked_level, self._looked_level + 4 * LEAST_UNSEEN
        )
        self._retries = RETRIES if is_higher or self._has_dipped else max(0, self._retries - 1)
        if own_bytes > 0.75 * self._level:
            self._retries = 0
        self._credit = self._credit_now() - (seconds if self._rise < MIB else 0)
        self._looked_level, self._has_dipped = max(self._looked_level, self._level), False
        self._looked_at, self._looked_place = monotonic(), place

    def _credit_now(self) -> float:
        return min(SAVED_SECONDS, self._credit + SHARE * (monotonic() - self._looked_at))
