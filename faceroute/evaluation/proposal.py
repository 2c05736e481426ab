"""Build a training config from the Pareto front of a route comparison."""

import re

import tomli_w

from faceroute.bundle.files import SHIPPED_BUNDLE_NAMES
from faceroute.calibration.fitting import SAMPLE_SIZE_MARGIN, supports_target_fmr
from faceroute.datasets.split import FRACTIONS_WITH_FITTING
from faceroute.evaluation.compare import GridResult
from faceroute.evaluation.grid import format_component_name, get_route_components
from faceroute.training.config import Config, RouteConfig, read_config
from faceroute.training.inheritance import is_detector_compatible

#: With fewer subjects, the split leaves fewer than two for training the selector.
MIN_TRAINING_SUBJECTS = 14
NETWORK_ROUTE_NAMES = ("tiny", "dcnn")


def list_network_descriptors(detector: str) -> list[str]:
    """Return the network descriptors of the shipped config that is compatible with `detector`, in the grid's syntax.

    If none is compatible, use "offline", which needs no download.
    """
    routes = _read_network_routes(_find_compatible_base(detector) or "offline")
    return [format_component_name(get_route_components(route)[0]) for route in routes.values()]


def propose_config(comparison: GridResult, fmr: float | None = None) -> Config:
    """Return a config of the Pareto front of `comparison`, with the target `fmr` or else the default target.

    If there are too few subjects to support the target, the network routes of a compatible shipped bundle are appended.
    """
    routes = {_format_route_key(result.route): result.route for result in comparison.find_pareto_front()}
    settings: dict[str, object] = {"detector": comparison.detector, "routes": routes}
    if fmr:
        settings["fmr"] = fmr
    config = Config.model_validate(settings)
    base = _find_compatible_base(config.detector)
    calibration_count = int(comparison.people * FRACTIONS_WITH_FITTING["calibration"])
    if base is None or supports_target_fmr(calibration_count, config.fmr / SAMPLE_SIZE_MARGIN):
        return config
    return Config.model_validate(settings | {"base": base, "routes": routes | _read_network_routes(base)})


def format_toml(config: Config) -> bytes:
    """Return the explicitly set keys of `config` as TOML in UTF-8."""
    return tomli_w.dumps(config.model_dump(exclude_unset=True)).encode()


def _find_compatible_base(detector: str) -> str | None:
    for name in SHIPPED_BUNDLE_NAMES:
        if is_detector_compatible(read_config(name).detector, detector):
            return name
    return None


def _read_network_routes(config_name: str) -> dict[str, RouteConfig]:
    return {name: route for name, route in read_config(config_name).routes.items() if name in NETWORK_ROUTE_NAMES}


def _format_route_key(route: RouteConfig) -> str:
    """Return a valid route name. It includes the descriptor's options, which may be all that distinguishes routes."""
    descriptor, *other_components = get_route_components(route)
    descriptor_name = "_".join(re.findall(r"\w+", format_component_name(descriptor)))
    return "+".join([descriptor_name, *(component.part for component in other_components)])
