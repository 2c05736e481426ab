"""Training configs: a pool of routes and a selector. The field names are the config keys."""

import tomllib
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from faceroute import parts
from faceroute.errors import InvalidConfig
from faceroute.parts import Spec
from faceroute.quality.estimator import DEFAULT_ESTIMATOR
from faceroute.quality.plugins import get_measure_names
from faceroute.recognizers.contracts import View, get_descriptor_keys
from faceroute.recognizers.route import get_views

Fraction = Annotated[float, Field(gt=0, lt=1)]
RouteName = Annotated[str, Field(pattern=r"^\w[\w.+-]*$")]
#: The limit on the sum of `fmr_share` over all routes but the last.
MAX_EARLY_FMR_FRACTION = 0.9


class StrictModel(BaseModel):
    """An immutable config table that rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class ComponentConfig(BaseModel):
    """A component, written as its name or as a table of `part` (the name) and its options."""

    model_config = ConfigDict(extra="allow", frozen=True)
    part: str

    @model_validator(mode="before")
    @classmethod
    def _expand_name(cls, value: object) -> object:
        return {"part": value} if isinstance(value, str) else value


class RouteConfig(StrictModel):
    """A route: either a descriptor with reducers and a matcher, or a fusion of earlier routes."""

    descriptor: ComponentConfig | None = None
    reference_descriptor: ComponentConfig | None = None
    reducers: list[ComponentConfig] = []
    matcher: ComponentConfig = ComponentConfig(part="cosine")
    fuses: list[str] = []
    mirrored: bool = False
    centred: bool = True
    cohort: int = Field(256, ge=2)
    least_people: int = Field(default=24, ge=2)
    fmr_share: Fraction = 0.1
    rejects: bool = True

    def get_descriptor_specs(self) -> tuple[str, str]:
        """Return the keys of the probe descriptor and of the reference descriptor."""
        return get_descriptor_keys(self.model_dump())

    def validate_components(self) -> None:
        """Raise `InvalidConfig` for an unknown component, or for an invalid option of a reducer or the matcher."""
        if self.descriptor:
            parts.load_component_class("descriptors", self.descriptor.part)
        parts.build("matchers", self.matcher.model_dump())
        for reducer in self.reducers:
            parts.build("reducers", reducer.model_dump())

    def get_scoring_spec(self) -> dict[str, object]:
        """Return the settings that determine the scores. Routes with equal scoring specs are interchangeable."""
        return self.model_dump(exclude={"least_people", "fmr_share", "rejects"})


class RangeRule(StrictModel):
    """Selects `route` for a probe whose quality measures all lie in the intervals `within`."""

    route: str
    within: dict[str, tuple[float, float]] = {}


class SelectorConfig(StrictModel):
    """The selector: gradient-boosted trees, or fixed quality ranges."""

    kind: Literal["learned", "ranges"] = "learned"
    trees: int = Field(default=24, ge=1)
    depth: int = Field(default=3, ge=1, le=8)
    ranges: list[RangeRule] = []


class Config(StrictModel):
    """A whole training config. docs/reference/configs.md describes the keys."""

    detector: str = "yunet"
    quality_estimator: str = DEFAULT_ESTIMATOR
    measures: list[ComponentConfig] = []
    treatments: list[ComponentConfig] = []
    base: str | None = None
    fmr: Fraction = 1e-3
    miss_budget: Fraction = 1e-3
    seed: int = Field(0, ge=0)
    degraded_copies: int = Field(2, ge=0)
    varied_copies: int = Field(4, ge=0)
    routes: dict[RouteName, RouteConfig] = Field(min_length=1, max_length=12)
    selector: SelectorConfig = SelectorConfig()

    def override_settings(self, **settings: object) -> "Config":
        """Return a copy with the `settings` that are not None. Raise `InvalidConfig` if the result is invalid."""
        overrides = {name: value for name, value in settings.items() if value is not None}
        # An unset `treatments` must stay unset, because it is then inherited from the base bundle.
        current = self.model_dump(exclude={"treatments"} - self.model_fields_set)
        return _validate_config(current | overrides, "the options")

    def validate_components(self) -> None:
        """Validate every route's components, so that `InvalidConfig` is raised before any photo is read."""
        for route in self.routes.values():
            route.validate_components()

    def get_measure_specs(self) -> list[Spec]:
        return [measure.model_dump() for measure in self.measures]

    def get_treatment_specs(self) -> list[Spec]:
        return [treatment.model_dump() for treatment in self.treatments]

    def get_member_routes(self, route: str) -> list[str]:
        """Return the names of the routes that `route` fuses, or `[route]` if it is not a fusion."""
        return self.routes[route].fuses or [route]

    def get_views(self, route: str) -> list[View]:
        """Return the views that `route` reads from probes and references."""
        descriptor_keys: list[str] = []
        for member in self.get_member_routes(route):
            descriptor_keys += self.routes[member].get_descriptor_specs()
        return get_views(descriptor_keys, self.routes[route].mirrored)

    @model_validator(mode="after")
    def _validate_treatments(self) -> Self:
        names = [treatment.part for treatment in self.treatments]
        if len(set(names)) < len(names):
            raise ValueError(f"treatments must list each treatment once, got {names}")
        return self

    @model_validator(mode="after")
    def _validate_routes(self) -> Self:
        descriptor_routes: set[str] = set()
        for name, route in self.routes.items():
            if bool(route.descriptor) == bool(route.fuses):
                raise ValueError(f"route {name} needs either a descriptor or a list of routes that it fuses")
            unknown = sorted(set(route.fuses) - descriptor_routes)
            if unknown:
                raise ValueError(f"route {name} fuses {unknown}, which must be descriptor routes listed before it")
            if route.descriptor:
                descriptor_routes.add(name)
        early_fraction = sum(route.fmr_share for route in list(self.routes.values())[:-1])
        if early_fraction > MAX_EARLY_FMR_FRACTION:
            raise ValueError(
                f"fmr_share must sum to at most {MAX_EARLY_FMR_FRACTION} over the routes before the last, "
                f"got {early_fraction:g}"
            )
        return self

    @model_validator(mode="after")
    def _validate_ranges(self) -> Self:
        rules = self.selector.ranges
        measures = get_measure_names(self.get_measure_specs())
        for rule in rules:
            if rule.route not in self.routes or not set(rule.within) <= set(measures):
                raise ValueError(f"the range for {rule.route} must name a route, and measures from {measures}")
        if (rules and rules[-1].within) or (self.selector.kind == "ranges" and not rules):
            raise ValueError("selector.ranges must end with a rule without `within`, for all other probes")
        return self


