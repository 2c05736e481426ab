"""The components from the papers, each compared with an independent implementation or a known result."""

import itertools
import math

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import fft, ndimage, signal, stats
from sklearn.decomposition import KernelPCA
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.neighbors import KNeighborsClassifier
from support import get_photo_path, list_samples, load_pixels

from faceroute import parts
from faceroute.arrays import unit_length
from faceroute.errors import InvalidConfig
from faceroute.faces.face import Face
from faceroute.faces.photo import Photo
from faceroute.recognizers.descriptors.firefly import Kapur
from faceroute.recognizers.descriptors.pixels import FACE_REGION, downscale_face

SMALL_IMAGES = arrays(np.uint8, (6, 6), elements=st.sampled_from([0, 1, 2, 40, 41, 90, 200, 255]))
COLOUR_BLOCKS = arrays(np.uint8, (7, 7, 3))


def build_component(component_type, name, **options):
    return parts.build(component_type, {"part": name, **options})


def compute_kapur_entropy(image, thresholds):
    class_histograms = np.split(np.bincount(image.ravel(), minlength=256), thresholds)
    return sum(stats.entropy(histogram) for histogram in class_histograms if histogram.any())


def build_block_face(blocks, detection):
    """Return a face whose crop is the 7 x 7 RGB image `blocks`, enlarged 16 times."""
    crop = blocks.repeat(16, axis=0).repeat(16, axis=1)
    return Face(Photo(crop), detection, np.eye(2, 3), crop, cv2.cvtColor(crop, cv2.COLOR_RGB2GRAY))


@pytest.fixture(scope="module")
def face(offline):
    return offline.extractor.extract_probe(Photo(get_photo_path(3))).face


@given(SMALL_IMAGES, st.integers(1, 3))
def test_dynamic_programming_finds_the_optimum_of_an_exhaustive_search(image, threshold_count):
    kapur = Kapur(image)
    candidates = itertools.combinations_with_replacement(np.unique(image), threshold_count)
    expected = max(kapur.compute_entropy(np.array(thresholds)) for thresholds in candidates)
    assert compute_kapur_entropy(image, kapur.search_exactly(threshold_count)) == pytest.approx(expected, abs=1e-9)


@given(SMALL_IMAGES, st.integers(1, 3))
def test_a_segmented_image_has_at_most_one_grey_level_per_class(image, threshold_count):
    kapur = Kapur(image)
    segmented = kapur.segment_image(kapur.search_exactly(threshold_count))
    assert len(np.unique(segmented)) <= threshold_count + 1


@pytest.mark.parametrize("threshold_count", [2, 3, 4, 5])
def test_the_firefly_search_is_within_a_thousandth_of_the_optimum(threshold_count):
    for image in map(load_pixels, range(1, 41, 5)):
        kapur = Kapur(image)
        optimum = compute_kapur_entropy(image, kapur.search_exactly(threshold_count))
        assert compute_kapur_entropy(image, kapur.search_with_firefly(threshold_count)) >= 0.999 * optimum


def test_the_inner_descriptor_reads_the_segmented_face(face):
    kapur = Kapur(face.grey)
    segmented = kapur.segment_image(kapur.search_exactly(2))
    downscaled = cv2.resize(segmented[FACE_REGION], (40, 48), interpolation=cv2.INTER_AREA)
    vector = build_component("descriptors", "firefly", thresholds=2, descriptor={"part": "grey"}).describe(face)
    np.testing.assert_allclose(vector, unit_length((downscaled - downscaled.mean()).ravel()), atol=1e-6)


def test_dct_equals_scipy(face):
    expected = fft.dctn(downscale_face(face).astype(float), norm="ortho")[:6, :6].ravel()[1:]
    vector = build_component("descriptors", "dct", block=6).describe(face)
    np.testing.assert_allclose(vector, unit_length(expected), atol=1e-5)


def test_lbp_samples_its_neighbours_on_a_circle(face):
    image = face.grey[FACE_REGION]
    expected = 0
    for angle in np.arange(8) * math.pi / 4:
        shifted = ndimage.shift(image * 1.0, (-2 * math.sin(angle), -2 * math.cos(angle)), order=1, mode="nearest")
        expected = 2 * expected + (shifted > image + 1e-3)
    codes = build_component("descriptors", "lbp").compute_codes(image)
    assert (codes == expected)[2:-2, 2:-2].mean() > 0.999


@pytest.mark.parametrize(("frequency_index", "orientation_index"), [(0, 0), (2, 3), (4, 6)])
def test_gabor_magnitudes_equal_those_of_opencv_kernels(face, frequency_index, orientation_index):
    image = cv2.resize(face.grey, (64, 64))
    wavelength = 4 * 2 ** (frequency_index / 2)
    angle = orientation_index * math.pi / 8
    real_kernel = cv2.getGaborKernel((63, 63), wavelength / 2, angle, wavelength, 1, 0)
    imaginary_kernel = cv2.getGaborKernel((63, 63), wavelength / 2, angle, wavelength, 1, math.pi / 2)
    expected = np.abs(signal.convolve2d(image - image.mean(), real_kernel + 1j * imaginary_kernel, "same", "wrap"))
    magnitudes = build_component("descriptors", "gabor").compute_magnitudes(image)
    actual = magnitudes[8 * frequency_index + orientation_index]
    assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.999


