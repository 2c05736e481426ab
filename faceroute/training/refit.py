"""Refit a bundle on a gallery's subjects: adapt the classical routes, and retrain the selector."""

from dataclasses import replace

from faceroute.bundle.model import Bundle
from faceroute.calibration.minimum_offsets import load_shipped_offsets
from faceroute.selector.cascade import build_cascade_plan
from faceroute.training.adapted_routes import estimate_enrolled_gain, fit_adapted_route, list_adaptable_routes
from faceroute.training.config import Config
from faceroute.training.features import Features
from faceroute.training.rejection import fit_rejection_thresholds
from faceroute.training.scoring import prepare_routes, score_trials
from faceroute.training.selector import fit_forest
from faceroute.training.thresholds import fit_route_thresholds
from faceroute.training.trials import build_training_trials


def refit_bundle(base: Bundle, features: Features) -> tuple[Bundle, dict[str, tuple[float, float]]]:
    """Return `base` refitted on the gallery's `features`, and `estimate_enrolled_gain` of each adapted route.

    The acceptance thresholds of the other routes can only increase. Raise `UnsupportedRate` if no route supports the
    bundle's target FMR.
    """
    config = Config.model_validate(base.config)
    config = config.model_copy(update={"routes": {name: config.routes[name] for name in base.routes}})
    trials = build_training_trials(features, config.seed)
    routes = dict(base.routes)
    adapted = list_adaptable_routes(base)
    inherited = [name for name in routes if name not in adapted]
    prepared = prepare_routes(trials, routes)
    for name in adapted:
        routes[name], prepared[name] = fit_adapted_route(name, routes[name], trials, config, load_shipped_offsets())

    # The bundle serves the gallery that it is fitted on, so it needs no safety margin for an unseen source.
    thresholds, _ = fit_route_thresholds(trials, prepared, config, base, inherited, safety_margin=0)
    scored = score_trials(trials, {name: prepared[name] for name in thresholds}, {}, config.seed).select_comparable()
    genuine = replace(scored, pairs=scored.pairs[scored.pairs.genuine])
    thresholds = fit_rejection_thresholds(thresholds, genuine, config, base, inherited)
    forest = fit_forest(scored, build_cascade_plan(thresholds, config.fmr), config.selector, config.seed)
    bundle = replace(base, routes={name: routes[name] for name in thresholds}, thresholds=thresholds, forest=forest)
    return bundle, {name: estimate_enrolled_gain(trials, prepared[name]) for name in adapted}
