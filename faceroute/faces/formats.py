"""Read image files with Pillow. The `name` parameters identify the image in error messages.

Each format's class is called directly. `Image.open` would warn about photos that are within our limits,
and would support HEIC only after a change to the settings that Pillow shares with the host application.
"""

import io
import math
import struct
from collections.abc import Iterator
from contextlib import suppress

import cv2
import numpy as np
from PIL import ExifTags, Image
from PIL.AvifImagePlugin import AvifImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.PpmImagePlugin import PpmImageFile
from PIL.TiffImagePlugin import (
    BITSPERSAMPLE,
    IMAGELENGTH,
    IMAGEWIDTH,
    PHOTOMETRIC_INTERPRETATION,
    TILELENGTH,
    TILEWIDTH,
    TiffImageFile,
)
from PIL.WebPImagePlugin import WebPImageFile
from pillow_heif import HeifImageFile

from faceroute.arrays import Array
from faceroute.errors import PhotoTooLarge, UnreadablePhoto
from faceroute.faces.budget import LARGE_PIXELS
from faceroute.faces.containers import FORMAT_NAMES, detect_container

# An allow-list, because Pillow passes some other formats to external programs. An MPO file is a JPEG that is
# followed by further images.
READERS: tuple[type[ImageFile], ...] = (
    JpegImageFile,
    PngImageFile,
    WebPImageFile,
    BmpImageFile,
    GifImageFile,
    PpmImageFile,
    TiffImageFile,
    AvifImageFile,
    HeifImageFile,
)
MAX_STRIP_PIXELS = 2**22
WHITE_IS_ZERO = 0


def open_image(content: bytes, name: str) -> ImageFile:
    """Parse the header of the image file `content`, and return the image without decoding its pixels.

    Raise `UnreadablePhoto` for a video or an unknown format, and `PhotoTooLarge` if Pillow rejects the size.
    """
    if container_format := detect_container(content):
        raise UnreadablePhoto(f"{name} is a video ({container_format.name}), not an image; only a probe may be a video")
    for reader in READERS:
        try:
            return reader(io.BytesIO(content))
        except SyntaxError:  # The reader does not recognize the signature.
            continue
        except Image.DecompressionBombError as error:
            raise PhotoTooLarge(f"{name} has too many megapixels: {error}") from error
    format_names = ", ".join(str(reader.format) for reader in READERS)
    raise UnreadablePhoto(
        f"{name} is not an image in a known format ({format_names}), nor a video in one ({FORMAT_NAMES})"
    )


def validate_buffer_size(image: ImageFile, name: str) -> None:
    """Raise `PhotoTooLarge` if `image` needs a buffer, in addition to its pixels, of more than `LARGE_PIXELS`."""
    limit_message = f"the limit is {LARGE_PIXELS // 10**6} megapixels"
    if isinstance(image, TiffImageFile):
        tile_width = image.tag_v2.get(TILEWIDTH, 0)
        tile_height = image.tag_v2.get(TILELENGTH, 0)
        if tile_width * tile_height > LARGE_PIXELS:
            raise PhotoTooLarge(f"{name} has tiles of {tile_width}x{tile_height}; {limit_message}")
    if isinstance(image, WebPImageFile) and image.is_animated and image.width * image.height > LARGE_PIXELS:
        raise PhotoTooLarge(f"{name} is an animation of {image.width}x{image.height}; {limit_message}")


def read_webp_size(content: bytes) -> tuple[int, int] | None:
    """Return the width and height in the header of a WebP file, or None for any other file."""
    chunk_type = content[8:16] if content.startswith(b"RIFF") else b""
    if chunk_type == b"WEBPVP8 ":
        width = int.from_bytes(content[26:28], "little") % 2**14
        height = int.from_bytes(content[28:30], "little") % 2**14
        return width, height
    if chunk_type == b"WEBPVP8L":
        size_bits = int.from_bytes(content[21:25], "little")
        return size_bits % 2**14 + 1, (size_bits >> 14) % 2**14 + 1
    if chunk_type == b"WEBPVP8X":
        return int.from_bytes(content[24:27], "little") + 1, int.from_bytes(content[27:30], "little") + 1
    return None