@given(COLOUR_BLOCKS)
def test_statistics_are_twenty_values_from_zero_to_one(face, blocks):
    values = build_component("descriptors", "statistics").describe(build_block_face(blocks, face.detection))
    assert len(values) == 20
    assert ((values >= 0) & (values <= 1)).all()


@given(COLOUR_BLOCKS)
def test_occlusion_measures_are_six_values_from_zero_to_one(face, blocks):
    values = build_component("measures", "occlusion").measure(build_block_face(blocks, face.detection))
    assert len(values) == 6
    assert all(0 <= value <= 1 for value in values)


def test_kernel_pca_with_every_point_as_a_centre_equals_the_exact_method(monkeypatch):
    training_points, test_points = np.split(np.random.default_rng(0).normal(size=(40, 4)) * [4, 3, 2, 1], [30])
    monkeypatch.setattr("faceroute.recognizers.reducers.pca.compute_cluster_centres", lambda *_, seed: training_points)
    reducer = build_component("reducers", "kpca", components=3)
    reducer.fit(training_points, np.arange(30))
    expected = KernelPCA(3, kernel="rbf", gamma=float(reducer.gamma_)).fit(training_points).transform(test_points)
    np.testing.assert_allclose(np.abs(reducer.transform(test_points)), np.abs(expected), atol=2e-3)


def test_ica_recovers_independent_sources():
    rng = np.random.default_rng(0)
    sources = rng.laplace(size=(2000, 3))
    mixtures = sources @ rng.normal(size=(3, 10))
    reducer = build_component("reducers", "ica")
    reducer.fit(mixtures, np.arange(2000))
    correlations = np.abs(np.corrcoef(sources.T, reducer.transform(mixtures).T)[:3, 3:])
    assert correlations.shape == (3, 3)
    assert (correlations.max(axis=1) > 0.99).all()


def test_lpp_separates_two_elongated_clusters_that_pca_would_merge():
    labels = np.arange(400) % 2
    points = np.random.default_rng(0).normal(size=(400, 2)) * [5, 0.02] + np.outer(labels, [0, 4])
    reducer = build_component("reducers", "lpp", components=1, neighbours=10)
    reducer.fit(points, labels)
    assert abs(np.corrcoef(reducer.transform(points)[:, 0], labels)[0, 1]) > 0.95


def test_the_recurrent_networks_gradients_equal_finite_differences():
    rng = np.random.default_rng(0)
    labels = np.arange(12) % 3
    vectors = rng.normal(size=(12, 11))
    classifier_weights = rng.normal(size=(12, 3))
    network = build_component("reducers", "recurrent", hidden=4, steps=3)
    network.mean_ = 0
    network.gain_ = 1
    network.inputs_ = rng.normal(0, 0.4, (11, 4))
    network.memory_ = rng.normal(0, 0.4, (4, 4))

    def compute_loss():
        odds = np.exp(network.transform(vectors) @ classifier_weights)
        return log_loss(labels, odds / odds.sum(axis=1, keepdims=True), normalize=False)

    gradients = network.compute_gradients(vectors, labels, classifier_weights)
    for weights, gradient in zip((network.inputs_, network.memory_, classifier_weights), gradients, strict=True):
        initial_loss = compute_loss()
        perturbation = rng.normal(0, 1e-7, weights.shape)
        weights += perturbation
        assert compute_loss() - initial_loss == pytest.approx((gradient * perturbation).sum(), rel=1e-3)


def test_training_the_recurrent_network_improves_its_auc_on_unseen_subjects():
    rng = np.random.default_rng(0)
    subject_ids = np.arange(600) // 6
    is_informative = np.arange(20) % 4 == 0
    subject_means = rng.normal(size=(100, 20)) * is_informative
    noise = rng.normal(size=(600, 20)) * (1.05 - is_informative)
    training_vectors, test_vectors = np.split((subject_means[subject_ids] + noise).astype(np.float32), [480])
    training_ids, test_ids = np.split(subject_ids, [480])

    def compute_auc(update_count):
        network = build_component("reducers", "recurrent", hidden=4, updates=update_count)
        network.fit(training_vectors, training_ids)
        states = unit_length(network.transform(test_vectors))
        return roc_auc_score((test_ids[:, None] == test_ids).ravel(), (states @ states.T).ravel())

    assert compute_auc(1) < 0.9
    assert compute_auc(300) > 0.97


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("knn", {"neighbours": 2}, 0.7),
        ("template", {"sensitivity": 0.7}, (3 - 1) / 4),
        ("template", {"sensitivity": 0.9}, (2 - 2) / 4),
    ],
)
def test_a_matcher_gives_the_hand_computed_score(name, options, expected):
    vectors = np.array([[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1.0]])
    matcher = build_component("matchers", name, slots=3, **options)
    template = matcher.enrol(vectors, vectors)
    assert matcher.compare(np.array([[0.8, 0.6, 0, 0]]), template[None]).item() == pytest.approx(expected)


