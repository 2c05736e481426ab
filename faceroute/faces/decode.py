"""Convert a photo source to RGB pixels, with its EXIF orientation applied.

The `name` parameters identify the photo in error messages.
"""

import math
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import IO, TYPE_CHECKING, TypeAlias, Union

import cv2
import numpy as np
import simplejpeg

from faceroute.arrays import Array
from faceroute.errors import Error, PhotoTooLarge, UnreadablePhoto
from faceroute.faces.budget import LARGE_PIXELS, charge_pixel_budget, reserve_decoder

if TYPE_CHECKING:
    from PIL.Image import Image as PillowImage

PhotoSource: TypeAlias = Union[str, os.PathLike[str], bytes, bytearray, memoryview, Array, IO[bytes], "PillowImage"]

MAX_BYTES = 64 * 2**20
#: For an array or a Pillow image, which the caller already holds in memory.
MAX_PIXELS = 120_000_000
#: For a file that can be decoded only at full size, at up to 13 bytes a pixel. It admits a 50-megapixel phone photo.
MAX_FULL_DECODE_PIXELS = 52_000_000
FULL_DECODE_SCOPE = " for any file but a baseline JPEG"
#: The largest phone cameras write 200 megapixels, and a single-scan JPEG is seldom decoded at full size.
MAX_JPEG_PIXELS = 210_000_000
#: For the width and the height. Decoders allocate memory for every row, however short it is.
MAX_DIMENSION = 65_535
#: The longer dimension of the first decode is at least this. A face of a third of it is about the size of the crop.
MIN_FIRST_DECODE_SIZE = 300
READ_CHUNK_BYTES = 2**20

JPEG_SIGNATURE = b"\xff\xd8\xff"
JPEG_EXIF_MARKER = b"\xff\xe1"
JPEG_SCAN_MARKER = b"\xff\xda"
JPEG_END_MARKER = b"\xff\xd9"
JPEG_SEQUENTIAL_FRAME_MARKERS = (b"\xff\xc0", b"\xff\xc1")
#: By EXIF orientation, OpenCV's code for the flip that remains once orientations 5 to 8 have been transposed.
FLIP_CODES = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    """Return the file at `path`, truncated to `MAX_BYTES` + 1 bytes. Raise `UnreadablePhoto` if it cannot be read."""
    try:
        with open(path, "rb") as file:
            file_size = os.fstat(file.fileno()).st_size or MAX_BYTES  # A pipe reports 0.
            return file.read(min(file_size, MAX_BYTES) + 1)
    except (OSError, ValueError) as error:
        raise UnreadablePhoto(f"{os.fspath(path)[:200]}: {getattr(error, 'strerror', error)}") from error


def read_source(source: PhotoSource, name: str) -> tuple[bytes | Array, str]:
    """Return the encoded bytes or the RGB pixels of `source`, and its name: its path if it is one, or else `name`.

    Raise `UnreadablePhoto` for failed I/O or an unsupported type, and `PhotoTooLarge` past `MAX_PIXELS`.
    """
    if isinstance(source, str | os.PathLike):
        return read_bytes(source), os.fspath(source)
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source), name
    if isinstance(source, np.ndarray):
        return _convert_array(source, name), name
    if hasattr(source, "read"):
        return _read_file(source, name), name  # type: ignore[arg-type]
    from PIL import Image

    from faceroute.faces import formats  # Pillow and its codecs are slow to import.

    if isinstance(source, Image.Image):
        _validate_dimensions(source.width, source.height, MAX_PIXELS, name)
        with _translate_errors(name):
            return apply_orientation(formats.convert_to_rgb(source, name), formats.get_orientation(source)), name
    raise UnreadablePhoto(
        f"{name} must be a path, bytes, an open file, a Pillow image or a uint8 array, got {type(source).__name__}"
    )


def validate_byte_count(content: bytes, name: str) -> None:
    """Raise `PhotoTooLarge` if `content` is longer than `MAX_BYTES`."""
    if len(content) > MAX_BYTES:
        raise PhotoTooLarge(f"{name} is larger than the limit of {MAX_BYTES // 2**20} MiB")


