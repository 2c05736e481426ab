"""Fit the fusion rules.

Each rule is a sum of non-decreasing terms, one per matcher, so a lower score never increases the total.
"""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize, nnls
from scipy.special import expit
from sklearn.svm import LinearSVC

from faceroute.arrays import Array
from faceroute.errors import InvalidDataset
from faceroute.multimodal.policy import Curve, Term
from faceroute.multimodal.score_files import Scores

UNIT_WEIGHT = Curve(x=(0,), y=(1,))
MIN_ATTEMPTS_PER_CLASS = 5
# Impostor scores far below any threshold have little effect on a fit, so a weighted subsample represents them.
MAX_IMPOSTOR_SAMPLE_SIZE = 2000
# Genuine captures can fail too, so this is a lower bound on the likelihood ratio of a single matcher.
MIN_FAILURE_RATE = 0.01
CURVATURE_PENALTY = 1.0
RIDGE_PENALTY = 0.01
SVM_C = 0.1


def compute_fusion_terms(terms: Sequence[Term], scores: Scores) -> Array:
    """Return the values of `terms`, one per matcher, on `scores`. The shape is (attempts, matchers)."""
    return np.column_stack(
        [term(scores.values[:, index], scores.qualities[:, index]) for index, term in enumerate(terms)]
    )


def fit_rules(scores: Scores) -> dict[str, list[Term]]:
    """Return the terms of each rule, and of the baselines `best_single` and `z_sum`, fitted on `scores`.

    The totals of `lr` and `lr_svm` approximate base-10 log-likelihood ratios. Raises `InvalidDataset` if a matcher has
    fewer than `MIN_ATTEMPTS_PER_CLASS` genuine or impostor scores.
    """
    matcher_indices = range(len(scores.names))
    llr_terms = [_fit_llr_term(scores, index) for index in matcher_indices]
    z_terms = [_fit_z_score_term(scores, index) for index in matcher_indices]
    weighted_z_terms = [
        Term(evidence=z_term.evidence, weight=llr_term.weight)
        for z_term, llr_term in zip(z_terms, llr_terms, strict=True)
    ]
    z_scores = compute_fusion_terms(z_terms, scores)
    is_best_matcher = np.arange(len(z_terms)) == _select_best_matcher(z_scores, scores.is_genuine)
    error_rates = _compute_half_total_error_rates(z_scores, scores.is_genuine)
    fisher_weights = _fit_fisher_weights(compute_fusion_terms(weighted_z_terms, scores), scores.is_genuine)
    svm_weights = _fit_svm_weights(compute_fusion_terms(llr_terms, scores), scores.is_genuine)
    return {
        "best_single": _scale_terms(z_terms, is_best_matcher.astype(float)),
        "z_sum": z_terms,
        "weighted_sum": _scale_terms(weighted_z_terms, error_rates.min() / error_rates),
        "fisher": _scale_terms(weighted_z_terms, fisher_weights),
        "lr": llr_terms,
        "lr_svm": _scale_terms(llr_terms, svm_weights),
    }


def _build_curve(x: Array, y: Array) -> Curve:
    return Curve(x=x.tolist(), y=y.tolist())


def _scale_terms(terms: Sequence[Term], factors: Array) -> list[Term]:
    return [
        Term(evidence=_build_curve(np.array(term.evidence.x), np.array(term.evidence.y) * factor), weight=term.weight)
        for term, factor in zip(terms, factors, strict=True)
    ]


def _fit_z_score_term(scores: Scores, matcher_index: int) -> Term:
    """Return the term that standardizes a score by the mean and standard deviation of the impostor scores."""
    values = scores.values[:, matcher_index]
    impostor_scores = values[~scores.is_genuine]
    score_range = np.unique([np.nanmin(values), np.nanmax(values)])
    z_score_range = (score_range - np.nanmean(impostor_scores)) / (np.nanstd(impostor_scores) or 1)
    return Term(evidence=_build_curve(score_range, z_score_range), weight=UNIT_WEIGHT)


