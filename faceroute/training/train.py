"""Train a bundle from photos and a config: fit the scorers, calibrate the routes, and train the selector."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from faceroute import parts
from faceroute.arrays import Array, unit_length
from faceroute.bundle.model import Bundle
from faceroute.calibration.minimum_offsets import MinimumOffsets, load_shipped_offsets
from faceroute.cluster import limit_to_one_thread
from faceroute.datasets.photos import Sample
from faceroute.datasets.split import Split, count_subjects
from faceroute.errors import InvalidDataset
from faceroute.pipeline.extractor import Extractor, ExtractorConfig
from faceroute.quality.gate import Gate
from faceroute.quality.vector import RECOGNISABILITY_COLUMN
from faceroute.recognizers.contracts import View
from faceroute.recognizers.reducers.centres import compute_cluster_centres
from faceroute.recognizers.route import Route
from faceroute.recognizers.scorer import Scorer
from faceroute.selector.cascade import RouteThresholds, build_cascade_plan
from faceroute.selector.policy import Costs
from faceroute.selector.treatments import ExpectedGainPolicy
from faceroute.training.adapted_routes import fit_adapted_route
from faceroute.training.calibrate import calibrate_route
from faceroute.training.config import Config, RouteConfig
from faceroute.training.features import CLEAN, JITTERED, Condition, Features, extract_sample_features
from faceroute.training.inheritance import (
    choose_inheritance,
    has_same_scoring_spec,
    inherit_speed_options,
    inherit_treatment_policy,
)
from faceroute.training.progress import SILENT_PROGRESS, Progress
from faceroute.training.rejection import fit_rejection_thresholds
from faceroute.training.scoring import PreparedRoute, ScoredTrials, prepare_route, prepare_routes, score_trials
from faceroute.training.selector import fit_forest
from faceroute.training.thresholds import fit_route_thresholds
from faceroute.training.timing import measure_costs
from faceroute.training.treatment_policy import fit_treatment_policy
from faceroute.training.trials import Trials, build_training_trials, group_into_pools

# Every n-th fitting photo also adds a degraded copy to the cohort, so that poor photos have neighbours in it.
DEGRADED_COHORT_STRIDE = 2
# Each pool of subjects has a separate range of this many mixture indices. The cohort has the first range.
MIXTURE_RANGE_SIZE = 10**6
# Calibration uses few enough mixtures that about this many copies have each one, and can be compared with each other.
COPIES_PER_MIXTURE = 48
MIN_MIXTURES = 8


@dataclass(frozen=True)
class TrainingResult:
    """Everything that training fitted. `build_bundle` then sets the trade-off between accuracy and cost."""

    config: Config
    extractor: Extractor
    treatment_policy: ExpectedGainPolicy | None
    routes: dict[str, Route]
    #: The acceptance thresholds. The rejection thresholds are not set yet.
    thresholds: dict[str, RouteThresholds]
    #: The margin for an unseen source in the thresholds of fitted routes, in standard deviations.
    safety_margin: float
    costs: Costs
    base: Bundle | None
    inherited: list[str]
    adapted: list[str]
    split: Split
    #: The genuine pairs of the calibration subjects.
    genuine_trials: ScoredTrials
    #: The pairs of the selector subjects.
    selector_trials: ScoredTrials

    def build_bundle(self, miss_budget: float | None = None) -> Bundle:
        """Return the bundle in which each early route may falsely reject `miss_budget` of the genuine attempts.

        A larger budget escalates fewer attempts, and None selects the config's. Raise `InvalidConfig` unless it is in
        (0, 1).
        """
        config = self.config.override_settings(miss_budget=miss_budget)
        thresholds = fit_rejection_thresholds(self.thresholds, self.genuine_trials, config, self.base, self.inherited)
        plan = build_cascade_plan(thresholds, config.fmr)
        return Bundle(
            config=config.model_dump(mode="json"),
            pose_model=self.extractor.pose_model,
            gate=self.extractor.gate,
            models=self.extractor.models,
            routes=self.routes,
            thresholds=thresholds,
            forest=fit_forest(self.selector_trials, plan, config.selector, config.seed),
            treatment_policy=self.treatment_policy,
            costs=self.costs,
            provenance={
                "people": {role: count_subjects(samples) for role, samples in self.split.items()},
                "inherited": self.inherited,
                "adapted": self.adapted,
                "base": self.base.fingerprint if self.base and (self.inherited or self.adapted) else None,
            },
        )


@limit_to_one_thread
def train_bundle(
    samples: Sequence[Sample],
    config: Config,
    costs: Costs | None = None,
    progress: Progress = SILENT_PROGRESS,
    minimum_offsets: MinimumOffsets | None = None,
) -> TrainingResult:
    """Train the routes of `config` on `samples`, reporting to `progress`. Call `build_bundle` on the result.

    Training is deterministic given `costs`; if that is None, the costs are measured. The threshold offsets of fitted
    routes for poor quality are at least `minimum_offsets`, which defaults to those of the shipped bundles. Raise
    `InvalidDataset` if there are too few usable faces, and `UnsupportedRate` if they cannot support `config.fmr`.
    """
    config, base = inherit_speed_options(config)
    split, inherited, adapted = choose_inheritance(samples, config, base)
    _print_training_plan(config, base, split, inherited, adapted, progress)
    views = sorted({view for name in config.routes for view in config.get_views(name)})
    extractor = _build_extractor(config, base, views, split, progress)
    trainer = _Trainer(config, extractor, progress)

    base_routes = {name: base.routes[name] for name in inherited + adapted} if base else {}
    scorers = {
        name: replace(route.scorers[0], gallery_projection=None)
        for name, route in base_routes.items()
        if not config.routes[name].fuses
    }
    scorers |= trainer.fit_scorers(split["fit"], [name for name in config.routes if name not in base_routes])

    trials = trainer.build_trials(split["calibration"], views, "calibration")
    minimum_offsets = minimum_offsets or load_shipped_offsets()
    routes, prepared = trainer.calibrate_routes(trials, scorers, base_routes, adapted, minimum_offsets)
    thresholds, safety_margin = fit_route_thresholds(
        trials, prepared, config, base, inherited, minimum_offsets.safety_margin
    )
    # The order of `thresholds` is the cascade's, which ends with the most accurate route.
    routes = {name: routes[name] for name in thresholds}
    prepared = {name: prepared[name] for name in thresholds}

    selector_trials = trainer.build_trials(split["selector"], views, "selector")
    scored_genuine = score_trials(trials.select_genuine(), prepared, {}, config.seed)
    scored_selector = score_trials(selector_trials, prepare_routes(selector_trials, routes), {}, config.seed)
    return TrainingResult(
        config=config,
        extractor=extractor,
        treatment_policy=extractor.treatment_policy,
        routes=routes,
        thresholds=thresholds,
        safety_margin=safety_margin,
        costs=costs or measure_costs(extractor, routes, trials.features),
        base=base,
        inherited=inherited,
        adapted=adapted,
        split=split,
        genuine_trials=scored_genuine.select_comparable(),
        selector_trials=scored_selector.select_comparable(),
    )


def fit_scorer(name: str, route: RouteConfig, vectors: Array, subject_ids: Array, is_real: Array, seed: int) -> Scorer:
    """Return the scorer `name`, with the reducers of `route` fitted on the rows of `vectors` and their `subject_ids`.

    `is_real` marks the rows that a camera could have produced. Only those determine the centre and the cohort, which
    is clustered with `seed`.
    """
    reducers = [parts.build("reducers", reducer.model_dump()) for reducer in route.reducers]
    origin = np.zeros_like(vectors[:1])
    for reducer in reducers:
        reducer.fit(vectors, subject_ids)
        vectors = reducer.transform(vectors).astype(np.float32)
        origin = reducer.transform(origin).astype(np.float32)
    centre = vectors[is_real].mean(axis=0) if route.centred else origin[0]
    cohort = compute_cluster_centres(unit_length(vectors[is_real] - centre), route.cohort, seed)
    matcher = parts.build("matchers", route.matcher.model_dump())
    return Scorer(name, *route.get_descriptor_specs(), reducers, matcher, centre, unit_length(cohort))


def _print_training_plan(
    config: Config, base: Bundle | None, split: Split, inherited: list[str], adapted: list[str], progress: Progress
) -> None:
    role_counts = [f"{count_subjects(samples)} {role.replace('_', ' ')}" for role, samples in split.items()]
    progress.print_message(f"Subjects: {', '.join(role_counts)}")
    if inherited:
        progress.print_message(
            f"Too few subjects to fit {', '.join(inherited)}: inherited from the {config.base} bundle, "
            "with thresholds that can only increase"
        )
    if adapted:
        progress.print_message(
            f"Adapting {', '.join(adapted)} from the {config.base} bundle to the calibration subjects"
        )
    for name, route in config.routes.items():
        if base and name in base.routes and not has_same_scoring_spec(base, name, route):
            progress.print_message(
                f"{name} differs from the {config.base} bundle's route of that name, so it is fitted from scratch"
            )


def _build_extractor(
    config: Config, base: Bundle | None, views: list[View], split: Split, progress: Progress
) -> Extractor:
    """Return the extractor for `config`. Its treatment policy is inherited from `base`, or else trained on `split`."""
    policy = inherit_treatment_policy(config, base)
    extractor = Extractor(
        ExtractorConfig(
            detector_name=config.detector,
            views=views,
            pose_model=base.pose_model if base else None,
            measure_specs=config.get_measure_specs(),
            gate=base.gate if base else Gate(),
            treatment_policy=policy,
            quality_estimator=config.quality_estimator,
        )
    )
    if policy and not policy.forest:
        policy = fit_treatment_policy([*split["fit"], *split["selector"]], extractor, config.seed, progress)
        return extractor.replace_policy(policy)
    return extractor


def _has_supervised_reducer(route: RouteConfig) -> bool:
    return any(parts.load_component_class("reducers", reducer.part).supervised for reducer in route.reducers)


@dataclass(frozen=True)
class _Trainer:
    """The stages of `train_bundle` that follow the construction of the extractor."""

    config: Config
    extractor: Extractor
    progress: Progress

    def fit_scorers(self, samples: Sequence[Sample], route_names: list[str]) -> dict[str, Scorer]:
        """Fit a scorer on `samples` for each of `route_names` that is not a fusion."""
        config = self.config
        routes = {name: config.routes[name] for name in route_names if not config.routes[name].fuses}
        if not routes:
            return {}
        route_views = {name: View(route.get_descriptor_specs()[0]) for name, route in routes.items()}
        views = sorted(set(route_views.values()))
        clean = self._extract_usable_features(samples, views, [CLEAN], "fitting photos")
        degraded = self._extract_usable_features(
            samples[::DEGRADED_COHORT_STRIDE], views, [range(MIXTURE_RANGE_SIZE)], "degraded copies"
        )
        subject_count = count_subjects(clean.samples)
        if subject_count < 2:
            raise InvalidDataset(
                f"fitting {', '.join(routes)} needs usable faces of at least 2 subjects with the role 'fit', "
                f"got {subject_count}"
            )
        supervised_names = [name for name, route in routes.items() if _has_supervised_reducer(route)]
        jittered = None
        if supervised_names and config.varied_copies:
            supervised_views = sorted({route_views[name] for name in supervised_names})
            conditions = [JITTERED] * config.varied_copies
            jittered = self._extract_usable_features(samples, supervised_views, conditions, "jittered copies")

        scorers = {}
        for name in self.progress.track_items(routes, len(routes), "Fitting routes"):
            tables = [clean]
            if degraded:
                tables.append(degraded)
            if jittered and name in supervised_names:
                tables.append(jittered)
            vectors = np.vstack([table.descriptors[route_views[name]] for table in tables])
            subject_ids = np.concatenate([table.get_column("subject_id") for table in tables])
            is_real = np.arange(len(vectors)) < len(clean) + len(degraded)
            scorers[name] = fit_scorer(name, routes[name], vectors, subject_ids, is_real, config.seed)
        return scorers

    def build_trials(self, samples: Sequence[Sample], views: list[View], role: str) -> Trials:
        """Return the trials among `samples` and their degraded copies. `role` names the subjects in messages."""
        copy_count = self.config.degraded_copies
        pools = group_into_pools(samples) or {"": []}
        tables = []
        for pool_number, (pool_name, pool_samples) in enumerate(sorted(pools.items()), 1):
            mixture_count = max(MIN_MIXTURES, copy_count, len(pool_samples) * copy_count // COPIES_PER_MIXTURE)
            first_mixture = pool_number * MIXTURE_RANGE_SIZE
            mixtures = range(first_mixture, first_mixture + mixture_count)
            conditions: list[Condition] = [CLEAN]
            conditions += [mixtures] * copy_count
            label = f"{pool_name} {role} photos".strip()
            tables.append(self._extract_usable_features(pool_samples, views, conditions, label))
        features = Features.concatenate_tables(tables)
        _validate_trial_features(features, role)
        return build_training_trials(features, self.config.seed)

    def calibrate_routes(
        self,
        trials: Trials,
        scorers: Mapping[str, Scorer],
        base_routes: Mapping[str, Route],
        adapted: list[str],
        minimum_offsets: MinimumOffsets,
    ) -> tuple[dict[str, Route], dict[str, PreparedRoute]]:
        """Return every route as the bundle will store it, and as it is prepared for scoring `trials`.

        The two differ for the `adapted` routes. The other `base_routes` keep their calibration.
        """
        config = self.config
        routes = {}
        prepared = {}
        last_name = list(config.routes)[-1]
        for name in self.progress.track_items(config.routes, len(config.routes), "Calibrating routes"):
            if name in adapted:
                routes[name], prepared[name] = fit_adapted_route(
                    name, base_routes[name], trials, config, minimum_offsets
                )
                continue
            if name in base_routes:
                prepared[name] = prepare_route(trials, base_routes[name])
            else:
                members = [scorers[member] for member in config.get_member_routes(name)]
                route_config = config.routes[name]
                fmr_fraction = 1 if name == last_name else route_config.fmr_share
                prepared[name] = calibrate_route(
                    members, route_config.mirrored, trials, config.fmr, fmr_fraction, minimum_offsets, config.seed
                )
            routes[name] = prepared[name].route
        return routes, prepared

    def _extract_usable_features(
        self, samples: Sequence[Sample], views: list[View], conditions: Sequence[Condition], label: str
    ) -> Features:
        features = extract_sample_features(
            samples, self.extractor, views, conditions, self.config.seed, self.progress, f"Reading {label}"
        )
        if CLEAN in conditions:
            self.progress.print_skipped(features.unreadable)
            unusable_count = int((~features.usable & (features.conditions == CLEAN)).sum())
            if unusable_count:
                self.progress.print_message(
                    f"Skipped {unusable_count} of {len(samples)} {label} that would need a retake"
                )
        return features.select_rows(features.usable)


def _validate_trial_features(features: Features, role: str) -> None:
    """Raise `InvalidDataset` unless the undegraded rows give an impostor pair and a comparable genuine pair."""
    clean = features.select_rows(features.conditions == CLEAN)
    subject_ids = clean.get_column("subject_id")
    is_recognisable = clean.gate.is_recognisable(clean.quality[:, RECOGNISABILITY_COLUMN])
    has_genuine_pair = any(
        len(set(clean.content_hashes[subject_ids == subject_id])) > 1
        for subject_id in set(subject_ids[is_recognisable])
    )
    if len(set(subject_ids)) < 2 or not has_genuine_pair:
        raise InvalidDataset(
            f"the {role} subjects have too few usable faces: 2 subjects are required, one of them with 2 different "
            "photos of which one is clearly recognisable. `faceroute quality PHOTO` measures a photo"
        )
