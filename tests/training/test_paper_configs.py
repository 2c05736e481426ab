"""Each paper's config trains on real faces, and its bundle verifies like any other."""

import subprocess
import sys

import cv2
import numpy as np
import pytest
import safetensors.numpy
from sklearn.datasets import load_sample_image
from support import get_photo_path, list_samples, skip_unavailable

import faceroute
from faceroute.bundle.files import write_bundle
from faceroute.runtime.graphs import prepare_resnet
from faceroute.runtime.models import RESNET50, Network
from faceroute.training.config import read_config
from faceroute.training.train import train_bundle

PRINT_TRAINING_IMPORTS = """
import sys, faceroute
for bundle_directory in sys.argv[2:]:
    verifier = faceroute.load(bundle_directory)
    verifier.verify(sys.argv[1], verifier.template([sys.argv[1]]))
print(*{"faceroute.training", "sklearn", "scipy", "torch"} & set(sys.modules))
"""
FAST_DESCRIPTOR_OPTIONS = {"resnet50": {"side": 64}, "firefly": {"exact": True}}
CONFIG_NAMES = ["reduction", "survey", "firefly", "backup"]
IMAGENET_DAISY_CLASS = 985
UNSEEN_SUBJECTS = range(31, 39)
PROBE_PHOTOS = (4, 5, 6, 7)
#: Probes x templates.
GENUINE_MASK = np.repeat(np.eye(len(UNSEEN_SUBJECTS), dtype=bool), len(PROBE_PHOTOS), axis=0)


@pytest.fixture(scope="module")
def resnet_weights(models):
    if not (models / RESNET50.file_name).exists():
        skip_unavailable("ResNet-50 is unavailable; `make test` fetches it")
    return RESNET50.read_bytes()


@pytest.fixture(scope="module")
def bundles_directory(resnet_weights, tmp_path_factory):
    samples = [sample for sample in list_samples(1, 30) if int(sample.path.stem) <= 5]
    directory = tmp_path_factory.mktemp("papers")
    for name in CONFIG_NAMES:
        config = read_config(name)
        routes = config.model_dump()["routes"]
        for route in routes.values():
            route["descriptor"] |= FAST_DESCRIPTOR_OPTIONS.get(route["descriptor"]["part"], {})
        config = config.override_settings(routes=routes, degraded_copies=1, varied_copies=1)
        write_bundle(train_bundle(samples, config).build_bundle(), directory / name)
    return directory


@pytest.fixture(scope="module")
def results(bundles_directory):
    """For each config name, the probes x templates verification results on the unseen subjects."""
    return {name: verify_unseen_subjects(faceroute.load(bundles_directory / name)) for name in CONFIG_NAMES}


def verify_unseen_subjects(verifier):
    templates = []
    probes = []
    for subject in UNSEEN_SUBJECTS:
        templates.append(verifier.template([get_photo_path(subject, number) for number in (1, 2, 3)]))
        probes += [verifier.probe(get_photo_path(subject, number)) for number in PROBE_PHOTOS]
    return [[verifier.verify(probe, template) for template in templates] for probe in probes]


def get_match_mask(result_rows):
    return np.array([[bool(result) for result in row] for row in result_rows])


def test_the_resnet_graph_classifies_a_daisy(resnet_weights):
    image = cv2.resize(load_sample_image("flower.jpg"), (336, 224), interpolation=cv2.INTER_AREA)
    features = Network(prepare_resnet(resnet_weights, 4))(image[None]).ravel()
    tensors = safetensors.numpy.load(resnet_weights)
    logits = tensors["classifier.1.weight"] @ features + tensors["classifier.1.bias"]
    assert logits.argmax() == IMAGENET_DAISY_CLASS


@pytest.mark.parametrize("name", CONFIG_NAMES)
def test_the_genuine_template_usually_ranks_first(results, name):
    scores = [[result.steps[-1].score for result in row] for row in results[name]]
    assert (np.argmax(scores, axis=1) == GENUINE_MASK.argmax(axis=1)).mean() >= 5 / 8


@pytest.mark.parametrize("name", CONFIG_NAMES)
def test_impostors_rarely_match(results, name):
    assert get_match_mask(results[name])[~GENUINE_MASK].mean() <= 2 / 56


# firefly's recurrent route ranks subjects, but is too weak to reach a threshold that nine subjects can support.
@pytest.mark.parametrize("name", ["reduction", "survey", "backup"])
def test_genuine_probes_often_match(results, name):
    assert get_match_mask(results[name])[GENUINE_MASK].mean() >= 3 / 8


@pytest.mark.parametrize("name", CONFIG_NAMES)
def test_only_firefly_measures_occlusion(bundles_directory, name):
    probe = faceroute.load(bundles_directory / name).probe(get_photo_path(31, 4))
    assert hasattr(probe.quality, "occlusion") == (name == "firefly")


def test_verification_imports_no_training_module(bundles_directory):
    bundle_directories = [bundles_directory / name for name in CONFIG_NAMES]
    command = [sys.executable, "-c", PRINT_TRAINING_IMPORTS, get_photo_path(31), *bundle_directories]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.split() == []
