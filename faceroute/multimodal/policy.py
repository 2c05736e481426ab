"""The fusion policy: the order of the matchers and the stopping rule, vectorized over attempts."""

import json
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from faceroute.arrays import Array
from faceroute.datasets.score_source import ScoreSource
from faceroute.errors import InvalidPolicy
from faceroute.runtime.files import write_atomically

POLICY_FORMAT = 2

#: Takes a matcher's index and an array of attempt indices, and returns their scores and qualities. NaN is missing.
ScoreProvider = Callable[[int, Array], tuple[Array, Array]]


class PolicyModel(BaseModel):
    """The base of the immutable records in a policy file. Their field names are the file's JSON keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Curve(PolicyModel):
    """A non-decreasing piecewise-linear function through the knots (`x`, `y`), constant outside their range."""

    x: tuple[float, ...]
    y: tuple[float, ...]

    @model_validator(mode="after")
    def _validate_knots(self) -> Self:
        if not self.x or len(self.x) != len(self.y):
            raise ValueError(f"x and y must have the same non-zero length, got {len(self.x)} and {len(self.y)}")
        if (np.diff(self.x) <= 0).any() or (np.diff(self.y) < 0).any():
            raise ValueError("x must be strictly increasing and y must be non-decreasing")
        return self

    def __call__(self, values: Array) -> Array:
        return np.interp(values, self.x, self.y)


class Term(PolicyModel):
    """One matcher's contribution to a rule's total: `evidence(score) * weight(quality)`."""

    evidence: Curve
    weight: Curve

    def __call__(self, scores: Array, qualities: Array) -> Array:
        """Return the term for each attempt.

        A missing score or quality takes the value that minimizes the term, so withholding it has no advantage.
        """
        evidence = np.where(np.isfinite(scores), self.evidence(scores), self.evidence.y[0])
        worst_case = np.minimum(evidence * self.weight.y[0], evidence * self.weight.y[-1])
        return np.where(np.isfinite(scores) & np.isfinite(qualities), evidence * self.weight(qualities), worst_case)


class MatcherTerms(PolicyModel):
    """The parameters of one matcher in a policy."""

    name: str
    #: The fraction of genuine attempts that this matcher accepts alone.
    settles: Annotated[float, Field(ge=0, le=1)]
    #: Its term in the running log-likelihood ratio, which can decide an attempt early.
    running: Term
    #: Its term in the rule for the attempts that are undecided after the last matcher.
    closing: Term
    #: The bundle and route of its scores. None for another vendor's matcher, or if the score file did not record them.
    source: ScoreSource | None = None


@dataclass(frozen=True)
class FusionOutcomes:
    """The decisions of a policy, with one array element per attempt."""

    is_match: Array
    #: The number of matchers that were queried, including those that returned no score.
    matcher_counts: Array


class Policy(PolicyModel):
    """The order of several matchers, their fusion terms and the thresholds for one target FMR.

    `faceroute fuse` fits a policy from score files, and a `Runner` applies it. It contains no scores, subject ids or
    code.
    """

    #: The version of the file format.
    format: Literal[2] = 2
    #: The target false-match rate of the complete sequence of matchers.
    fmr: Annotated[float, Field(gt=0, lt=1)]
    #: The name of the rule that decides after the last matcher.
    closing_rule: str
    #: The name and the fusion terms of each matcher.
    matchers: Annotated[tuple[MatcherTerms, ...], Field(min_length=1)]
    #: After any matcher, a sum of `running` terms above this threshold is a match.
    accept_early: float
    #: After any matcher, a sum of `running` terms at or below this threshold is a non-match.
    reject_early: float
    #: After the last matcher, a sum of `closing` terms above this threshold is a match.
    accept: float

    def order_matchers(self, costs: Sequence[float] | None = None) -> list[int]:
        """Return the indices of `matchers` in descending order of `settles` divided by cost.

        `costs` has one positive value per matcher, and None means equal costs. The target FMR holds in any order.
        """
        priorities = np.array([matcher.settles for matcher in self.matchers]) / (costs or 1)
        return np.argsort(-priorities, kind="stable").tolist()

    def decide_attempts(
        self,
        attempt_count: int,
        get_scores: ScoreProvider,
        costs: Sequence[float] | None = None,
        first_matchers: Collection[int] = (),
    ) -> FusionOutcomes:
        """Decide `attempt_count` attempts, and return the decisions and the number of matchers that each one used.

        `get_scores` is called with a matcher's index and the indices of the undecided attempts, and returns their
        scores and qualities. Matchers run in the order of `order_matchers(costs)`, except that the indices in
        `first_matchers` precede the others. An attempt without any score is never a match.
        """
        running_totals = np.zeros(attempt_count)
        closing_totals = np.zeros(attempt_count)
        has_score = np.zeros(attempt_count, bool)
        is_match = np.zeros(attempt_count, bool)
        matcher_counts = np.zeros(attempt_count, int)
        undecided = np.arange(attempt_count)
        for index in sorted(self.order_matchers(costs), key=lambda index: index not in first_matchers):
            if not len(undecided):
                break
            scores, qualities = get_scores(index, undecided)
            running_totals[undecided] += self.matchers[index].running(scores, qualities)
            closing_totals[undecided] += self.matchers[index].closing(scores, qualities)
            has_score[undecided] |= np.isfinite(scores)
            matcher_counts[undecided] += 1
            is_match[undecided] = has_score[undecided] & (running_totals[undecided] > self.accept_early)
            undecided = undecided[~is_match[undecided] & (running_totals[undecided] > self.reject_early)]
        is_match[undecided] = has_score[undecided] & (closing_totals[undecided] > self.accept)
        return FusionOutcomes(is_match, matcher_counts)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy to `path` as JSON, atomically replacing any existing file."""
        write_atomically(Path(path), self.model_dump_json(indent=1).encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Return the policy in the JSON file at `path`, which has format 1 or 2.

        Raises `InvalidPolicy` if the file is unreadable or corrupt, or has a newer format.
        """
        try:
            content = json.loads(Path(path).read_bytes())
            if content["format"] > POLICY_FORMAT:
                raise InvalidPolicy(
                    f"{path} has policy format {content['format']}, which is newer than {POLICY_FORMAT}; "
                    "upgrade faceroute to read it"
                )
            if content["format"] == 1:  # Format 2 only adds the optional `source` of each matcher.
                content["format"] = POLICY_FORMAT
            return cls.model_validate(content)
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise InvalidPolicy(f"{path} cannot be read as a fusion policy: {error}") from error
