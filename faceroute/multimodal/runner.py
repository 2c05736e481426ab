"""Apply a fusion policy to the modalities of a host application."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from faceroute import parts
from faceroute.arrays import Array
from faceroute.errors import InvalidPolicy
from faceroute.multimodal.face import FaceModality
from faceroute.multimodal.modality import Comparison, Modality
from faceroute.multimodal.policy import MatcherTerms, Policy
from faceroute.results import Decision

# These two affect only the order of samples that are already captured.
DEFAULT_RANKING_QUALITY = 0.5
MIN_RANKING_QUALITY = 1e-3

logger = logging.getLogger("faceroute")


@dataclass(frozen=True)
class Verdict:
    """The result of `Runner.verify`. Its truth value is True only for a match."""

    #: `match` or `no_match`, or `retake` if no modality returned a score.
    decision: Decision
    #: The `Comparison` of each modality that was queried, by name and in the order of the queries.
    comparisons: Mapping[str, Comparison]
    #: The target false-match rate of the policy.
    fmr: float

    def __bool__(self) -> bool:
        return self.decision == "match"


class Runner:
    """Verifies a subject with as few modalities as `policy` needs for a decision. It is thread-safe.

    `modalities` maps the name of each of the policy's matchers to a `Modality`, or to the name of an installed one.
    The attribute `modalities` holds the resulting objects.

    Faces are scored with the route that the policy records. For matchers without such a record, `full_strength`
    (default True) must be as it was for the scores that the policy was fitted on.

    Raises `InvalidPolicy` if a modality's cost is not finite and positive, or if the modalities' names, a face
    modality's bundle or route, or `full_strength` conflict with the policy.
    """

    def __init__(
        self, policy: Policy, modalities: Mapping[str, Modality[Any] | str], *, full_strength: bool | None = None
    ) -> None:
        self._names = [matcher.name for matcher in policy.matchers]
        if sorted(self._names) != sorted(modalities):
            raise self._build_name_error("modalities", modalities)
        #: The modalities by name.
        self.modalities: dict[str, Modality[Any]] = {
            name: parts.build("modalities", {"part": modality}) if isinstance(modality, str) else modality
            for name, modality in modalities.items()
        }
        self._costs = [self.modalities[name].cost for name in self._names]
        for name, cost in zip(self._names, self._costs, strict=True):
            if not 0 < cost < math.inf:
                raise InvalidPolicy(f"the cost of modality {name!r} must be finite and above zero, got {cost!r}")
        self._policy = policy
        self._full_strength = {matcher.name: _resolve_strength(matcher, full_strength) for matcher in policy.matchers}
        for matcher in policy.matchers:
            self.modalities[matcher.name] = _bind_modality(matcher, self.modalities[matcher.name])

    def verify(
        self, templates: Mapping[str, bytes], capture: Callable[[str], Any], at_hand: Mapping[str, Any] | None = None
    ) -> Verdict:
        """Decide whether the samples belong to the subject of `templates`, which are keyed by modality name.

        `capture` is called with a modality's name only when that modality is needed, and returns a sample or None.
        `at_hand` maps modality names to samples that are already captured. Those are compared before `capture` is
        called, and higher quality moves a sample forward among them. A modality without a template or a usable sample
        counts as its lowest score.

        Raises `InvalidPolicy` if `at_hand` has an unknown name. A modality's exceptions, such as that for a corrupt
        template, propagate.
        """
        at_hand = at_hand or {}
        unknown_names = set(at_hand) - set(self._names)
        if unknown_names:
            raise self._build_name_error("at_hand", sorted(unknown_names))
        samples = {name: sample for name, sample in at_hand.items() if sample is not None}
        qualities_by_index = {
            index: self._get_ranking_quality(name, samples[name])
            for index, name in enumerate(self._names)
            if name in samples
        }
        costs = [cost / qualities_by_index.get(index, 1) for index, cost in enumerate(self._costs)]
        comparisons: dict[str, Comparison] = {}

        def get_sample(name: str) -> Any:
            return samples[name] if name in samples else capture(name)

        def query_matcher(index: int, attempt_indices: Array) -> tuple[Array, Array]:
            name = self._names[index]
            comparison = self._compare_sample(name, templates, get_sample)
            comparisons[name] = comparison
            return np.array([comparison.llr], float), np.array([comparison.quality], float)

        outcomes = self._policy.decide_attempts(1, query_matcher, costs, first_matchers=qualities_by_index)
        decision: Decision
        if outcomes.is_match[0]:
            decision = "match"
        elif any(comparison.llr is not None and math.isfinite(comparison.llr) for comparison in comparisons.values()):
            decision = "no_match"
        else:
            decision = "retake"
        return Verdict(decision, comparisons, self._policy.fmr)

    def _build_name_error(self, parameter: str, names: Iterable[str]) -> InvalidPolicy:
        return InvalidPolicy(f"{parameter}: the policy is for {', '.join(self._names)}, not for {', '.join(names)}")

    def _get_ranking_quality(self, name: str, sample: Any) -> float:
        quality = self.modalities[name].quality(sample)
        return DEFAULT_RANKING_QUALITY if quality is None else max(MIN_RANKING_QUALITY, quality)

    def _compare_sample(
        self, name: str, templates: Mapping[str, bytes], get_sample: Callable[[str], Any]
    ) -> Comparison:
        if name not in templates:
            return Comparison(None, reasons=("not enrolled",))
        sample = get_sample(name)
        if sample is None:
            return Comparison(None, reasons=("not captured",))
        return self.modalities[name].compare(sample, templates[name], full_strength=self._full_strength[name])


def _resolve_strength(matcher: MatcherTerms, requested: bool | None) -> bool:
    """Return the `full_strength` with which `matcher` is compared."""
    if matcher.source is None:
        return requested is None or requested
    has_recorded_route = matcher.source.route is not None
    if requested not in (None, has_recorded_route):
        scorer = f"route {matcher.source.route!r}" if has_recorded_route else "the cascade"
        raise InvalidPolicy(
            f"the policy was fitted on {matcher.name!r} scores from {scorer}, which conflicts with "
            f"full_strength={requested}; omit full_strength"
        )
    return has_recorded_route


def _bind_modality(matcher: MatcherTerms, modality: Modality[Any]) -> Modality[Any]:
    """Return `modality`, set to the bundle and route that `matcher` records. Log a warning if they are unverifiable."""
    if isinstance(modality, FaceModality):
        if matcher.source:
            return modality.bind_source(matcher.source)
        logger.warning(
            "The policy records no bundle or route for %r, so its FMR holds only if it was fitted on scores from "
            "bundle %s. To record them, repeat `faceroute evaluate --scores` and `faceroute fuse`.",
            matcher.name,
            modality.verifier.bundle.fingerprint,
        )
    elif matcher.source:
        logger.warning(
            "The modality %r is not a FaceModality, so the policy's FMR holds only if it scores with %s.",
            matcher.name,
            matcher.source.to_text(),
        )
    return modality