def decode_image(content: bytes, name: str, max_reduction: int | None = None) -> tuple[Array, int]:
    """Return the RGB pixels of the image file `content`, and the power of two by which they are downscaled.

    A JPEG decoder skips most of its work at a half, a quarter or an eighth of the size. `max_reduction` limits that
    factor; None keeps at least `MIN_FIRST_DECODE_SIZE` pixels in the longer dimension. Raise `UnreadablePhoto` for
    invalid data and `PhotoTooLarge` past a limit.
    """
    validate_byte_count(content, name)
    with _translate_errors(name):
        decoded = _decode_with_simplejpeg(content, name, max_reduction)
        return decoded or _decode_with_pillow(content, name, max_reduction)


def apply_orientation(pixels: Array, orientation: int) -> Array:
    """Return `pixels` rotated and flipped for display, by an EXIF `orientation` from 1 to 8."""
    if orientation in (5, 6, 7, 8):
        pixels = cv2.transpose(pixels)
    return cv2.flip(pixels, FLIP_CODES[orientation]) if orientation in FLIP_CODES else pixels


def _read_file(file: IO[bytes], name: str) -> bytes:
    """Read `file` from its start, since one that was just written or read is positioned at its end."""
    try:
        with suppress(OSError, AttributeError):
            file.seek(0)
        if not isinstance(file.read(0), bytes):
            raise UnreadablePhoto(f"{name} is a file opened in text mode; open it with mode 'rb'")
        content = bytearray()
        while len(content) <= MAX_BYTES and (chunk := file.read(READ_CHUNK_BYTES)):
            content += chunk
        return bytes(content)
    except (OSError, ValueError) as error:
        raise UnreadablePhoto(f"{name} cannot be read: {error}") from error


def _convert_array(pixels: Array, name: str) -> Array:
    """Return a caller's array as RGB. Any dtype but uint8 is rejected, since its value range is unknown."""
    if pixels.ndim == 2:
        channel_count = 1
    elif pixels.ndim == 3:
        channel_count = pixels.shape[2]
    else:
        channel_count = 0
    if pixels.dtype != np.uint8 or channel_count not in (1, 3, 4) or not pixels.size:
        raise UnreadablePhoto(
            f"{name} is a {pixels.dtype} array of shape {pixels.shape}; pass uint8 values from 0 to 255, "
            "as height x width x 3 (RGB), height x width x 4 (RGBA) or height x width (grey)"
        )
    _validate_dimensions(pixels.shape[1], pixels.shape[0], MAX_PIXELS, name)
    if channel_count == 4:
        from PIL import Image

        from faceroute.faces import formats

        return formats.convert_to_rgb(Image.fromarray(pixels), name)
    if channel_count == 1:
        return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
    return np.ascontiguousarray(pixels)


@contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except MemoryError as error:
        raise PhotoTooLarge(f"{name} has more pixels than fit in the available memory") from error
    except Exception as error:  # Decoders report invalid data with many unrelated exception types.
        raise UnreadablePhoto(f"{name} is a corrupt image: {error}") from error


def _decode_with_simplejpeg(content: bytes, name: str, max_reduction: int | None) -> tuple[Array, int] | None:
    """Decode a well-formed JPEG in about half of Pillow's time. Return None for any file that needs Pillow."""
    if not content.startswith(JPEG_SIGNATURE):
        return None
    with suppress(ValueError, KeyError):  # An unusual subsampling is a KeyError.
        height, width, colour_space, _ = simplejpeg.decode_jpeg_header(content)
        # `_decode_with_pillow` applies the limits for decoding at full size.
        if width * height > LARGE_PIXELS and not _is_single_scan(content):
            return None
        _validate_dimensions(width, height, MAX_JPEG_PIXELS, name)
        reduction = min(8, max_reduction or _compute_first_reduction(width, height))
        output_height = math.ceil(height / reduction)
        output_width = math.ceil(width / reduction)
        # For a very narrow image, several reductions give the same size, and the decoder could select another.
        if colour_space not in ("YCbCr", "Gray") or min(output_height, output_width) < 16:
            return None
        # Some cameras omit the end marker. A file that lacks more than that still fails.
        terminated = content if content.endswith(JPEG_END_MARKER) else content + JPEG_END_MARKER
        with reserve_decoder(output_width * output_height):
            pixels = simplejpeg.decode_jpeg(terminated, min_width=output_width, min_height=output_height)
        if not _may_have_exif(content):
            return pixels, reduction
        from faceroute.faces import formats

        return apply_orientation(pixels, formats.get_orientation(formats.open_image(content, name))), reduction
    return None