@pytest.mark.parametrize(("rows", "expected"), [([0], 0.8), ([0, 1], 0.7), ([1, 0], 0.7), ([2, 1, 0], 1.4 / 3)])
def test_knn_counts_each_photo_once_in_any_order(rows, expected):
    vectors = np.eye(3)[rows]
    matcher = build_component("matchers", "knn")
    template = matcher.enrol(vectors, vectors)
    assert matcher.compare(np.array([[0.8, 0.6, 0]]), template[None]) == pytest.approx(expected)


def test_the_perceptron_learns_xor():
    positives = np.array([[1.0, 1], [-1, -1]])
    negatives = np.array([[1.0, -1], [-1, 1]])
    matcher = build_component("matchers", "perceptron", rate=1, momentum=0.9, epochs=500)
    templates = matcher.enrol(positives, negatives)[None]
    assert matcher.compare(positives, templates).min() > 0.2
    assert matcher.compare(negatives, templates).max() < -0.2


@pytest.mark.skipif(not hasattr(cv2, "face"), reason="it needs a contrib wheel, which `make test-opencv` installs")
@pytest.mark.parametrize(
    ("opencv_class_name", "reducer_specs"),
    [
        ("EigenFaceRecognizer", [{"part": "pca", "components": 39}]),
        (
            "FisherFaceRecognizer",
            [{"part": "pca", "components": 160}, {"part": "lda", "components": 39, "shrinkage": 0, "whiten": False}],
        ),
    ],
    ids=["Eigen", "Fisher"],
)
def test_pca_and_lda_agree_with_opencv(opencv_class_name, reducer_specs):
    samples = list_samples(1, 40)
    images = np.stack([cv2.imread(str(sample.path), cv2.IMREAD_GRAYSCALE) for sample in samples])
    _, labels = np.unique([sample.subject_id for sample in samples], return_inverse=True)
    is_enrolled = np.array([int(sample.path.stem) <= 5 for sample in samples])
    opencv_recognizer = getattr(cv2.face, opencv_class_name).create(39)
    opencv_recognizer.train(list(images[is_enrolled]), labels[is_enrolled])
    opencv_predictions = [opencv_recognizer.predict(image)[0] for image in images[~is_enrolled]]
    expected_accuracy = np.mean(opencv_predictions == labels[~is_enrolled])

    vectors = images.reshape(len(images), -1).astype(np.float32)
    for spec in reducer_specs:
        reducer = parts.build("reducers", spec)
        reducer.fit(vectors[is_enrolled], labels[is_enrolled])
        vectors = reducer.transform(vectors)
    classifier = KNeighborsClassifier(1).fit(vectors[is_enrolled], labels[is_enrolled])
    assert classifier.score(vectors[~is_enrolled], labels[~is_enrolled]) == pytest.approx(expected_accuracy, abs=0.02)


@pytest.mark.parametrize(
    ("component_type", "name", "option", "value"),
    [
        ("descriptors", "dct", "block", 41),
        ("descriptors", "firefly", "thresholds", 0),
        ("descriptors", "firefly", "exact", "no"),
        ("descriptors", "firefly", "descriptor", "unknown"),
        ("descriptors", "resnet50", "side", 224.5),
        ("reducers", "pca", "components", "64"),
        ("reducers", "kpca", "width", math.nan),
        ("matchers", "knn", "neighbours", 6),
        ("matchers", "svm", "penalty", -1),
        ("matchers", "template", "sensitivity", 80),
    ],
)
def test_the_error_for_an_invalid_option_names_it(component_type, name, option, value):
    with pytest.raises(InvalidConfig, match=option):
        build_component(component_type, name, **{option: value})


@pytest.mark.parametrize("name", parts.list_names("reducers"))
@pytest.mark.parametrize("photo_count", [2, 4, 12])
def test_a_reducer_gives_finite_vectors_after_fitting_on_few_photos(name, photo_count):
    vectors = np.random.default_rng(0).normal(size=(photo_count, 20)).astype(np.float32)
    reducer = build_component("reducers", name)
    reducer.fit(vectors, np.arange(photo_count) % 2)
    reduced = reducer.transform(vectors)
    assert reduced.size > 0
    assert np.isfinite(reduced).all()


def test_lda_without_shrinkage_rejects_too_few_photos():
    reducer = build_component("reducers", "lda", shrinkage=0)
    with pytest.raises(InvalidConfig, match="shrinkage"):
        reducer.fit(np.random.default_rng(0).normal(size=(6, 20)), np.arange(6) % 2)
