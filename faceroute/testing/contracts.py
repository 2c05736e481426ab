"""Run a component or a modality on real samples, and check the contract of its component type."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from faceroute import parts
from faceroute.arrays import Array, unit_length
from faceroute.datasets.photos import SAMPLE_FACES
from faceroute.errors import InvalidConfig
from faceroute.faces.face import Face
from faceroute.faces.photo import Photo
from faceroute.pipeline.extractor import Extractor, ExtractorConfig
from faceroute.quality.plugins import get_measure_names
from faceroute.recognizers.contracts import get_learned_state
from faceroute.testing import samples
from faceroute.testing.samples import PHOTOS_PER_SUBJECT, SUBJECT_IDS

ComponentFactory = Callable[[], Any]
#: The sign of a smaller difference between two cosines could depend on the CPU's rounding.
MIN_COSINE_DIFFERENCE = 1e-3
#: A matcher is tested on this many of the sample subjects. The others are its cohort.
ENROLLED_SUBJECT_COUNT = 6


class ContractViolation(AssertionError):
    """A component or a modality violates its contract. The message names the requirement."""


def check_part(kind: parts.ComponentType, name: str, /, **options: object) -> None:
    """Check the contract of the installed component `name`, constructed with `options`, on sample faces.

    `kind` is "detectors", "descriptors", "reducers", "matchers", "measures", "treatments" or "liveness". The checks
    cover shapes and types, unmodified inputs, determinism across threads, and higher scores for genuine than for
    impostor pairs. They need no download, and do not measure accuracy.

    Raise `ContractViolation`, an `AssertionError`, for the first requirement that fails. Raise `InvalidConfig` if
    `kind`, `name` or an option is unknown.
    """
    if kind not in CHECKS_BY_COMPONENT_TYPE:
        raise InvalidConfig(
            f"kind must be one of {', '.join(CHECKS_BY_COMPONENT_TYPE)}, got {kind!r}; "
            "for a modality, use check_modality"
        )
    spec = {"part": name, **options}
    if kind == "measures":
        get_measure_names([spec])  # Raises if the measure's names are invalid.
    CHECKS_BY_COMPONENT_TYPE[kind](partial(parts.build, kind, spec))


def check_modality(
    name: str, /, *, enrolment: Sequence[Any], genuine: Any, impostor: Any, failed: Any, **options: object
) -> None:
    """Check the contract of the installed modality `name`, constructed with `options`, on the caller's samples.

    `enrolment` is one subject's enrolment samples, and `genuine` is a good sample of that subject. `impostor` is a
    sample of another subject, and `failed` is a failed capture. The checks cover the sign of the LLR, the range of the
    quality, the handling of `failed`, portable templates, and determinism across threads.

    Raise `ContractViolation`, an `AssertionError`, for the first requirement that fails. Raise `InvalidConfig` if
    `name` or an option is unknown.
    """
    modality = parts.build("modalities", {"part": name, **options})
    second_instance = parts.build("modalities", {"part": name, **options})
    _require_condition(0 < modality.cost < math.inf, "have a finite `cost` above 0")
    template = modality.template(enrolment)
    _require_condition(isinstance(template, bytes), "return a template of type bytes")
    for compare_options in ({}, {"full_strength": True}):
        genuine_result = modality.compare(genuine, template, **compare_options)
        impostor_result = modality.compare(impostor, template, **compare_options)
        failed_result = modality.compare(failed, template, **compare_options)
        _require_condition(
            failed_result.llr is None and failed_result.reasons, "return a reason and no LLR for `failed`"
        )
        llrs = (genuine_result.llr, impostor_result.llr)
        _require_condition(all(llr is not None and math.isfinite(llr) for llr in llrs), "return finite LLRs")
        _require_condition(
            impostor_result.llr < 0 < genuine_result.llr,
            "return an LLR above 0 for `genuine`, and below 0 for `impostor`",
        )
        _require_condition(
            second_instance.compare(genuine, template, **compare_options) == genuine_result,
            "accept a template that another instance created",
        )
    quality = modality.quality(genuine)
    _require_condition(quality is None or 0 <= quality <= 1, "return a quality from 0 to 1, or None")
    _require_condition(genuine_result.quality == quality, "return the same quality from `compare` and `quality`")
    _require_condition(modality.quality(failed) is None, "return None as the quality of `failed`")
    _require_determinism(lambda sample: modality.compare(sample, template).llr, [genuine, impostor] * 4)
    try:
        modality.template([failed])
    except Exception:
        return
    _require_condition(False, "raise an exception from `template` if no sample is usable")


def _check_detector(build_component: ComponentFactory) -> None:
    detector = build_component()
    image = _load_padded_portrait(horizontal_padding=18)
    original = image.copy()
    detections = detector.detect(image)
    _require_model_hashes(detector)
    _require_condition(len(detections) == 1, f"find one face in a portrait, not {len(detections)}")
    _check_detection_geometry(detections[0].box, detections[0].points)
    _require_condition(
        detector.sure < detections[0].confidence <= 1, "return a confidence between `sure` and 1 for a frontal portrait"
    )
    _require_condition(not detector.detect(np.full((96, 96, 3), 128, np.uint8)), "find no face in a uniform image")
    _require_condition(np.array_equal(image, original), "not modify the image")
    shifted_images = [np.roll(image, shift, axis=1) for shift in (-4, 0, 4, 8)]
    _require_determinism(lambda shifted: [detection.points for detection in detector.detect(shifted)], shifted_images)


def _check_detection_geometry(box: Array, landmarks: Array) -> None:
    _require_condition(
        np.shape(box) == (4,) and np.shape(landmarks) == (5, 2), "return a `box` of 4 numbers and 5 x 2 `points`"
    )
    left_eye, right_eye, nose, left_corner, right_corner = landmarks
    is_ordered_horizontally = left_eye[0] < nose[0] < right_eye[0] and left_corner[0] < right_corner[0]
    is_ordered_vertically = left_eye[1] < nose[1] < left_corner[1]
    _require_condition(
        is_ordered_horizontally and is_ordered_vertically,
        "order `points` as eyes, nose and mouth corners, with the image's left first",
    )
    _require_condition(
        ((box[:2] < landmarks) & (landmarks < box[:2] + box[2:])).all(),
        "return a `box` of x, y, width and height that contains `points`",
    )


def _check_descriptor(build_component: ComponentFactory) -> None:
    descriptor = build_component()
    vectors = _check_face_function(descriptor, descriptor.describe, samples.load_sample_faces())
    _require_condition(vectors.dtype == np.float32, f"return float32, not {vectors.dtype}")
    _require_condition(
        _has_subject_separation(vectors), "return more similar vectors for genuine than for impostor pairs"
    )


def _check_measure(build_component: ComponentFactory) -> None:
    measure = build_component()
    values = _check_face_function(measure, measure.measure, samples.load_sample_faces()[::PHOTOS_PER_SUBJECT])
    _require_condition(values.shape[1] == len(measure.names), "return one number for each of its `names`")


def _check_treatment(build_component: ComponentFactory) -> None:
    treatment = build_component()
    extractor = Extractor(ExtractorConfig("mtcnn"))
    _require_model_hashes(treatment)
    portrait = _load_padded_portrait(horizontal_padding=34)
    images = [portrait, portrait // 6, np.rot90(portrait).copy(), np.hstack([portrait] * 2), np.zeros_like(portrait)]
    originals = [image.copy() for image in images]

    def compute_treated_crops(image: Array) -> list[Array]:
        photo = Photo(image)
        probe = extractor.extract_untreated_probe(photo)
        faces = list(treatment.treat(photo, probe.face, probe.quality, extractor.detector))
        _require_condition(all(isinstance(face, Face) for face in faces), "return only instances of `Face`")
        _require_condition(
            all(face.photo.original is photo for face in faces),
            "return faces from `photo` or `photo.filtered`, so that their boxes refer to `photo`",
        )
        return [face.crop for face in faces]

    _require_determinism(compute_treated_crops, images)
    _require_condition(all(map(np.array_equal, images, originals)), "not modify the pixels")


def _check_liveness(build_component: ComponentFactory) -> None:
    """Check the interface only. The samples are all photos, so they cannot show whether attacks are detected."""
    liveness_check = build_component()
    faces = [*samples.load_sample_faces()[::PHOTOS_PER_SUBJECT], samples.create_black_face()]
    images = [face.photo.get_pixels().copy() for face in faces]
    originals = np.array(images)
    for box in ((8, 20, 76, 86), (0, 0, 92, 112)):
        results = [liveness_check(image, box) for image in images]
        _require_condition(
            all(isinstance(result, bool | np.bool_) for result in results), "return True or False, not a score"
        )
    _require_condition(np.array_equal(images, originals), "not modify the pixels")


def _check_reducer(build_component: ComponentFactory) -> None:
    reducer = build_component()
    vectors = samples.compute_sample_vectors()
    _require_condition(isinstance(getattr(reducer, "supervised", None), bool), "have a boolean attribute `supervised`")
    _require_condition(not get_learned_state(reducer), "have no attribute that ends in an underscore before `fit`")
    reducer.fit(vectors, SUBJECT_IDS)
    reduced = reducer.transform(vectors)
    state = get_learned_state(reducer)
    _require_condition(np.array_equal(vectors, samples.compute_sample_vectors()), "not modify the vectors")
    _require_condition(
        len(reduced) == len(vectors) and reduced.shape[1] < vectors.shape[1], "return as many rows, with fewer columns"
    )
    _require_condition(_has_subject_separation(reduced), "keep genuine pairs more similar than impostor pairs")
    _require_condition(
        np.allclose(reducer.transform(vectors[3:4]), reduced[3:4], atol=1e-4), "transform a row alone as in a batch"
    )
    refitted = build_component()
    refitted.fit(vectors, SUBJECT_IDS)
    _require_condition(
        np.array_equal(refitted.transform(vectors), reduced), "learn the same state from the same vectors"
    )
    _check_state_restoration(build_component(), state, vectors, reduced)
    _require_determinism(reducer.transform, np.split(vectors, 6))


def _check_state_restoration(new_reducer: Any, state: dict[str, Any], vectors: Array, expected: Array) -> None:
    """Require that `new_reducer` transforms `vectors` into `expected` once it has `state`, as loaded from a bundle."""
    stored_state = {name: np.array(value) for name, value in state.items()}
    _require_condition(not any(array.dtype.hasobject for array in stored_state.values()), "learn no arrays of objects")
    new_reducer.__dict__.update(stored_state)
    try:
        is_restored = np.array_equal(new_reducer.transform(vectors), expected)
    except AttributeError:
        is_restored = False
    _require_condition(is_restored, "keep all learned state in attributes that end in an underscore")


def _check_matcher(build_component: ComponentFactory) -> None:
    matcher = build_component()
    vectors = samples.compute_sample_vectors()
    vectors = unit_length(vectors - vectors.mean(axis=0))
    original = vectors.copy()
    cohort_start = ENROLLED_SUBJECT_COUNT * PHOTOS_PER_SUBJECT
    cohort = vectors[cohort_start:]
    # Each subject's last photo is its probe. Its other photos are enrolled, and repeated to reach the photo count.
    probe_index = PHOTOS_PER_SUBJECT - 1
    probes = vectors[probe_index:cohort_start:PHOTOS_PER_SUBJECT]

    def select_enrolments(photo_count: int) -> list[Array]:
        offsets = np.arange(photo_count) % probe_index
        return [vectors[start + offsets] for start in range(0, cohort_start, PHOTOS_PER_SUBJECT)]

    def create_template(enrolment: Array) -> Array:
        return matcher.enrol(enrolment, cohort)

    template_lists = [list(map(create_template, select_enrolments(photo_count))) for photo_count in (1, 3, 8)]
    shapes = {template.shape for template_list in template_lists for template in template_list}
    _require_condition(len(shapes) == 1, "return templates of one shape for any number of photos")
    for templates in map(np.stack, template_lists):
        scores = matcher.compare(probes, templates)
        _require_condition(scores.shape == (len(probes), len(templates)), "return scores of shape (probes, templates)")
        _require_condition(
            scores.diagonal().mean() > scores.mean() + 0.1, "score genuine pairs higher, on the scale of a cosine"
        )
        single_score = matcher.compare(probes[1:2], templates[2:3])
        _require_condition(np.allclose(single_score, scores[1:2, 2:3], atol=1e-5), "score a pair alone as in a batch")
    _require_condition(np.array_equal(vectors, original), "not modify the vectors")
    _require_determinism(create_template, select_enrolments(3))


CHECKS_BY_COMPONENT_TYPE: dict[str, Callable[[ComponentFactory], None]] = {
    "detectors": _check_detector,
    "descriptors": _check_descriptor,
    "reducers": _check_reducer,
    "matchers": _check_matcher,
    "measures": _check_measure,
    "treatments": _check_treatment,
    "liveness": _check_liveness,
}


def _check_face_function(component: Any, function: Callable[[Face], Any], faces: list[Face]) -> Array:
    """Check the requirements that descriptors and measures share, and return the output of `function` for `faces`."""
    _require_model_hashes(component)
    originals = [(face.crop.copy(), face.grey.copy()) for face in faces]
    rows = [np.array(function(face)) for face in (*faces, samples.create_black_face())]
    _require_condition(
        rows[0].ndim == 1 and len({row.shape for row in rows}) == 1, "return a 1-D vector of constant length"
    )
    _require_condition(np.isfinite(rows).all(), "return finite numbers, also for a black photo")
    for face, (crop, grey) in zip(faces, originals, strict=True):
        _require_condition(np.array_equal(face.crop, crop) and np.array_equal(face.grey, grey), "not modify the face")
    _require_determinism(function, faces[:8])
    return np.stack(rows[:-1])


def _load_padded_portrait(horizontal_padding: int) -> Array:
    pixels = Photo(SAMPLE_FACES / "s5" / "1.png").get_pixels()
    return np.pad(pixels, ((24, 24), (horizontal_padding, horizontal_padding), (0, 0)), mode="edge")


def _has_subject_separation(vectors: Array) -> bool:
    """Return whether the mean cosine of genuine pairs exceeds that of impostor pairs. Rows follow `SUBJECT_IDS`."""
    centred = unit_length(vectors - vectors.mean(axis=0))
    scores = centred @ centred.T
    is_same_subject = SUBJECT_IDS[:, None] == SUBJECT_IDS
    is_genuine = is_same_subject & ~np.eye(len(SUBJECT_IDS), dtype=bool)
    return bool(scores[is_genuine].mean() > scores[~is_same_subject].mean() + MIN_COSINE_DIFFERENCE)


def _require_condition(condition: object, requirement: str) -> None:
    if not condition:
        raise ContractViolation(f"the component must {requirement}")


def _require_determinism(function: Callable[[Any], Any], inputs: Sequence[Any]) -> None:
    serial_outputs = [np.array(function(value)) for value in inputs]  # Copies, since `function` may reuse a buffer.
    with ThreadPoolExecutor(4) as pool:
        parallel_outputs = list(pool.map(function, reversed(inputs)))
    _require_condition(
        all(map(np.array_equal, serial_outputs, reversed(parallel_outputs))),
        "return the same output for the same input, in any order and from several threads",
    )


def _require_model_hashes(component: Any) -> None:
    hashes = getattr(component, "models", None)
    _require_condition(
        isinstance(hashes, tuple) and all(isinstance(sha256, str) and len(sha256) == 64 for sha256 in hashes),
        "have `models`, a tuple with the SHA-256 of each model file that it runs",
    )
