import pytest

from faceroute.testing import check_modality, check_part

COMPONENT_NAMES = {
    "detectors": "equalised",
    "measures": "symmetry",
    "treatments": "positive",
    "liveness": "colourful",
    "descriptors": "edges",
    "reducers": "projection",
    "matchers": "median",
}


@pytest.mark.parametrize("component_type", COMPONENT_NAMES)
def test_component_satisfies_its_contract(component_type: str) -> None:
    check_part(component_type, COMPONENT_NAMES[component_type])


def test_modality_satisfies_its_contract() -> None:
    reference = [0.11, 0.2, 0.09, 0.31, 0.14, 0.12, 0.4, 0.1]
    genuine = [0.12, 0.18, 0.1, 0.33, 0.13, 0.12, 0.35, 0.11]
    check_modality("rhythm", enrolment=[reference], genuine=genuine, impostor=reference[::-1], failed=reference[:3])
