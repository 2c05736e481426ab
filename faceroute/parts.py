"""Look up components by name. Built-in components and plugins alike are entry points in the groups `faceroute.TYPE`.

A name can come from a bundle or from an edge device's server, so it only ever selects code that is installed.
"""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Literal, get_args

from faceroute.errors import InvalidConfig

ComponentType = Literal[
    "detectors", "descriptors", "reducers", "matchers", "measures", "treatments", "liveness", "modalities"
]
#: A component's name under the key "part", and its constructor's options under the other keys.
Spec = dict[str, Any]


@cache
def list_installed() -> dict[ComponentType, dict[str, EntryPoint]]:
    """Return the entry points by component type and name, from one scan of the installed packages."""
    all_entry_points = entry_points()
    installed = {}
    for component_type in get_args(ComponentType):
        # A plugin overrides a built-in component of its name, so a new built-in cannot take over a user's bundle.
        ordered = sorted(all_entry_points.select(group=f"faceroute.{component_type}"), key=_is_plugin)
        installed[component_type] = {entry_point.name: entry_point for entry_point in ordered}
    return installed


def list_names(component_type: ComponentType) -> list[str]:
    """Return the sorted names of the installed components of `component_type`."""
    return sorted(list_installed()[component_type])


def load_component_class(component_type: ComponentType, name: str) -> Any:
    """Import the component `name`. Raises `InvalidConfig` if it is not installed or cannot be imported."""
    if name not in list_names(component_type):
        names = ", ".join(list_names(component_type)) or "there are none"
        raise InvalidConfig(f"{name!r} is not among the installed {component_type}: {names}")
    try:
        return list_installed()[component_type][name].load()
    except (ImportError, AttributeError) as error:
        raise InvalidConfig(f"{name!r} is among the {component_type} but cannot be imported: {error}") from error


def build(component_type: ComponentType, spec: Spec) -> Any:
    """Construct the component that `spec` describes. Raises `InvalidConfig` for an unknown name or option."""
    options = {key: value for key, value in spec.items() if key != "part"}
    try:
        return load_component_class(component_type, spec["part"])(**options)
    except TypeError as error:
        raise InvalidConfig(f"{spec['part']} does not take the options {options}: {error}") from error


def _is_plugin(entry_point: EntryPoint) -> bool:
    return not entry_point.value.startswith("faceroute.")
