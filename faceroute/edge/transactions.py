"""When an edge device makes an attempt. Only frame quality decides that, and a transaction's attempts share one FMR."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from faceroute.pipeline.tracking import Track

#: A frame with at least this quality score is sent immediately.
SUFFICIENT_QUALITY_SCORE = 0.88
#: After an attempt, the next frame is sent only if its quality score is higher by at least this much.
MIN_RETRY_QUALITY_GAIN = 0.08
#: How long the device waits for a usable frame, for a better frame after a failed attempt, and after a server error.
TIMEOUT_SECONDS = 5.0
#: A video's timestamps are computed by division, so comparisons allow for this rounding error.
TIME_TOLERANCE_SECONDS = 1e-6
#: The value of `attempted_quality_score` while any usable frame may be sent.
NO_QUALITY_SCORE = -1


@dataclass
class Transaction:
    """The attempts for one track. Timestamps are in seconds on the source's clock."""

    track: Track
    #: The fraction of the server's rate that each attempt uses. Its length is the maximum number of attempts.
    fmr_fractions: Sequence[float]
    attempt_count: int = 0
    #: The quality score of the last attempt's frame.
    attempted_quality_score: float = NO_QUALITY_SCORE
    is_accepted: bool = False
    #: After an error, the earliest timestamp for the next attempt.
    retry_timestamp: float = -math.inf
    #: Whether an event has been emitted. After that, only an accepted attempt emits another.
    is_reported: bool = False

    @property
    def has_attempts_left(self) -> bool:
        return self.attempt_count < len(self.fmr_fractions)

    @property
    def may_improve(self) -> bool:
        """Whether the server decided the last attempt, and a better frame could still cause another."""
        return self.has_attempts_left and 0 <= self.attempted_quality_score < SUFFICIENT_QUALITY_SCORE

    def is_due(self, now: float, window_seconds: float) -> bool:
        """Return whether to send the best frame at `now`: it suffices, or has not improved for `window_seconds`."""
        if self.is_accepted or not self.has_attempts_left or self.track.latest.timestamp < self.retry_timestamp:
            return False
        best = self.track.best
        if best.probe.retake_reasons or best.quality_score < self.attempted_quality_score + MIN_RETRY_QUALITY_GAIN:
            return False
        return best.quality_score >= SUFFICIENT_QUALITY_SCORE or self.has_stopped_improving(now, window_seconds)

    def has_stopped_improving(self, now: float, seconds: float) -> bool:
        """Return whether, at `now`, the track's best frame has not improved for `seconds`."""
        return now - self.track.improvement_timestamp + TIME_TOLERANCE_SECONDS >= seconds

    def record_decision(self, is_accepted: bool) -> None:
        """Count an attempt on the track's best frame that the server decided."""
        self.attempt_count += 1
        self.attempted_quality_score = self.track.best.quality_score
        self.is_accepted = is_accepted

    def record_error(self) -> None:
        """Count an attempt that ended in an error, and allow the next on a new frame after `TIMEOUT_SECONDS`."""
        self.attempt_count += 1
        self.attempted_quality_score = NO_QUALITY_SCORE
        self.retry_timestamp = self.track.latest.timestamp + TIMEOUT_SECONDS
        self.track.reset_best_frame()
