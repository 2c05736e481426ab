"""Image formats, size limits, and face detection at any framing."""

import io
import struct
import subprocess
import sys
import zlib
from unittest.mock import Mock

import cv2
import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps
from support import BLANK_IMAGE, compose_scene, encode_image, get_photo_path, load_pixels

from faceroute import errors
from faceroute.faces.decode import MAX_BYTES, decode_image
from faceroute.faces.photo import Photo

pytestmark = pytest.mark.filterwarnings("error")


def encode_heic(image, exif=None):
    container = pillow_heif.from_pillow(image)
    container.info["exif"] = exif
    buffer = io.BytesIO()
    container.save(buffer, quality=90, enc_params={"preset": "ultrafast"})
    return buffer.getvalue()


def encode_photo(image, format, **options):
    return encode_heic(image, **options) if format == "HEIC" else encode_image(image, format, quality=95, **options)


def build_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()


GREY = Image.fromarray(load_pixels(5, 2))
# Tinted, so that swapped channels would show.
COLOUR = Image.fromarray((np.array(GREY)[..., None] * [1, 0.8, 0.6]).astype(np.uint8))
GREY_16_BIT = np.array(GREY).astype(np.uint16) * 257
BGR_16_BIT = np.array(COLOUR)[..., ::-1].astype(np.uint16) * 257
SECOND_FRAME_OPTIONS = {"save_all": True, "append_images": [Image.fromarray(load_pixels(6)).convert("RGB")]}
ENCODED_GREY_FILES = {
    "grey jpeg": encode_photo(GREY, "JPEG"),
    "grey with alpha": encode_image(GREY.convert("LA")),
    "pgm": encode_image(GREY, "PPM"),
    "16-bit png": encode_image(GREY_16_BIT),
    "16-bit tiff": encode_image(GREY_16_BIT, "TIFF"),
    "16-bit big-endian tiff": encode_image(
        Image.frombytes("I;16B", GREY.size, GREY_16_BIT.astype(">u2").tobytes()), "TIFF"
    ),
    "16-bit pgm": encode_image(GREY_16_BIT, "PPM"),
    "10-bit heic": encode_heic(Image.fromarray(GREY_16_BIT)),
}
ENCODED_FILES = {
    **ENCODED_GREY_FILES,
    **{name: encode_photo(COLOUR, name) for name in ("JPEG", "PNG", "WEBP", "AVIF", "HEIC", "BMP", "GIF", "PPM")},
    **{
        f"{name} with a second frame": encode_photo(COLOUR, name, **SECOND_FRAME_OPTIONS)
        for name in ("MPO", "WEBP", "GIF")
    },
    **{f"{name} with alpha": encode_photo(COLOUR.convert("RGBA"), name) for name in ("PNG", "WEBP", "AVIF", "HEIC")},
    "tiff": encode_image(COLOUR, "TIFF"),
    "compressed tiff": encode_image(COLOUR, "TIFF", compression="tiff_lzw"),
    "palette tiff": encode_image(COLOUR.quantize(), "TIFF"),
    "cmyk tiff": encode_image(COLOUR.convert("CMYK"), "TIFF"),
    "progressive jpeg": encode_photo(COLOUR, "JPEG", progressive=True),
    "cmyk jpeg": encode_photo(COLOUR.convert("CMYK"), "JPEG"),
    "jpeg with corrupt metadata": encode_photo(COLOUR, "JPEG", dpi=(72, 72), exif=b"Exif\0\0not a TIFF header"),
    "jpeg with a video after it": encode_photo(COLOUR, "JPEG") + b"\0\0\0\x18ftypmp42" + bytes(range(256)),
    "jpeg with stray bytes": encode_photo(COLOUR, "JPEG").replace(b"\xff\xdb", b"\0\0\xff\xdb", 1),
    "palette": encode_image(COLOUR.quantize()),
    "palette with alpha": encode_image(COLOUR.quantize(), transparency=bytes([255, 254, 253])),
    "16-bit colour png": cv2.imencode(".png", BGR_16_BIT)[1].tobytes(),
    "16-bit colour tiff": cv2.imencode(".tiff", BGR_16_BIT)[1].tobytes(),
}


