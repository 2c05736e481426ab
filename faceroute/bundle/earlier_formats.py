"""Upgrade bundles of earlier formats as they are read. Their scorers, and therefore their templates, stay valid.

Before format 6, a fusion kept all of its scorers. Before format 5, there were no treatments, and the selector did not
predict errors. Before format 4, calibration read many quality measures with coefficients of either sign, so a poor
photo could lower a threshold. That calibration is replaced by its value for a good photo, plus the shipped minimum
offsets for poor ones.
"""

from typing import Any

import numpy as np

from faceroute.arrays import Array
from faceroute.calibration.minimum_offsets import QUALITY_COVARIATES, build_basis, load_shipped_offsets
from faceroute.calibration.model import LLR_LIMIT, Calibration, PiecewiseLinearBasis
from faceroute.quality.estimator import TinyEstimator
from faceroute.quality.vector import MEASURES

#: Format 1 did not list its columns.
FORMAT_1_COLUMNS = {
    "measures": MEASURES[:18],
    "traits": (
        *("sharpness", "face_size", "exposure", "contrast", "noise", "entropy", "evenness", "saturation"),
        *("confidence", "coverage", "turn", "signed_turn", "photos", "backdrop"),
    ),
}
#: Log-odds that make a probability 1 in float32.
SATURATED_LOG_ODDS = 30.0
#: The z-score at which the two segments of the LLR met.
KNOT_BEFORE_FORMAT_3 = 1.5
BEST_WHEN_LOW = ("noise", "blocking", "clipping", "turn")
#: Covariates of the reference alone, which took its framing as evidence of a population of similar subjects.
FRAMING_COVARIATES = ("backdrop", "portrait")
#: Config keys for manual margins. Their effect is already in the stored arrays.
REMOVED_KEYS = ("margin", "odds_margin", "source_margins", "pair_margins")
#: By fingerprint, the names of the bundles that earlier versions shipped.
EARLIER_SHIPPED_FINGERPRINTS = {
    **dict.fromkeys(
        ("bbdbb91f9b09062d", "3efcc6cb67c08de6", "09ee4d7e842cd680", "7d8e4354e6a9c38f", "07af6ea3c1f7e999"), "default"
    ),
    **dict.fromkeys(
        ("5429b7bb9dc44bd7", "b1f0c3292bc4cc41", "1c28e275b286d753", "3d81d00387cfb5cb", "e2cafaa89ee27ed5"), "offline"
    ),
}