def _compute_half_total_error_rates(values: Array, is_genuine: Array) -> Array:
    """Return each matcher's minimum of (FNMR + FMR) / 2, plus one error so that no rate is zero."""
    genuine_by_matcher = np.sort(values[is_genuine], axis=0).T
    impostor_by_matcher = np.sort(values[~is_genuine], axis=0).T
    total_error_rates = []
    for genuine_scores, impostor_scores in zip(genuine_by_matcher, impostor_by_matcher, strict=True):
        # Each genuine score is a candidate threshold.
        false_non_match_rates = np.searchsorted(genuine_scores, genuine_scores) / len(genuine_scores)
        true_non_match_rates = np.searchsorted(impostor_scores, genuine_scores) / len(impostor_scores)
        total_error_rates.append(false_non_match_rates + 1 - true_non_match_rates)
    return np.min(total_error_rates, axis=1) / 2 + 1 / is_genuine.sum()


def _select_best_matcher(values: Array, is_genuine: Array) -> int:
    """Return the index of the matcher that accepts the most genuine attempts at an FMR of 0.001."""
    thresholds = np.quantile(values[~is_genuine], 0.999, axis=0)
    return int((values[is_genuine] > thresholds).sum(axis=0).argmax())


def _fit_fisher_weights(values: Array, is_genuine: Array) -> Array:
    """Return Fisher's linear discriminant, constrained to non-negative weights.

    The scatter is pooled over all attempts, so the impostors dominate it.
    """
    mean_difference = values[is_genuine].mean(axis=0) - values[~is_genuine].mean(axis=0)
    pooled_scatter = sum(np.cov(values[mask].T) * mask.mean() for mask in (is_genuine, ~is_genuine))
    cholesky_factor = np.linalg.cholesky(pooled_scatter + 1e-6 * np.eye(len(mean_difference)))
    return nnls(cholesky_factor.T, np.linalg.solve(cholesky_factor, mean_difference))[0]


def _fit_svm_weights(llrs: Array, is_genuine: Array) -> Array:
    """Return weights halfway between 1 and the normalized coefficients of a linear SVM on `llrs`.

    The unweighted sum assumes that the matchers are independent. The SVM corrects for conflicts between them.
    """
    rows, sample_weights = _subsample_impostors(llrs.sum(axis=1), is_genuine)
    svm = LinearSVC(C=SVM_C, dual=False, intercept_scaling=10).fit(llrs[rows], is_genuine[rows], sample_weights)
    coefficients = np.maximum(svm.coef_[0], 0) + 1e-9
    return (1 + coefficients / coefficients.mean()) / 2