@pytest.mark.parametrize("encoding", ENCODED_FILES)
def test_every_encoding_gives_the_pixels_of_the_original(encoding):
    original = GREY if encoding in ENCODED_GREY_FILES else COLOUR
    expected = np.array(original.convert("RGB"), int)
    assert np.abs(Photo(ENCODED_FILES[encoding]).get_pixels() - expected).mean() < 2.5


@pytest.mark.parametrize("encoding", ENCODED_FILES)
def test_every_encoding_gives_the_decisions_of_the_original(encoding, offline):
    probe = offline.probe(ENCODED_FILES[encoding])
    assert offline.verify(probe, get_photo_path(5)).decision == "match"
    assert offline.verify(probe, get_photo_path(6)).decision == "no_match"


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("format", "scale"), [("JPEG", 12), ("JPEG", 1), ("PNG", 1), ("WEBP", 1), ("TIFF", 1), ("AVIF", 1), ("HEIC", 1)]
)
def test_the_exif_orientation_is_applied(orientation, format, scale):
    stored = COLOUR.resize((92 * scale, 112 * scale))
    encode = encode_image if format == "TIFF" else encode_photo
    photo = Photo(encode(stored.copy(), format, exif=build_exif(orientation)))
    stored.info["exif"] = build_exif(orientation)
    expected = np.array(ImageOps.exif_transpose(stored), int)
    assert (photo.height, photo.width) == expected.shape[:2]
    assert np.abs(photo.get_pixels() - expected).mean() < 2.5


def test_a_box_refers_to_the_photo_with_its_orientation_applied(offline):
    upright = compose_scene((600, 900), (load_pixels(5), 3, 40, 500))
    sideways = encode_photo(np.rot90(upright), "JPEG", exif=build_exif(6))
    expected_box = offline.extractor.extract_probe(Photo(upright)).face.detection.box
    box = offline.extractor.extract_probe(Photo(sideways)).face.detection.box
    np.testing.assert_allclose(box, expected_box, atol=15)