def list_config_names() -> list[str]:
    """Return the sorted names of the shipped configs."""
    entries = files("faceroute.configs").iterdir()
    return sorted(entry.name.removesuffix(".toml") for entry in entries if entry.name.endswith(".toml"))


def read_config(name_or_path: str | Path) -> Config:
    """Return the config in the TOML file `name_or_path`, or else the shipped config of that name.

    Raise `InvalidConfig` if it cannot be read or is invalid.
    """
    name = str(name_or_path)
    stem = name.removeprefix("configs/").removesuffix(".toml")
    is_shipped = stem in list_config_names() and not Path(name).is_file()
    source = files("faceroute.configs") / f"{stem}.toml" if is_shipped else Path(name)
    try:
        return _validate_config(tomllib.loads(source.read_text(encoding="utf-8-sig")), name)
    except OSError as error:
        raise InvalidConfig(
            f"{name}: {error.strerror}; config must be a file or one of {', '.join(list_config_names())}"
        ) from error
    except RecursionError:
        raise InvalidConfig(f"{name} is nested too deeply to be a config") from None
    except ValueError as error:
        raise InvalidConfig(f"{name} is not TOML in UTF-8: {error}") from error


def _validate_config(settings: dict[str, object], origin: str) -> Config:
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        messages = [_format_validation_error(details) for details in error.errors()]
        raise InvalidConfig(f"{origin}: {'; '.join(messages)}") from error


def _format_validation_error(details: Mapping[str, Any]) -> str:
    is_unknown_key = details["type"] == "extra_forbidden"
    message = "no such key" if is_unknown_key else details["msg"].removeprefix("Value error, ")
    key_path = ".".join(map(str, details["loc"]))
    return f"{key_path}: {message}" if details["loc"] else message
