"""The protocols of a route's three component types, and helpers that identify components and validate their options.

A constructor takes only options. Their names are config keys and are stored in bundles, so they must not change.
`fit` keeps its learned state as arrays, in attributes whose names end in an underscore, and a bundle stores exactly
those. After `fit`, a component must be thread-safe. No method may modify its arguments.
"""

import json
import math
from typing import Any, ClassVar, NamedTuple, Protocol

from faceroute import parts
from faceroute.arrays import Array
from faceroute.errors import InvalidConfig
from faceroute.faces.face import Face


class Descriptor(Protocol):
    """Extracts a feature vector from an aligned face. It is not fitted, and it must be deterministic and thread-safe.

    The constructor's parameters are the descriptor's options in a config.
    """

    @property
    def models(self) -> tuple[str, ...]:
        """The SHA-256 of each model file that the descriptor runs. A plain attribute also satisfies the protocol."""

    def describe(self, face: Face) -> Array:
        """Return a finite float32 vector, of the same length for every `face`.

        `face.crop` is the aligned 112 x 112 uint8 RGB image, and `face.grey` is its greyscale version.
        """


class Reducer(Protocol):
    """A learned map from feature vectors to vectors with, usually, fewer dimensions.

    The constructor's parameters are the reducer's options in a config. The class attribute `supervised` tells whether
    `fit` reads the subject labels. After `fit`, the reducer must be thread-safe.
    """

    #: Whether `fit` reads `people`, and therefore benefits from varied photos of each subject.
    supervised: ClassVar[bool]

    def fit(self, vectors: Array, people: Array) -> None:
        """Learn from the N x D `vectors` and their N subject labels, `people`.

        Keep all learned state as arrays, in attributes whose names end in an underscore. A bundle stores exactly those,
        and restores them on a new instance without calling `fit`.
        """

    def transform(self, vectors: Array) -> Array:
        """Map the N x D `vectors` to an N x d array. Each row of the result depends on its input row alone."""


class Matcher(Protocol):
    """Builds a template from a subject's vectors, and scores probes against templates. It must be thread-safe.

    The constructor's parameters are the matcher's options in a config.
    """

    def enrol(self, vectors: Array, cohort: Array) -> Array:
        """Return the template of one subject's N x d unit `vectors`, as a vector whose length does not depend on N.

        `cohort` holds M x d unit vectors of other subjects.
        """

    def compare(self, probes: Array, templates: Array) -> Array:
        """Return the P x R scores of P x d unit `probes` against R `templates`, each a row that `enrol` returned.

        A higher score means more similar, on roughly the scale of a cosine.
        """


def get_learned_state(component: object) -> dict[str, Array]:
    """Return the attributes of `component` that a bundle stores, which are those whose names end in an underscore."""
    return {name: value for name, value in vars(component).items() if name.endswith("_")}


def validate_integer(name: str, value: int, minimum: int = 1, maximum: float = math.inf) -> int:
    """Return the option `name`'s `value`. Raise `InvalidConfig` unless it is an int in [`minimum`, `maximum`]."""
    if type(value) is not int or not minimum <= value <= maximum:
        bounds = f"from {minimum} to {maximum}" if maximum < math.inf else f">= {minimum}"
        raise InvalidConfig(f"{name} must be an integer {bounds}, got {value!r}")
    return value


def validate_range(name: str, value: float, minimum: float, maximum: float) -> float:
    """Return the option `name`'s `value`. Raise `InvalidConfig` unless it is a number in [`minimum`, `maximum`]."""
    if type(value) not in (int, float) or not minimum <= value <= maximum:
        raise InvalidConfig(f"{name} must be a number from {minimum} to {maximum}, got {value!r}")
    return value


def validate_boolean(name: str, value: bool) -> bool:
    """Return the option `name`'s `value`. Raise `InvalidConfig` unless it is a bool."""
    if type(value) is not bool:
        raise InvalidConfig(f"{name} must be true or false, got {value!r}")
    return value


class View(NamedTuple):
    """A descriptor together with the crop that it reads."""

    #: The descriptor's key, from `format_spec_key`.
    descriptor: str
    #: Whether it reads the horizontally flipped crop.
    mirrored: bool = False


def format_spec_key(spec: parts.Spec) -> str:
    """Return the canonical JSON of `spec`, which identifies a component with its options."""
    return json.dumps(spec, sort_keys=True)


def get_descriptor_keys(route_config: dict[str, Any]) -> tuple[str, str]:
    """Return the keys of the probe descriptor and the reference descriptor in `route_config`."""
    probe_spec = route_config["descriptor"]
    reference_spec = route_config["reference_descriptor"] or probe_spec
    return format_spec_key(probe_spec), format_spec_key(reference_spec)
