"""Fit the fusion rules on one set of subjects, set their thresholds on another, and cross-validate the result."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from faceroute.arrays import Array
from faceroute.calibration.fitting import MIN_ERROR_COUNT, TRIALS_PER_PAIR, fit_thresholds
from faceroute.calibration.intervals import ZERO_ERROR_UPPER_BOUND, SubjectBootstrap
from faceroute.errors import UnsupportedRate
from faceroute.multimodal.policy import FusionOutcomes, MatcherTerms, Policy, Term
from faceroute.multimodal.rules import compute_fusion_terms, fit_rules
from faceroute.multimodal.score_files import Scores

CLOSING_RULE = "lr_svm"
# An early accept needs this much more base-10 LLR than a final one, so it uses little of the target FMR.
EARLY_ACCEPT_MARGIN = 1.75
EARLY_REJECT_LLR = -4.5
CONFIDENCE_LEVEL = 0.9
# A policy file cannot contain infinity.
UNREACHABLE_THRESHOLD = 1e300
FOLD_COUNT = 5
# The choice of folds changes the result by several false rejects, so cross-validation is repeated. With many attempts
# that variance is small and each repetition is slow, so the total number of attempts is limited.
MAX_REPETITION_COUNT = 4
MAX_TOTAL_ATTEMPT_COUNT = 2_000_000


@dataclass(frozen=True)
class FittedFusion:
    """The result of `fit`: fitted rules, and the held-out attempts from which a policy gets its thresholds."""

    #: The terms of each rule, by rule name, with one term per matcher.
    rules: dict[str, list[Term]]
    #: The attempts of the subjects who were not used to fit the rules.
    held_out: Scores
    #: The target false-match rate.
    fmr: float

    def policy(self) -> Policy:
        """Return the selective policy, which stops as soon as the running log-likelihood ratio is conclusive."""
        running_terms = self.rules["lr"]
        closing_terms = self.rules[CLOSING_RULE]
        llrs = compute_fusion_terms(running_terms, self.held_out)
        # Each impostor gets the total of the most favourable subset of matchers, so the FMR holds in any order.
        max_running_totals = np.maximum(llrs, 0).sum(axis=1) + np.minimum(llrs.max(axis=1), 0)
        closing_totals = compute_fusion_terms(closing_terms, self.held_out).sum(axis=1)
        threshold = self.compute_threshold(np.maximum(max_running_totals - EARLY_ACCEPT_MARGIN, closing_totals))
        early_threshold = threshold + EARLY_ACCEPT_MARGIN
        genuine_llrs = llrs[self.held_out.is_genuine]
        early_accept_fractions = ((genuine_llrs > early_threshold).sum(axis=0) + 1) / (len(genuine_llrs) + 2)
        matchers = tuple(
            MatcherTerms(
                name=name,
                settles=early_accept_fractions[index],
                running=running_terms[index],
                closing=closing_terms[index],
                source=self.held_out.sources.get(name),
            )
            for index, name in enumerate(self.held_out.names)
        )
        return Policy(
            fmr=self.fmr,
            closing_rule=CLOSING_RULE,
            matchers=matchers,
            accept_early=early_threshold,
            reject_early=min(EARLY_REJECT_LLR, threshold + EARLY_REJECT_LLR),
            accept=threshold,
        )

    def build_single_rule_policy(self, rule: str) -> Policy:
        """Return a policy that always queries every matcher and decides by `rule`, a key of `rules`."""
        terms = self.rules[rule]
        matchers = tuple(
            MatcherTerms(name=name, settles=1, running=term, closing=term, source=self.held_out.sources.get(name))
            for name, term in zip(self.held_out.names, terms, strict=True)
        )
        return Policy(
            fmr=self.fmr,
            closing_rule=rule,
            matchers=matchers,
            accept_early=UNREACHABLE_THRESHOLD,
            reject_early=-UNREACHABLE_THRESHOLD,
            accept=self.compute_threshold(compute_fusion_terms(terms, self.held_out).sum(axis=1)),
        )

    def compute_threshold(self, totals: Array) -> float:
        """Return the threshold on `totals`, one per attempt of `held_out`, that meets `fmr` with 90% confidence.

        Impostor attempts with a missing score are excluded, because they would lower the estimated FMR.
        """
        rows = np.flatnonzero(_is_complete_impostor_attempt(self.held_out))
        subjects, subject_indices = np.unique(
            [self.held_out.real_subjects[rows], self.held_out.claimed_subjects[rows]], return_inverse=True
        )
        real_indices, claimed_indices = subject_indices.reshape(2, -1)
        (threshold,) = fit_thresholds(
            totals[rows],
            (real_indices, claimed_indices),
            np.ones(len(rows)),
            np.array([self.fmr]),
            CONFIDENCE_LEVEL,
            SubjectBootstrap(len(subjects)),
        )
        # The epsilon rejects totals equal to the threshold, regardless of how the order of addition rounds them.
        return float(threshold) + 1e-9


def fit(scores: Scores, fmr: float, seed: int = 0) -> FittedFusion:
    """Fit the fusion rules on `scores` for the target false-match rate `fmr`. Call `policy()` on the result.

    Half of the subjects are held out to set the thresholds, or two thirds if half would give too few impostor
    attempts for `fmr`. `seed` determines the split.

    Raises `UnsupportedRate` if `fmr` is not between 0 and 1 or needs more impostor attempts, and `InvalidDataset` if a
    matcher has too few scores.
    """
    if not 0 < fmr < 1:
        raise UnsupportedRate(f"fmr must be between 0 and 1, such as 0.001, got {fmr!r}")
    subjects = scores.shuffle_subjects(seed)
    # Half of the subjects have a quarter of the impostor attempts.
    is_half_sufficient = _is_complete_impostor_attempt(scores).sum() / 4 * fmr >= MIN_ERROR_COUNT
    training_count = len(subjects) // 2 if is_half_sufficient else len(subjects) // 3
    held_out = scores.select_subjects(subjects[training_count:])
    trial_count = _count_impostor_trials(held_out, max_subject_index=subjects.max())
    if trial_count * fmr < ZERO_ERROR_UPPER_BOUND:
        raise UnsupportedRate(
            f"these scores cannot support fmr={fmr:g}: the {len(subjects) - training_count:,} subjects that set the "
            f"thresholds have {trial_count:,} usable impostor attempts with a score from every matcher, and "
            f"{math.ceil(ZERO_ERROR_UPPER_BOUND / fmr):,} are required; add subjects or increase fmr"
        )
    return FittedFusion(fit_rules(scores.select_subjects(subjects[:training_count])), held_out, fmr)


def _is_complete_impostor_attempt(scores: Scores) -> Array:
    """Return a boolean mask of the impostor attempts that have a score from every matcher."""
    return ~scores.is_genuine & np.isfinite(scores.values).all(axis=1)


def _count_impostor_trials(scores: Scores, max_subject_index: int) -> int:
    """Count the complete impostor attempts, with at most `TRIALS_PER_PAIR` for each ordered pair of subjects."""
    attempts = scores[_is_complete_impostor_attempt(scores)]
    pair_codes = attempts.real_subjects * (max_subject_index + 1) + attempts.claimed_subjects
    _, attempt_counts = np.unique(pair_codes, return_counts=True)
    return int(np.minimum(attempt_counts, TRIALS_PER_PAIR).sum())


@dataclass(frozen=True)
class RuleErrors:
    """The cross-validated performance of one rule."""

    fmr: float
    fnmr: float
    #: The mean number of matchers that a genuine attempt queries.
    mean_matchers: float


def cross_validate(scores: Scores, fmr: float, seed: int = 0) -> dict[str, RuleErrors]:
    """Return the performance of each rule on `scores` at the target `fmr`, with "selective" first.

    The folds partition the subjects, so neither subject of a test attempt was used for its rule or its threshold.
    `seed` determines the folds. Raises the errors of `fit`.
    """
    # Both have one element for each field of `RuleErrors`.
    numerators: dict[str, Array] = defaultdict(lambda: np.zeros(3))
    denominators = np.zeros(3)
    for fitted_fusion, test_scores in _fit_folds(scores, fmr, seed):
        is_genuine = test_scores.is_genuine
        # An impostor attempt without any score cannot match, and would only lower the estimated FMR.
        is_impostor = ~is_genuine & np.isfinite(test_scores.values).any(axis=1)
        denominators += [is_impostor.sum(), is_genuine.sum(), is_genuine.sum()]
        for rule, outcomes in _decide_with_each_rule(fitted_fusion, test_scores):
            false_match_count = outcomes.is_match[is_impostor].sum()
            false_non_match_count = (~outcomes.is_match[is_genuine]).sum()
            numerators[rule] += [false_match_count, false_non_match_count, outcomes.matcher_counts[is_genuine].sum()]
    return {rule: RuleErrors(*(counts / np.maximum(denominators, 1)).tolist()) for rule, counts in numerators.items()}


def _fit_folds(scores: Scores, fmr: float, seed: int) -> Iterator[tuple[FittedFusion, Scores]]:
    """For each fold of each repetition, yield the fusion fitted on the other subjects, and the fold's attempts."""
    repetition_count = min(MAX_REPETITION_COUNT, max(1, MAX_TOTAL_ATTEMPT_COUNT // len(scores.values)))
    for repetition in range(repetition_count):
        repetition_seed = seed * MAX_REPETITION_COUNT + repetition
        subjects = scores.shuffle_subjects(repetition_seed)
        for test_subjects in np.array_split(subjects, FOLD_COUNT):
            training_scores = scores.select_subjects(np.setdiff1d(subjects, test_subjects))
            yield fit(training_scores, fmr, repetition_seed), scores.select_subjects(test_subjects)


def _decide_with_each_rule(fitted_fusion: FittedFusion, test_scores: Scores) -> Iterator[tuple[str, FusionOutcomes]]:
    attempt_count = len(test_scores.values)
    yield "selective", fitted_fusion.policy().decide_attempts(attempt_count, test_scores.get_matcher_scores)
    for rule in fitted_fusion.rules:
        policy = fitted_fusion.build_single_rule_policy(rule)
        outcomes = policy.decide_attempts(attempt_count, test_scores.get_matcher_scores)
        if rule == "best_single":  # Every other matcher has zero weight, and need not be queried.
            outcomes = FusionOutcomes(outcomes.is_match, np.ones(attempt_count, int))
        yield rule, outcomes
