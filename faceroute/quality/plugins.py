"""The interface of quality measures that plugins add."""

import keyword
import math
from collections.abc import Iterable, Sequence
from typing import ClassVar, Protocol

from faceroute import parts
from faceroute.errors import InvalidConfig
from faceroute.faces.face import Face
from faceroute.quality.vector import MEASURES, Quality


class Measure(Protocol):
    """A plugin that adds values to `Quality`, in the entry-point group `faceroute.measures`.

    The constructor takes the options from the config as keyword arguments. Threads share one instance. The selector
    can read the values; they do not enter calibration, and never cause a retake.
    """

    #: The attribute names of the values, as a class attribute. Each must be a Python identifier that neither
    #: `Quality` nor another measure uses; otherwise the config raises `InvalidConfig`.
    names: ClassVar[tuple[str, ...]]

    @property
    def models(self) -> tuple[str, ...]:
        """The hexadecimal SHA-256 of each model file that the measure runs. It may be a plain attribute."""

    def measure(self, face: Face) -> Sequence[float]:
        """Return one finite number for each of `names`, in that order, without modifying `face`.

        Any other result raises `InvalidConfig`, so a measure that can fail should report that in one of its values.
        """


def get_measure_names(specs: Iterable[parts.Spec]) -> tuple[str, ...]:
    """Return the columns of the quality vector with the measure plugins `specs`, without loading their models.

    Raise `InvalidConfig` if a plugin is not installed, or adds an invalid or duplicate name.
    """
    names = list(MEASURES)
    for spec in specs:
        for name in parts.load_component_class("measures", spec["part"]).names:
            is_duplicate = name in names or hasattr(Quality, name)
            if is_duplicate or not name.isidentifier() or keyword.iskeyword(name):
                raise InvalidConfig(
                    f"the measure {spec['part']} adds {name!r}, which is taken or is not a Python identifier"
                )
            names.append(name)
    return tuple(names)


def run_measure_plugin(plugin: Measure, face: Face) -> dict[str, float]:
    """Return the values of `plugin` for `face` by name. Raise `InvalidConfig` unless each name has a finite one."""
    values = [float(value) for value in plugin.measure(face)]
    if len(values) != len(plugin.names) or not all(map(math.isfinite, values)):
        raise InvalidConfig(
            f"the measure {type(plugin).__name__} returned {values} for {face.photo.name}; "
            f"it must return a finite number for each of {', '.join(plugin.names)}"
        )
    return dict(zip(plugin.names, values, strict=True))
