"""Build grids of routes, and parse and format route names such as `hog+pca(components=64)+lda+cosine`."""

import inspect
import json
import re
import tomllib
from collections.abc import Sequence
from itertools import product

from faceroute import parts
from faceroute.errors import InvalidConfig
from faceroute.training.config import ComponentConfig, RouteConfig

CLASSICAL_DESCRIPTORS = ("pixels", "hog", "lbp", "dct", "gabor", "statistics")
REDUCERS = ("pca", "pca+lda")
MATCHERS = ("cosine", "knn", "svm")
NO_REDUCER = "none"
#: Matches NAME or NAME(OPTIONS), and captures both.
COMPONENT_PATTERN = r"""\s*([\w.-]+)\s*(?:\(((?:"[^"]*"|'[^']*'|[^()"'])*)\))?\s*"""
CHAIN_PATTERN = rf"{COMPONENT_PATTERN}(?:\+{COMPONENT_PATTERN})*"


def build_route_grid(descriptors: Sequence[str], reducers: Sequence[str], matchers: Sequence[str]) -> list[RouteConfig]:
    """Return the distinct routes in the Cartesian product of `descriptors`, chains of `reducers` and `matchers`.

    Raise `InvalidConfig` for invalid syntax, an unknown component or an invalid option.
    """
    chains = [[] if text.strip() == NO_REDUCER else _parse_components(text, allow_chain=True) for text in reducers]
    descriptor_configs = [_parse_components(text, allow_chain=False)[0] for text in descriptors]
    matcher_configs = [_parse_components(text, allow_chain=False)[0] for text in matchers]
    routes_by_name = {}
    for descriptor, chain, matcher in product(descriptor_configs, chains, matcher_configs):
        route = RouteConfig.model_validate({"descriptor": descriptor, "reducers": chain, "matcher": matcher})
        route.validate_components()
        routes_by_name[format_route_name(route)] = route
    return list(routes_by_name.values())


def set_dimensions(route: RouteConfig, dimensions: int) -> RouteConfig:
    """Return a copy of `route` that reduces to `dimensions`.

    This sets the option `components` of the last reducer. If there is no such option, PCA is appended.
    """
    reducers = list(route.reducers)
    if not (reducers and _has_components_option(reducers[-1])):
        reducers.append(ComponentConfig(part="pca"))
    reducers[-1] = reducers[-1].model_copy(update={"components": dimensions})
    return route.model_copy(update={"reducers": reducers})


def get_route_components(route: RouteConfig) -> list[ComponentConfig]:
    """Return the descriptor, the reducers and the matcher of `route`, which must not be a fusion."""
    assert route.descriptor, "fused routes are not compared"
    return [route.descriptor, *route.reducers, route.matcher]


def format_route_name(route: RouteConfig) -> str:
    """Return the names of the components of `route`, joined by "+"."""
    return "+".join(map(format_component_name, get_route_components(route)))


def format_component_name(component: ComponentConfig) -> str:
    """Return `component` in the syntax that `build_route_grid` parses, with its options sorted."""
    options = ",".join(f"{key}={json.dumps(value)}" for key, value in sorted((component.model_extra or {}).items()))
    return f"{component.part}({options})" if options else component.part


def _has_components_option(reducer: ComponentConfig) -> bool:
    return "components" in inspect.signature(parts.load_component_class("reducers", reducer.part)).parameters


def _parse_components(text: str, allow_chain: bool) -> list[ComponentConfig]:
    expected = "expected NAME or NAME(option=value, ...), with strings in quotes"
    if allow_chain:
        expected += " and components joined by +"
    if not re.fullmatch(CHAIN_PATTERN if allow_chain else COMPONENT_PATTERN, text):
        raise InvalidConfig(f"cannot parse {text!r}; {expected}")
    components = []
    for name, options_text in re.findall(COMPONENT_PATTERN, text):
        try:
            options = tomllib.loads(f"options = {{{options_text}}}")["options"]
        except tomllib.TOMLDecodeError as error:
            raise InvalidConfig(f"cannot parse the options of {text!r}; {expected}") from error
        components.append(ComponentConfig.model_validate(options | {"part": name}))
    return components