@given(
    size=st.tuples(st.integers(1, 700), st.integers(1, 700)),
    mode=st.sampled_from(["RGB", "L"]),
    options=st.fixed_dictionaries({"subsampling": st.integers(0, 2), "progressive": st.booleans()}),
    orientation=st.integers(0, 8),
    reduction=st.sampled_from([1, 2, 4, 8, 16]),
)
def test_the_fast_jpeg_decoder_gives_the_same_pixels_as_pillow(size, mode, options, orientation, reduction):
    """Bundles and cached features were computed from Pillow's."""
    exif = build_exif(orientation) if orientation else b""
    content = encode_photo(COLOUR.resize(size).convert(mode), "JPEG", exif=exif, **options)
    expected = Image.open(io.BytesIO(content))
    _, box = expected.draft(None, tuple(max(1, length // reduction) for length in size))
    decoded, actual_reduction = decode_image(content, "the photo", reduction)
    assert actual_reduction == round(size[0] / box[2])
    np.testing.assert_array_equal(decoded, ImageOps.exif_transpose(expected).convert("RGB"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("encoding", ["JPEG", "PNG", "WEBP", "AVIF", "HEIC", "tiff"])
@given(data=st.data())
def test_a_corrupt_file_gives_pixels_or_an_error_that_names_it(encoding, data):
    content = bytearray(ENCODED_FILES[encoding])
    content[data.draw(st.integers(0, 400))] = data.draw(st.integers(0, 255))
    truncated_length = data.draw(st.none() | st.integers(0, len(content)))
    try:
        decoded = Photo(content[:truncated_length], "holiday").get_pixels(8)
    except (errors.UnreadablePhoto, errors.PhotoTooLarge) as error:
        assert "holiday" in str(error)
    else:
        assert (decoded.dtype, decoded.shape[2]) == (np.uint8, 3)


def test_a_reduced_decode_has_the_same_coordinates_as_a_full_one():
    large = np.array(GREY.convert("RGB").resize((1472, 1792), Image.Resampling.BICUBIC))
    window = np.array([[8.0, 0, 300], [0, 8, 500]])
    expected = large[500::8, 300::8][:96, :96].astype(int)
    for source in (large, encode_image(large, "JPEG", quality=95)):
        assert np.abs(Photo(source).warp_region(window, 96, 96) - expected).mean() < 1.5


def test_any_file_name_is_read(tmp_path):
    path = tmp_path / "Zoë 김 (1).JPG"
    path.write_bytes(ENCODED_FILES["WEBP"])
    assert Photo(path).width == Photo(str(path)).width == 92


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "not an image"),
        (b"just some text", "not an image"),
        (ENCODED_FILES["JPEG"][:1200], "corrupt"),
        (ENCODED_FILES["PNG"][:2000], "corrupt"),
        (encode_image(COLOUR, "EPS"), "not an image"),
        (encode_image(GREY.convert("F"), "TIFF"), "float"),
        ("no/such/file.jpg", "No such file"),
        (load_pixels(1) / 255, "float64"),
        (load_pixels(1).astype(np.uint16), "uint16"),
        (np.zeros((3, 50, 50), np.uint8), r"\(3, 50, 50\)"),
        (np.zeros((0, 0), np.uint8), r"\(0, 0\)"),
        (None, "NoneType"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_source_raises_with_the_cause(source, cause):
    with pytest.raises(errors.UnreadablePhoto, match=cause):
        Photo(source)


def declare_size(format, size):
    """Return a small file whose header declares `size` x `size` pixels."""
    if format == "PNG":
        header = b"IHDR" + struct.pack(">IIBBBBB", size, size, 8, 0, 0, 0, 0)
        content = encode_image(BLANK_IMAGE)
        return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]
    if format == "PPM":
        return ENCODED_FILES[format].replace(b"92 112", b"%d %d" % (size, size), 1)
    if format == "TIFF":
        content = ENCODED_FILES["tiff"]
        for actual_length in (92, 112):
            content = content.replace(struct.pack("<II", 1, actual_length), struct.pack("<II", 1, size), 1)
        return content
    layout = {"JPEG": ">HH", "GIF": "<HH", "WEBP": "<HH", "BMP": "<II", "AVIF": ">II", "HEIC": ">II"}[format]
    actual_dimensions = (112, 92) if format == "JPEG" else (92, 112)
    size_field = struct.pack(layout, *actual_dimensions)
    assert size_field in ENCODED_FILES[format]
    return ENCODED_FILES[format].replace(size_field, struct.pack(layout, size, size))


MEMORY_LIMITED_PROGRAM = """
import resource, sys
from faceroute import errors
from faceroute.faces import formats, photo

used_bytes = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
max_bytes = used_bytes + 100 * 2**20
resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, max_bytes))
for path in sys.argv[1:]:
    try:
        photo.Photo(path)
    except errors.PhotoTooLarge as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the memory limit needs Linux")
def test_an_oversized_file_is_rejected_before_its_memory_is_allocated(tmp_path):
    formats = ("JPEG", "PNG", "WEBP", "AVIF", "HEIC", "BMP", "GIF", "PPM", "TIFF")
    declared_sizes = [
        *((format, 15_000) for format in formats),
        ("PNG", 7_300),
        ("WEBP", 7_300),
        ("AVIF", 7_300),
        ("PNG", 60_000),
        ("JPEG", 60_000),
    ]
    paths = []
    for format, size in declared_sizes:
        path = tmp_path / f"{size}.{format}"
        path.write_bytes(declare_size(format, size))
        paths.append(path)
    with (tmp_path / "sparse.jpg").open("wb") as sparse_file:
        sparse_file.truncate(8 * 2**30)
    command = [sys.executable, "-c", MEMORY_LIMITED_PROGRAM, *paths, sparse_file.name]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.stderr == ""
    *pixel_errors, byte_error = process.stdout.splitlines()
    assert len(pixel_errors) == len(paths)
    assert all("megapixels" in message for message in pixel_errors)
    assert "64 MiB" in byte_error


@pytest.mark.parametrize(
    ("format", "options"), [("PNG", {}), ("TIFF", {"compression": "packbits"}), ("JPEG", {"progressive": True})]
)
def test_a_file_that_is_decoded_at_full_size_may_have_50_megapixels_but_not_54(format, options):
    assert Photo(encode_image(Image.new("L", (8192, 6144)), format, **options)).width == 8192
    with pytest.raises(errors.PhotoTooLarge, match="52 megapixels"):
        Photo(encode_image(Image.new("L", (9000, 6000)), format, **options))


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_a_large_webp_keeps_its_colours_orientation_and_transparency(mode):
    image = Image.new(mode, (4100, 4000), (200, 100, 50, 255))
    image.paste((0, 0, 255, 0), (0, 0, 2000, 4000))
    decoded = Photo(encode_image(image, "WEBP", lossless=True, method=0, quality=0, exif=build_exif(6))).get_pixels(2)
    assert decoded.shape == (2050, 2000, 3)
    assert decoded[0, 0].tolist() == ([0, 0, 255] if mode == "RGB" else [255, 255, 255])
    assert decoded[-1, 0].tolist() == [200, 100, 50]


def test_a_small_tiff_with_huge_tiles_is_rejected():
    # Pillow writes no tile tags, so two private tags are renumbered.
    content = encode_image(GREY, "TIFF", tiffinfo={65_000: 30_000, 65_001: 30_000})
    for private_tag, tile_tag in ((65_000, ExifTags.Base.TileWidth), (65_001, ExifTags.Base.TileLength)):
        content = content.replace(struct.pack("<H", private_tag), struct.pack("<H", tile_tag), 1)
    with pytest.raises(errors.PhotoTooLarge, match="tiles of 30000x30000"):
        Photo(content)


@pytest.mark.parametrize(
    "options", [{}, {"lossless": True}, {"exif": build_exif(1)}], ids=["lossy", "lossless", "extended"]
)
def test_each_webp_variant_is_rejected_by_the_size_in_its_header(options, monkeypatch):
    monkeypatch.setattr("faceroute.faces.decode.MAX_FULL_DECODE_PIXELS", 92 * 112 - 1)
    with pytest.raises(errors.PhotoTooLarge, match="is 92x112;"):
        Photo(encode_image(COLOUR, "WEBP", **options)[:30])


def test_too_many_bytes_are_rejected():
    with pytest.raises(errors.PhotoTooLarge, match="MiB"):
        Photo(ENCODED_FILES["JPEG"] + bytes(MAX_BYTES))


def test_a_200_megapixel_jpeg_is_read_without_changing_pillows_global_settings():
    content = encode_image(Image.new("L", (16_320, 12_240)), "JPEG", exif=build_exif(1))
    assert Photo(content).width == 16_320
    with pytest.raises((Image.DecompressionBombWarning, Image.DecompressionBombError)):
        Image.open(io.BytesIO(content))
    assert "HEIF" not in Image.OPEN


@pytest.mark.parametrize(
    "frame_face",
    [
        lambda face: face[12:-4, 8:-8],
        lambda face: encode_image(compose_scene((6000, 8000), (face, 40, 1100, 1500)), "JPEG"),
        lambda face: encode_image(compose_scene((1920, 1080), (face, 0.8, 1400, 300)), "JPEG", quality=95),
        lambda face: compose_scene((4000, 3000), (face, 0.8, 700, 2000)),
        lambda face: compose_scene((640, 480), (face, 3, 40, 60), (load_pixels(9), 1, 400, 180)),
    ],
    ids=["tight crop", "48 megapixels", "small face in a wide shot", "small face in 12 megapixels", "a bystander"],
)
def test_the_face_is_detected_at_any_framing(verifier, frame_face):
    assert verifier.verify(frame_face(load_pixels(5, 1)), get_photo_path(5, 2)).decision == "match"


@pytest.mark.parametrize("face_count", [2, 3])
def test_faces_of_similar_size_cause_a_retake_even_if_one_matches(verifier, face_count):
    group = np.hstack([load_pixels(subject) for subject in (4, 5, 6)[:face_count]])
    result = verifier.verify(group, get_photo_path(5, 2))
    assert result.decision == "retake"
    assert "several faces" in result.reasons[0]


@pytest.mark.parametrize("shape", [(1, 1), (1, 500), (700, 2), (31, 33)])
def test_a_degenerate_image_has_no_face(verifier, shape):
    assert verifier.probe(np.zeros(shape, np.uint8)).quality is None


def test_a_large_jpeg_with_a_small_face_is_decoded_only_twice(offline, monkeypatch):
    decode_spy = Mock(wraps=decode_image)
    monkeypatch.setattr("faceroute.faces.photo.decode_image", decode_spy)
    assert offline.probe(encode_image(compose_scene((3840, 2160), (load_pixels(5), 1.2, 2500, 700)), "JPEG")).box
    reduction_arguments = [call.args[2:] for call in decode_spy.call_args_list]
    assert reduction_arguments == [(), (1,)]
