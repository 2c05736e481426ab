"""Every type of photo source gives the pixels of the original file."""

import io
import pickle
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
from PIL import Image
from PIL.TiffImagePlugin import PHOTOMETRIC_INTERPRETATION
from support import compose_scene, encode_image, get_photo_path, load_pixels

from faceroute import errors
from faceroute.faces.photo import Photo

FACE = load_pixels(5)
SOURCE_FACTORIES = {
    "Pillow": lambda: Image.open(get_photo_path(5)),
    "palette": lambda: Image.fromarray(FACE).convert("P"),
    "BytesIO": lambda: io.BytesIO(get_photo_path(5).read_bytes()),
    "RGBA": lambda: np.dstack([FACE, FACE, FACE, np.full_like(FACE, 255)]),
    "no end marker": lambda: encode_image(FACE, "JPEG", quality=98)[:-2],
    "12 bits in 16": lambda: encode_image(FACE.astype(np.uint16) << 4, "TIFF"),
    "white is zero": lambda: encode_image(FACE, "TIFF", tiffinfo={PHOTOMETRIC_INTERPRETATION: 0}),
}


@pytest.mark.parametrize("source_type", SOURCE_FACTORIES)
def test_a_source_gives_the_pixels_of_the_original(source_type):
    photo = Photo(SOURCE_FACTORIES[source_type]())
    assert np.abs(photo.get_pixels()[..., 1] - FACE.astype(int)).mean() < 2


def test_an_open_file_can_be_verified(offline):
    with get_photo_path(5).open("rb") as file:
        assert offline.verify(file, get_photo_path(5, 2))


@pytest.mark.parametrize("convert", [np.asarray, Image.fromarray, encode_image])
def test_a_face_in_transparent_pixels_is_ignored(offline, convert):
    scene = compose_scene((500, 300), (load_pixels(5, 2), 2.4, 140, 10), (load_pixels(8, 2), 1.2, 380, 80))
    alpha = np.full_like(scene, 255)
    alpha[:, 130:370] = 0
    probe = offline.probe(convert(np.dstack([scene, scene, scene, alpha])))
    assert offline.verify(probe, get_photo_path(8))
    assert not offline.verify(probe, get_photo_path(5))


def test_an_image_past_the_width_limit_is_rejected():
    with pytest.raises(errors.PhotoTooLarge):
        Photo(encode_image(np.zeros((1, 5_000_000), np.uint8)))


def test_a_pickled_template_is_small(offline):
    template = offline.template(get_photo_path(5))
    assert len(pickle.dumps(template)) < 3 * len(template.to_bytes())


def test_a_verifier_and_a_template_work_in_another_process(offline):
    template = offline.template(get_photo_path(5))
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        genuine, impostor = pool.map(offline.verify, [get_photo_path(5, 2), get_photo_path(8)], [template] * 2)
    assert genuine
    assert not impostor