def _may_have_exif(jpeg: bytes) -> bool:
    """Return False if the segments before the scan are valid and none is EXIF.

    Only the header is read; searching the file would cost 5% of the decoding time.
    """
    offset = 2
    while b"\xff\xc0" <= (marker := jpeg[offset : offset + 2]) < b"\xff\xff":
        if marker in (JPEG_SCAN_MARKER, JPEG_EXIF_MARKER):
            break
        offset += 2 + int.from_bytes(jpeg[offset + 2 : offset + 4])
    return marker != JPEG_SCAN_MARKER


def _is_single_scan(jpeg: bytes) -> bool:
    """Return whether one sequential scan holds all components. If not, the decoder buffers the image at full size."""
    offset = 2
    component_count = None
    while b"\xff\xc0" <= (marker := jpeg[offset : offset + 2]) < b"\xff\xff":
        if marker == JPEG_SCAN_MARKER:
            return jpeg[offset + 4 : offset + 5] == component_count
        if marker in JPEG_SEQUENTIAL_FRAME_MARKERS:
            component_count = jpeg[offset + 9 : offset + 10]
        offset += 2 + int.from_bytes(jpeg[offset + 2 : offset + 4])
    return False


def _decode_with_pillow(content: bytes, name: str, max_reduction: int | None) -> tuple[Array, int]:
    from faceroute.faces import formats  # Pillow and its codecs are slow to import.

    if webp_size := formats.read_webp_size(content):  # Pillow allocates two canvases as it opens a WebP.
        _validate_dimensions(*webp_size, MAX_FULL_DECODE_PIXELS, name, FULL_DECODE_SCOPE)
    image = formats.open_image(content, name)
    width, height = image.size
    if image.format == "JPEG" and _is_single_scan(content):
        _validate_dimensions(width, height, MAX_JPEG_PIXELS, name)
    else:
        _validate_dimensions(width, height, MAX_FULL_DECODE_PIXELS, name, FULL_DECODE_SCOPE)
        formats.validate_buffer_size(image, name)
        if max_reduction is None:  # A photo that is decoded again at a higher resolution counts once.
            charge_pixel_budget(width * height, name)

    # Only JPEG is reduced by its decoder. Any image that is still large is downscaled as it is converted.
    target_reduction = max_reduction or _compute_first_reduction(width, height)
    draft = image.draft(None, (max(1, width // target_reduction), max(1, height // target_reduction)))
    decoder_reduction = round(width / draft[1][2]) if draft else 1
    extra_reduction = 1
    while (
        decoder_reduction * extra_reduction < target_reduction
        and image.width * image.height > LARGE_PIXELS * extra_reduction**2
    ):
        extra_reduction *= 2

    with reserve_decoder(width * height), closing(image):
        is_large_webp = image.format == "WEBP" and width * height > LARGE_PIXELS
        pixels = formats.convert_to_rgb(
            formats.decode_webp(content, name) if is_large_webp else image, name, extra_reduction
        )
        # Some formats apply their orientation as they load, so it is read afterwards.
        return apply_orientation(pixels, formats.get_orientation(image)), decoder_reduction * extra_reduction


def _compute_first_reduction(width: int, height: int) -> int:
    return 2 ** max(0, int(math.log2(max(width, height) / MIN_FIRST_DECODE_SIZE)))


def _validate_dimensions(width: int, height: int, max_pixels: int, name: str, scope: str = "") -> None:
    """Raise `PhotoTooLarge` past `max_pixels` or `MAX_DIMENSION`. `scope` says to which files `max_pixels` applies."""
    if width * height > max_pixels:
        raise PhotoTooLarge(f"{name} is {width}x{height}; the limit is {max_pixels // 10**6} megapixels{scope}")
    if max(width, height) > MAX_DIMENSION:
        raise PhotoTooLarge(f"{name} is {width}x{height}; width and height must be at most {MAX_DIMENSION:,} pixels")