def _subsample_impostors(values: Array, is_genuine: Array) -> tuple[Array, Array]:
    """Return the rows of all genuine attempts and of a subsample of the impostors, and a weight for each row.

    Impostors are sampled from geometrically growing bins of descending `values`. Both classes have equal total weight.
    """
    genuine_rows = np.flatnonzero(is_genuine)
    impostor_rows = np.flatnonzero(~is_genuine)
    bin_edges = np.unique(np.geomspace(1, len(impostor_rows) + 1, MAX_IMPOSTOR_SAMPLE_SIZE).round().astype(int)) - 1
    descending_rows = impostor_rows[np.argsort(-values[impostor_rows], kind="stable")]
    sampled_rows = descending_rows[(bin_edges[:-1] + bin_edges[1:]) // 2]
    impostor_weights = np.diff(bin_edges) * len(genuine_rows) / len(impostor_rows)
    return np.r_[genuine_rows, sampled_rows], np.r_[np.ones(len(genuine_rows)), impostor_weights]


def _fit_llr_term(scores: Scores, matcher_index: int) -> Term:
    """Fit logistic regression on a monotonic linear spline of the score, with the quality weight of lowest loss."""
    scored_attempts = scores[np.isfinite(scores.values[:, matcher_index])]
    genuine_count = scored_attempts.is_genuine.sum()
    impostor_scores = scored_attempts.values[~scored_attempts.is_genuine, matcher_index]
    if min(genuine_count, len(impostor_scores)) < MIN_ATTEMPTS_PER_CLASS:
        raise InvalidDataset(
            f"matcher {scores.names[matcher_index]!r} has too few scores: the subjects that fit the rules need "
            f"{MIN_ATTEMPTS_PER_CLASS} genuine and {MIN_ATTEMPTS_PER_CLASS} impostor attempts, "
            f"got {genuine_count} and {len(impostor_scores)}; add subjects"
        )
    rows, sample_weights = _subsample_impostors(scored_attempts.values[:, matcher_index], scored_attempts.is_genuine)
    values, qualities = scored_attempts.get_matcher_scores(matcher_index, rows)
    is_genuine = scored_attempts.is_genuine[rows]
    impostor_quantiles = np.quantile(impostor_scores, [0.01, 0.5, 0.9, 0.99, 0.999])
    knots = np.unique([*impostor_quantiles, *np.quantile(values[is_genuine], [0.5, 0.95])])
    score_scale = impostor_scores.std() or 1
    spline_basis = np.clip(values[:, None] - knots[:-1], 0, np.diff(knots)) / score_scale
    design_matrix = np.column_stack([np.ones(len(rows)), spline_basis])

    candidates = []
    for weight_curve in _list_quality_weights(scored_attempts.qualities[:, matcher_index]):
        quality_weights = np.where(np.isfinite(qualities), weight_curve(qualities), 1)
        weighted_design = design_matrix * quality_weights[:, None]
        loss, coefficients = _fit_monotonic_logistic(weighted_design, is_genuine, sample_weights)
        candidates.append((loss, coefficients, weight_curve))
    _, coefficients, weight_curve = min(candidates, key=lambda candidate: candidate[0])

    knot_llrs = np.cumsum(coefficients * np.r_[1, np.diff(knots) / score_scale]) / np.log(10)
    failure_rate = 1 - genuine_count / scores.is_genuine.sum()
    min_llr = np.log10(max(failure_rate, MIN_FAILURE_RATE))
    return Term(evidence=_build_curve(knots, np.maximum(knot_llrs, min_llr)), weight=weight_curve)


def _list_quality_weights(qualities: Array) -> list[Curve]:
    """Return the candidate weight curves: `UNIT_WEIGHT`, and lines from the 10th to the 90th quality percentile."""
    known_qualities = qualities[np.isfinite(qualities)]
    if not len(known_qualities):
        return [UNIT_WEIGHT]
    quality_range = np.unique(np.quantile(known_qualities, [0.1, 0.9]))
    if len(quality_range) < 2:
        return [UNIT_WEIGHT]
    linear_curves = [_build_curve(quality_range, np.array([min_weight, 1])) for min_weight in (0.75, 0.5, 0.25, 0)]
    return [UNIT_WEIGHT, *linear_curves]


def _fit_monotonic_logistic(design_matrix: Array, is_genuine: Array, sample_weights: Array) -> tuple[float, Array]:
    """Return the loss and the coefficients: an intercept, then non-negative slopes.

    Differences between adjacent slopes are penalized, so the curve continues linearly above the highest impostor
    score, and one high score can decide an attempt. scikit-learn supports neither this penalty nor the bounds.
    """
    coefficient_count = design_matrix.shape[1]
    slope_differences = np.diff(np.eye(coefficient_count)[1:], axis=0)
    penalty_matrix = CURVATURE_PENALTY * slope_differences.T @ slope_differences + RIDGE_PENALTY * np.eye(
        coefficient_count
    )
    signed_design = design_matrix * np.where(is_genuine, 1, -1)[:, None]

    def compute_loss_and_gradient(coefficients: Array) -> tuple[float, Array]:
        margins = signed_design @ coefficients
        penalty_gradient = penalty_matrix @ coefficients
        loss = sample_weights @ np.logaddexp(0, -margins) + penalty_gradient @ coefficients / 2
        gradient = penalty_gradient - (sample_weights * expit(-margins)) @ signed_design
        return loss, gradient

    slope_bounds = [(0, None)] * (coefficient_count - 1)
    bounds = [(None, None), *slope_bounds]
    result = minimize(
        compute_loss_and_gradient, np.zeros(coefficient_count), jac=True, bounds=bounds, method="L-BFGS-B"
    )
    return result.fun, result.x