def upgrade_bundle(manifest: dict[str, Any], arrays: dict[str, Array]) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the `manifest` and `arrays` of a bundle of an earlier format, converted to the current one."""
    if manifest["format"] < 4:
        manifest, arrays = _upgrade_to_format_4(manifest, arrays)
    if manifest["format"] < 5:
        manifest, arrays = _upgrade_to_format_5(manifest, arrays)
    scorers = {name: spec["fuses"] or [name] for name, spec in manifest["config"]["routes"].items()}
    return manifest | {"scorers": scorers}, arrays


def _upgrade_to_format_5(manifest: dict[str, Any], arrays: dict[str, Array]) -> tuple[dict[str, Any], dict[str, Array]]:
    models = sorted({*manifest["models"], *TinyEstimator.models})
    config = manifest["config"] | {"treatments": []}
    return manifest | {"config": config, "models": models}, arrays | _add_error_outputs(arrays)


def _add_error_outputs(arrays: dict[str, Array]) -> dict[str, Array]:
    """Return forest arrays under which the selector routes as before: only the last route always accepts."""
    priors = arrays["forest/priors"]
    not_accepted = np.where(np.arange(len(priors)) < len(priors) - 1, SATURATED_LOG_ODDS, -SATURATED_LOG_ODDS)
    forest = {key: np.concatenate([arrays[key]] * 3) for key in ("forest/columns", "forest/splits", "forest/leaves")}
    forest["forest/leaves"][len(priors) :] = 0
    return forest | {"forest/priors": np.concatenate([priors, not_accepted, np.full(len(priors), -SATURATED_LOG_ODDS)])}


def _upgrade_to_format_4(manifest: dict[str, Any], arrays: dict[str, Array]) -> tuple[dict[str, Any], dict[str, Array]]:
    manifest = FORMAT_1_COLUMNS | manifest
    arrays = dict(arrays)
    provenance = manifest["provenance"]
    for name in manifest["order"]:
        group = f"route/{name}"
        stored = {key.removeprefix(f"{group}/"): arrays.pop(key) for key in list(arrays) if key.startswith(f"{group}/")}
        # Thresholds that `train` or `refresh` raised were measured at the framing that the user's photos had.
        was_raised = name in provenance["inherited"] or "refresh" in provenance
        basis, fusion, calibration = _convert_route(stored, list(manifest["traits"]), was_raised)
        route = {"fusion": fusion, "reject": stored["reject"]}
        route |= {"thresholds": stored["standings"], "joint": stored["joint"]}
        route |= {f"ramps/{key}": value for key, value in vars(basis).items()}
        route |= {f"calibration/{key}": np.asarray(value, np.float32) for key, value in vars(calibration).items()}
        arrays |= {f"{group}/{key}": value for key, value in route.items()}
    config = {key: value for key, value in manifest["config"].items() if key not in REMOVED_KEYS}
    return manifest | {"config": config, "gate": {}}, arrays


def _convert_route(
    stored: dict[str, Array], traits: list[str], was_raised: bool
) -> tuple[PiecewiseLinearBasis, Array, Calibration]:
    """Return the basis, fusion weights and calibration of one route of formats 1 to 3, from its `stored` arrays.

    Each stored coefficient is a bilinear form `probe @ W @ reference`, on covariates that are clipped and standardized.
    The covariates are `traits`, followed by each scorer's cohort mean.
    """
    mean, spread, lowest, highest = (stored[f"scaling/{key}"] for key in ("mean", "spread", "lowest", "highest"))
    trait_count = len(traits)
    basis = build_basis(lowest[trait_count:], highest[trait_count:])

    def standardize_covariates(values: Array) -> Array:
        return np.append(1, (np.clip(values, lowest, highest) - mean) / spread)

    good_probe = np.where(np.isin(traits, BEST_WHEN_LOW), lowest[:trait_count], highest[:trait_count])
    good_probe[np.isin(traits, ["signed_turn", "photos", *FRAMING_COVARIATES])] = 0
    # Posed photos need more than the mean framing; the highest would reject a quarter of genuine news photos.
    framing = highest if was_raised else mean + spread
    good_reference = np.where(np.isin(traits, FRAMING_COVARIATES), framing[:trait_count], good_probe)

    # The photo count and the cohort means are not quality measures, so their terms carry over unchanged.
    kept = np.array([traits.index("photos"), *range(trait_count, len(mean))])
    kept_widths = (basis.end - basis.start)[-len(kept) :]
    transforms = []
    for values in (good_probe, good_reference):
        transform = np.zeros((1 + len(mean), 1 + len(basis.columns)))
        transform[:, 0] = standardize_covariates(np.append(values, lowest[trait_count:]))
        transform[1 + kept, QUALITY_COVARIATES.stop + np.arange(len(kept))] = kept_widths / spread[kept]
        transforms.append(transform)

    def evaluate_forms(forms: Array) -> Array:
        """Return the value of bilinear `forms` for good photos with average cohort means."""
        probe = standardize_covariates(np.append(good_probe, mean[trait_count:]))
        reference = standardize_covariates(np.append(good_reference, mean[trait_count:]))
        return probe @ forms @ reference

    impostor_forms = stored["calibration/impostors"]
    offsets = load_shipped_offsets()
    # Formats 1 to 3 kept the log-scale from falling more than 0.2 under its constant term.
    scale = np.exp(max(evaluate_forms(impostor_forms)[1], impostor_forms[1, 0, 0] - 0.2))
    location = transforms[0].T @ impostor_forms[0] @ transforms[1] / scale
    location[QUALITY_COVARIATES, QUALITY_COVARIATES] += offsets.location

    # The stored segments met at a knot. The one that crosses zero is kept, and the other is shifted to meet it there.
    log_slope_below, log_slope_above, knot_llr = evaluate_forms(stored["calibration/odds"])
    knot = stored.get("calibration/bend", KNOT_BEFORE_FORMAT_3)
    zero_crossing = knot - knot_llr / np.exp(log_slope_below if knot_llr > 0 else log_slope_above)
    odds = np.array([log_slope_below, log_slope_above, zero_crossing, -LLR_LIMIT])
    slope_coefficients = np.pad(offsets.llr_penalty, ((0, 0), (0, len(kept))))
    weights = np.exp(evaluate_forms(stored["fusion"]))
    return basis, (weights / weights.sum()).astype(np.float32), Calibration(scale, location, odds, slope_coefficients)
