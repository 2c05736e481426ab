"""Decide which routes a dataset is large enough to fit, and which are inherited from the base bundle."""

from collections.abc import Sequence

from faceroute.bundle.earlier_formats import EARLIER_SHIPPED_FINGERPRINTS
from faceroute.bundle.files import SHIPPED_BUNDLE_NAMES, read_bundle, read_shipped_fingerprint
from faceroute.bundle.model import Bundle
from faceroute.calibration.fitting import SAMPLE_SIZE_MARGIN, supports_target_fmr
from faceroute.datasets.photos import Sample
from faceroute.datasets.split import (
    FRACTIONS_FOR_ADAPTED_ROUTES,
    FRACTIONS_WITH_FITTING,
    FRACTIONS_WITHOUT_FITTING,
    Split,
    count_subjects,
    split_subjects,
)
from faceroute.selector.treatments import ExpectedGainPolicy
from faceroute.training.adapted_routes import list_adaptable_routes
from faceroute.training.config import Config, RouteConfig, read_config

SPEED_OPTIONS = ("int8", "bilinear")
MIN_ADAPTATION_SUBJECTS = 12


def get_full_detector_name(detector: str) -> str:
    """Return the name of the full variant of `detector`, which is its name without the suffix "-quick"."""
    return detector.removesuffix("-quick")


def is_detector_compatible(base_detector: str, detector: str) -> bool:
    """Return whether thresholds calibrated with `base_detector` are valid for `detector`.

    They are valid for the same detector and for its full variant, which the classical routes need.
    """
    return detector in (base_detector, get_full_detector_name(base_detector))


def inherit_speed_options(config: Config) -> tuple[Config, Bundle | None]:
    """Return `config` with its unset treatments and speed options taken from its base bundle, and that bundle.

    Routes can be inherited only if these settings match. If there is no base, or its detector or quality estimator is
    incompatible, return `config` unchanged and None.
    """
    base = read_bundle(config.base) if config.base else None
    if not base or not is_detector_compatible(base.config["detector"], config.detector):
        return config, None
    if base.quality_estimator != config.quality_estimator:
        return config, None
    routes = config.model_dump()["routes"]
    for name, base_route in base.config["routes"].items():
        for key in ("descriptor", "reference_descriptor"):
            spec = routes.get(name, {}).get(key)
            base_spec = base_route[key]
            if spec and base_spec and spec["part"] == base_spec["part"]:
                routes[name][key] = {option: True for option in SPEED_OPTIONS if base_spec.get(option)} | spec
    treatments = None if "treatments" in config.model_fields_set else base.config["treatments"]
    return config.override_settings(routes=routes, treatments=treatments), base


def build_retraining_config(bundle: Bundle) -> Config:
    """Return the config with which to train a successor of `bundle`.

    For any version or copy of a shipped bundle, that is the shipped config of the same name. Otherwise it is the
    bundle's config, with the routes that came from a shipped bundle updated to their current definitions.
    """
    shipped_name = get_shipped_name(bundle)
    if shipped_name:
        return read_config(shipped_name)
    config = Config.model_validate(bundle.config)
    if config.base not in SHIPPED_BUNDLE_NAMES:
        return config
    base_config = read_config(config.base)
    routes = config.model_dump()["routes"]
    names_from_base = {*bundle.provenance["inherited"], *bundle.provenance.get("adapted", ())}
    for name in base_config.routes.keys() & names_from_base:
        routes[name] |= base_config.routes[name].get_scoring_spec()
    return config.override_settings(routes=routes, treatments=config.treatments or base_config.treatments)


def get_shipped_name(bundle: Bundle) -> str | None:
    """Return the name of the shipped bundle that `bundle` is or was refitted from, or None."""
    current_names = {read_shipped_fingerprint(name): name for name in SHIPPED_BUNDLE_NAMES}
    fingerprint = bundle.provenance.get("refresh", {}).get("base", bundle.fingerprint)
    return (EARLIER_SHIPPED_FINGERPRINTS | current_names).get(fingerprint)


def has_same_scoring_spec(base: Bundle, name: str, route: RouteConfig) -> bool:
    """Return whether the route `name` of `base` has the scoring spec of `route`."""
    return RouteConfig.model_validate(base.config["routes"][name]).get_scoring_spec() == route.get_scoring_spec()


def choose_inheritance(
    samples: Sequence[Sample], config: Config, base: Bundle | None
) -> tuple[Split, list[str], list[str]]:
    """Return the split of `samples` into roles, the routes to inherit from `base`, and the routes to adapt.

    A route of `config` is inherited if `base` has the same route and the dataset is too small to fit it or to support
    its fraction of the target FMR. A classical route is adapted instead if the subjects support the whole target. A
    route that `base` lacks is always fitted; with too few trials it can only escalate. Raise `InvalidDataset` if the
    subjects cannot be split.
    """
    fitting_split = split_subjects(samples, FRACTIONS_WITH_FITTING, config.seed)
    if base is None:
        return fitting_split, [], []
    from_base = _list_routes_from_base(fitting_split, config, base)
    needs_fitting = not all(name in from_base or route.fuses for name, route in config.routes.items())

    def select_split(fractions_without_fitting: dict[str, float]) -> Split:
        return fitting_split if needs_fitting else split_subjects(samples, fractions_without_fitting, config.seed)

    adaptation_split = select_split(FRACTIONS_FOR_ADAPTED_ROUTES)
    subject_count = count_subjects(adaptation_split["calibration"])
    adapted = [name for name in list_adaptable_routes(base) if name in from_base]
    if (
        adapted
        and subject_count >= MIN_ADAPTATION_SUBJECTS
        and supports_target_fmr(subject_count, config.fmr / SAMPLE_SIZE_MARGIN)
    ):
        return adaptation_split, [name for name in from_base if name not in adapted], adapted
    return select_split(FRACTIONS_WITHOUT_FITTING), from_base, []


def _list_routes_from_base(split: Split, config: Config, base: Bundle) -> list[str]:
    """Return the routes of `config` that `base` has and that `split` has too few subjects to fit."""
    fitting_count = count_subjects(split["fit"])
    calibration_count = count_subjects(split["calibration"])
    names: list[str] = []
    for name, route in config.routes.items():
        if name not in base.routes or not has_same_scoring_spec(base, name, route):
            continue
        if route.fuses:
            # The calibration of a fusion is valid only for the members as they were fitted for the base.
            if set(route.fuses) <= set(names):
                names.append(name)
            continue
        fmr_fraction = 1 if config.selector.kind == "ranges" else route.fmr_share
        if fitting_count < route.least_people or not supports_target_fmr(calibration_count, config.fmr * fmr_fraction):
            names.append(name)
    return names


def inherit_treatment_policy(config: Config, base: Bundle | None) -> ExpectedGainPolicy | None:
    """Return the policy of `base` if it has the treatments of `config`, or else an untrained policy for them.

    Return None if there are no treatments.
    """
    specs = config.get_treatment_specs()
    if base and base.treatment_policy and list(base.treatment_policy.specs) == specs:
        return base.treatment_policy
    return ExpectedGainPolicy(specs, None) if specs else None