def decode_webp(content: bytes, name: str) -> Image.Image:
    """Decode a still WebP in half the memory of Pillow's reader. Raise `UnreadablePhoto` if it is invalid."""
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise UnreadablePhoto(f"{name} is a corrupt image: its WebP data cannot be decoded")
    height, width, channel_count = pixels.shape
    mode, raw_mode = ("RGBA", "BGRA") if channel_count == 4 else ("RGB", "BGR")
    return Image.frombuffer(mode, (width, height), pixels, "raw", raw_mode, 0, 1)


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation that is still to be applied to `image`, or 1 if it is missing or corrupt."""
    with suppress(SyntaxError, ValueError, struct.error):
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    return 1


def convert_to_rgb(image: Image.Image, name: str, reduction: int = 1) -> Array:
    """Return `image` as uint8 RGB, composited on white and downscaled by the factor `reduction`.

    It is converted in strips, which avoids a copy at full size. Raise `UnreadablePhoto` for float or signed samples.
    """
    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
        raise UnreadablePhoto(f"{name} has float or signed samples, whose range is unknown; save it with 8 or 16 bits")
    if isinstance(image, TiffImageFile) and image.tile:
        # Pillow repeats the size warning of `Image.open` if it has to allocate the pixels itself.
        image.im = Image.new(image.mode, (image.tag_v2[IMAGEWIDTH], image.tag_v2[IMAGELENGTH]), None).im
    image.load()
    strip_height = max(1, MAX_STRIP_PIXELS // image.width // reduction) * reduction
    has_high_bit_depth = image.mode.startswith("I")
    max_value = 0
    if has_high_bit_depth:
        max_value = max(np.asarray(strip).max() for _, strip in _iterate_strips(image, strip_height))
    pixels = np.empty((math.ceil(image.height / reduction), math.ceil(image.width / reduction), 3), np.uint8)
    for top, strip in _iterate_strips(image, strip_height):
        rgb_strip = _composite_on_white(_convert_to_8_bits(strip, image, max_value) if has_high_bit_depth else strip)
        pixels[top // reduction : (top + strip_height) // reduction] = np.asarray(rgb_strip.reduce(reduction))
    return pixels


def _iterate_strips(image: Image.Image, strip_height: int) -> Iterator[tuple[int, Image.Image]]:
    """Yield each horizontal strip of `image`, after the index of its first row."""
    for top in range(0, image.height, strip_height):
        yield top, image.crop((0, top, image.width, min(image.height, top + strip_height)))


def _convert_to_8_bits(strip: Image.Image, image: Image.Image, max_value: int) -> Image.Image:
    """Scale a `strip` of the greyscale `image` to 8 bits. Pillow would clip its values to white.

    Cameras store 10 or 12 bits in 16 without declaring it, so the depth is inferred from the image's `max_value`.
    """
    tags = getattr(image, "tag_v2", {})
    if tags.get(BITSPERSAMPLE) == (12,):
        bit_depth = 12
    else:
        bit_depth = next((depth for depth in (8, 10, 12) if max_value < 2**depth), 16)
    values = np.asarray(strip)
    grey = (values >> (bit_depth - 8)).astype(np.uint8)
    if tags.get(PHOTOMETRIC_INTERPRETATION) == WHITE_IS_ZERO:
        grey = 255 - grey
    return Image.fromarray(np.where(values == image.info.get("transparency"), np.uint8(255), grey))


def _composite_on_white(strip: Image.Image) -> Image.Image:
    """Return `strip` in RGB. Transparent pixels must not be read: they may show a face that was erased."""
    if strip.has_transparency_data:
        strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA"))
    return strip.convert("RGB")
