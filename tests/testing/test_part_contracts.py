"""The contract checks on every installed component, including those of plugins."""

import pytest
from support import skip_unavailable

from faceroute import parts
from faceroute.errors import InvalidConfig
from faceroute.faces import tiny_network
from faceroute.runtime.models import RESNET50, SFACE, YUNET
from faceroute.testing import check_part

COMPONENT_TYPES = ["detectors", "descriptors", "reducers", "matchers", "measures"]
OPTIONS = {"arcface": {"file": str(tiny_network.TINY_WEIGHTS_PATH)}, "resnet50": {"side": 64}}
# MediaPipe needs an optional dependency, and has separate tests.
EXCLUDED_NAMES = {"mediapipe"}


@pytest.mark.parametrize(
    ("component_type", "name"),
    [
        (component_type, name)
        for component_type in COMPONENT_TYPES
        for name in parts.list_names(component_type)
        if name not in EXCLUDED_NAMES
    ],
)
def test_a_component_satisfies_its_contract(component_type, name, request):
    for model in (YUNET, SFACE, RESNET50):
        is_required = model.sha256 in getattr(parts.load_component_class(component_type, name), "models", ())
        if is_required and not (request.getfixturevalue("models") / model.file_name).exists():
            skip_unavailable(f"{model.file_name} is missing; `make test` downloads it")
    check_part(component_type, name, **OPTIONS.get(name, {}))


@pytest.mark.parametrize("component_type", COMPONENT_TYPES)
def test_an_unknown_name_is_rejected_with_the_installed_names(component_type):
    with pytest.raises(InvalidConfig, match=parts.list_names(component_type)[0]):
        parts.build(component_type, {"part": "nonexistent"})


@pytest.mark.parametrize("component_type", COMPONENT_TYPES)
@pytest.mark.parametrize("name", ["os:system", "..linear", "__init__", "faceroute.recognizers.matchers:Cosine"])
def test_an_import_path_is_rejected_as_a_name(component_type, name):
    with pytest.raises(InvalidConfig, match="not among the installed"):
        parts.build(component_type, {"part": name})


@pytest.mark.parametrize("component_type", COMPONENT_TYPES)
def test_an_unknown_option_is_rejected(component_type):
    with pytest.raises(InvalidConfig, match="colour"):
        parts.build(component_type, {"part": parts.list_names(component_type)[0], "colour": "red"})
