"""A bundle: everything that training learned, and the cascades that it can run."""

import hashlib
import io
import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from faceroute.arrays import Array
from faceroute.errors import InvalidBundle
from faceroute.quality.gate import Gate
from faceroute.quality.plugins import get_measure_names
from faceroute.recognizers.contracts import View, get_learned_state
from faceroute.recognizers.route import Route
from faceroute.selector.adapted_thresholds import AdaptedThresholds
from faceroute.selector.cascade import (
    Cascade,
    RouteThresholds,
    build_cascade_plan,
    build_single_route_plan,
    find_strongest_route,
)
from faceroute.selector.model import Forest
from faceroute.selector.policy import Costs, FixedRangesPolicy, MinExpectedLossPolicy
from faceroute.selector.treatments import ExpectedGainPolicy

BUNDLE_FORMAT = 6
#: Falsely rejecting the fraction `miss_budget` of genuine attempts costs as much as this fraction of all routes' time.
MISS_BUDGET_COST_FRACTION = 1 / 3


@dataclass(frozen=True)
class Bundle:
    """A trained model. It is immutable, and threads may share one."""

    #: The training config with every default filled in.
    config: dict[str, Any]
    pose_model: Array
    gate: Gate
    #: SHA-256 of each model file that it was trained with.
    models: list[str]
    #: From weak to strong.
    routes: dict[str, Route]
    thresholds: dict[str, RouteThresholds]
    forest: Forest
    #: None if the bundle has no treatments.
    treatment_policy: ExpectedGainPolicy | None
    costs: Costs
    #: How many subjects each training stage used, and which routes came from the base bundle.
    provenance: dict[str, Any]
    #: The fingerprint of the files that it was read from, which may have an earlier format. `replace` resets it.
    stored_fingerprint: str | None = field(default=None, init=False)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of everything that affects a decision. Costs are left out, since they only affect routing."""
        return self.stored_fingerprint or compute_fingerprint(*self.serialize_contents())

    @property
    def fmr(self) -> float:
        """The default target false-match rate."""
        return float(self.config["fmr"])

    @property
    def adapts_to_gallery(self) -> bool:
        """Whether `refresh` made it, with zero projections that the gallery replaces by its own."""
        return bool(self.provenance.get("refresh", {}).get("follows"))

    @cached_property
    def measures(self) -> tuple[str, ...]:
        """The names of the quality measures, in the order of its quality vectors."""
        return get_measure_names(self.config.get("measures", ()))

    @property
    def treatments(self) -> list[str]:
        return self.treatment_policy.names if self.treatment_policy else []

    @cached_property
    def views(self) -> dict[str, list[View]]:
        """By route, the views that it reads of a probe."""
        return {name: route.views for name, route in self.routes.items()}

    @cached_property
    def template_widths(self) -> dict[str, list[int]]:
        """By route, the length of each scorer's vector in a template."""
        return {name: [scorer.template_width for scorer in route.scorers] for name, route in self.routes.items()}

    @property
    def all_views(self) -> list[View]:
        """The views that any route reads of a probe or a reference."""
        return sorted({view for route in self.routes.values() for view in route.views + route.reference_views})

    @property
    def quality_estimator(self) -> str:
        """The name of the estimator of recognisability. Bundles from before version 0.7 do not state it."""
        return str(self.config.get("quality_estimator", "tiny"))

    @cached_property
    def strongest_route(self) -> str:
        """The name of the last route that can decide alone."""
        name = find_strongest_route(self.thresholds)
        if name is None:
            raise InvalidBundle("no route of the bundle has thresholds")
        return name

    @property
    def embedding_view(self) -> View:
        """The view that `Probe.embedding` returns: that of the strongest route's scorer with the largest weight."""
        route = self.routes[self.strongest_route]
        return View(route.scorers[int(route.fusion.argmax())].descriptor)

    def build_cascade(
        self,
        fmr: float,
        route: str | None = None,
        suspended_routes: Collection[str] = (),
        adapted_thresholds: AdaptedThresholds | None = None,
    ) -> Cascade:
        """Return the cascade that decides at the target `fmr`: the selector's, or `route` alone if one is given.

        It skips `suspended_routes`, and applies a gallery's `adapted_thresholds`. Raises `UnknownRoute` or
        `UnsupportedRate`.
        """
        uses_ranges = self.config["selector"]["kind"] == "ranges"
        if route is not None:
            cascade = Cascade(build_single_route_plan(self.thresholds, fmr, [route]), FixedRangesPolicy([], [route]))
        elif uses_ranges:
            cascade = self.build_ranges_cascade(fmr, suspended_routes)
        else:
            cascade = self._build_learned_cascade(fmr, suspended_routes)
        if not adapted_thresholds:
            return cascade
        return replace(cascade, plan=adapted_thresholds.adjust_plan(cascade.plan, fmr, bool(route) or uses_ranges))

    def build_ranges_cascade(self, fmr: float, suspended_routes: Collection[str] = ()) -> Cascade:
        """Return the cascade in which the config's fixed quality ranges select one route, at the target `fmr`."""
        rules = self.config["selector"]["ranges"]
        names = {rule["route"] for rule in rules} - set(suspended_routes)
        names.add(list(self.routes)[-1])
        plan = build_single_route_plan(self.thresholds, fmr, names)
        return Cascade(plan, FixedRangesPolicy(rules, plan.routes, self.measures))

    def _build_learned_cascade(self, fmr: float, suspended_routes: Collection[str]) -> Cascade:
        skipped_routes = list(suspended_routes)
        for name, route in self.routes.items():
            # A route whose projection is zero would reject every probe.
            if route.gallery_projection and not route.gallery_projection.projection.any():
                skipped_routes.append(name)
        plan = build_cascade_plan(self.thresholds, fmr, skipped_routes)
        error_cost = MISS_BUDGET_COST_FRACTION * self.estimate_cost(list(plan.routes)) / self.config["miss_budget"]
        policy = MinExpectedLossPolicy(self.forest, list(self.routes), plan.routes, self.estimate_cost, error_cost)
        return Cascade(plan, policy)

    def replace_routes(self, routes: Mapping[str, Route]) -> "Bundle":
        """Return a bundle with these variants of its `routes`. Its templates and fingerprint do not change."""
        if not routes:
            return self
        bundle = replace(self, routes={**self.routes, **routes})
        object.__setattr__(bundle, "stored_fingerprint", self.fingerprint)
        return bundle

    def estimate_cost(self, routes: list[str]) -> float:
        """Return the milliseconds that `routes` take together on one probe."""
        return self.costs.sum_route_costs(routes, self.views)

    def serialize_contents(self) -> tuple[dict[str, Any], bytes]:
        """Return the manifest without its fingerprint, and the bytes of the array file. Their keys are the format."""
        manifest = {
            "format": BUNDLE_FORMAT,
            "config": self.config,
            "measures": self.measures,
            "gate": asdict(self.gate),
            "order": list(self.routes),
            "scorers": {name: [scorer.name for scorer in route.scorers] for name, route in self.routes.items()},
            "models": self.models,
            "people": {name: route.subject_count for name, route in self.thresholds.items()},
            "provenance": self.provenance,
        }
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **self._collect_arrays())
        return manifest, buffer.getvalue()

    def _collect_arrays(self) -> dict[str, Array]:
        groups: dict[str, dict[str, Array]] = {"pose": {"model": self.pose_model}, "forest": vars(self.forest)}
        if self.treatment_policy:
            groups["treatments"] = vars(self.treatment_policy.forest)
        for name, route in self.routes.items():
            thresholds = self.thresholds[name]
            groups[f"route/{name}"] = {
                "fusion": route.fusion,
                "thresholds": thresholds.thresholds,
                "joint": thresholds.joint,
                "reject": np.array(thresholds.reject_llr),
                "easy_reject": np.array(thresholds.easy_reject_llr),
            }
            groups[f"route/{name}/ramps"] = vars(route.basis)
            groups[f"route/{name}/calibration"] = vars(route.calibration)
            if route.gallery_projection:
                groups[f"route/{name}/site"] = vars(route.gallery_projection)
            if not self.config["routes"][name]["fuses"]:
                (scorer,) = route.scorers
                groups[f"scorer/{name}"] = {"centre": scorer.centre, "cohort": scorer.cohort}
                for index, reducer in enumerate(scorer.reducers):
                    groups[f"scorer/{name}/{index}"] = get_learned_state(reducer)
        return {f"{group}/{key}": array for group, arrays in groups.items() for key, array in sorted(arrays.items())}


def compute_fingerprint(manifest: dict[str, Any], array_bytes: bytes) -> str:
    """Return 16 hexadecimal digits of the SHA-256 of `manifest` and the array file `array_bytes`."""
    digest = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode())
    digest.update(array_bytes)
    return digest.hexdigest()[:16]
