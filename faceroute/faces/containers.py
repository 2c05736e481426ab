"""Identify a video container by its signature, and detect truncation from the sizes that it declares."""

import os
import re
from dataclasses import dataclass
from typing import IO

#: The prefix length that `detect_container` needs, in bytes.
SIGNATURE_LENGTH = 1024
#: Bounds the time that the truncation check spends on a file of tiny elements.
MAX_ELEMENT_COUNT = 200_000

MATROSKA_SEGMENT_ID = 0x18538067
MATROSKA_CLUSTER_ID = 0x1F43B675
MATROSKA_BLOCK_IDS = (0xA0, 0xA3)
RIFF_UNKNOWN_SIZE = 0xFFFFFFFF


@dataclass(frozen=True)
class ContainerFormat:
    """A format's name for messages, its FFmpeg demuxer, and a regular expression for its first bytes."""

    name: str
    demuxer: str
    signature: bytes


# An allow-list: FFmpeg's own detection also accepts playlists and SDP, which name other files and network addresses.
CONTAINER_FORMATS = (
    ContainerFormat("MP4/MOV", "mov", rb".{4}(ftyp|moov|mdat|wide|free|skip)"),
    ContainerFormat("WebM/MKV", "matroska", rb"\x1a\x45\xdf\xa3"),
    ContainerFormat("AVI", "avi", rb"RIFF.{4}AVI "),
    ContainerFormat("WMV", "asf", rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11"),
    ContainerFormat("FLV", "flv", rb"FLV\x01"),
    ContainerFormat("Ogg", "ogg", rb"OggS\x00"),
    ContainerFormat("IVF", "ivf", rb"DKIF"),
    ContainerFormat("Y4M", "yuv4mpegpipe", rb"YUV4MPEG2 "),
    ContainerFormat("MPEG-PS", "mpeg", rb"\x00\x00\x01\xba"),
    # Packets have 188 bytes; camcorders add a 4-byte timestamp before each.
    ContainerFormat("MPEG-TS", "mpegts", rb"(\x47.{187}){3}|(.{4}\x47.{187}){3}"),
    ContainerFormat("raw MPEG-1/2", "mpegvideo", rb"\x00\x00\x01\xb3"),
    ContainerFormat("raw H.264", "h264", rb"\x00{2,3}\x01[\x06\x09\x27\x47\x67]"),
    ContainerFormat("raw H.265", "hevc", rb"\x00{2,3}\x01[\x40\x46]\x01"),
)
FORMAT_NAMES = ", ".join(container_format.name for container_format in CONTAINER_FORMATS)
# HEIC and AVIF use MP4's boxes, and the pixels of the other image formats can imitate the sync bytes of MPEG-TS.
IMAGE_SIGNATURE = rb".{4}ftyp(hei[cxms]|hevc|mif1|msf1|avi[fs])|\xff\xd8\xff|\x89PNG|GIF8|BM|II\*\x00|MM\x00\*"


def detect_container(content: bytes) -> ContainerFormat | None:
    """Return the video format of a file, or None. `content` holds at least its first `SIGNATURE_LENGTH` bytes."""
    if re.match(IMAGE_SIGNATURE, content, re.DOTALL):
        return None
    for container_format in CONTAINER_FORMATS:
        if re.match(container_format.signature, content, re.DOTALL):
            return container_format
    return None


def is_truncated(file: IO[bytes], container_format: ContainerFormat) -> bool:
    """Return whether the seekable `file` ends before a size that it declares. The file position is not restored.

    Only MP4, Matroska and AVI are checked. Their frame counts and durations are no evidence, since valid files
    overstate them after trimming, after dropped frames, and where the audio is longer than the video.
    """
    checks = {"mov": _is_mp4_truncated, "matroska": _is_matroska_truncated, "avi": _is_avi_truncated}
    check_truncation = checks.get(container_format.demuxer)
    return check_truncation is not None and check_truncation(file, file.seek(0, os.SEEK_END))


def _is_mp4_truncated(file: IO[bytes], file_size: int) -> bool:
    offset = 0
    box_type = b""
    for _ in range(MAX_ELEMENT_COUNT):
        file.seek(offset)
        header = file.read(16)
        if len(header) < 8:
            return box_type == b"moof"  # A fragment's header without its data.
        box_type = header[4:8]
        box_size = int.from_bytes(header[:4])
        if box_size == 1:
            box_size = int.from_bytes(header[8:])
        if box_size < 8:  # Zero extends the box to the end of the file.
            return False
        offset += box_size
        if offset > file_size:
            return box_type in (b"moov", b"moof", b"mdat")  # Some phones append data that is not a box.
    return False


def _is_avi_truncated(file: IO[bytes], file_size: int) -> bool:
    offset = 0
    for _ in range(MAX_ELEMENT_COUNT):
        file.seek(offset)
        header = file.read(8)
        chunk_size = int.from_bytes(header[4:], "little")
        if header[:4] != b"RIFF" or chunk_size == RIFF_UNKNOWN_SIZE:
            return False
        if offset + 8 + chunk_size > file_size:
            return True
        offset += 8 + chunk_size + chunk_size % 2
    return False


def _is_matroska_truncated(file: IO[bytes], file_size: int) -> bool:
    """A live recording declares no size for its segment, and often none for its clusters, so those are entered."""
    file.seek(0)
    for _ in range(MAX_ELEMENT_COUNT):
        id_bytes = _read_ebml_integer(file)
        size_bytes = _read_ebml_integer(file)
        if not id_bytes or not size_bytes:
            return False
        size_mask = 2 ** (7 * len(size_bytes)) - 1
        element_size = int.from_bytes(size_bytes) & size_mask
        if element_size == size_mask:  # The size is unknown.
            continue
        if file.tell() + element_size > file_size:
            return int.from_bytes(id_bytes) in (MATROSKA_SEGMENT_ID, MATROSKA_CLUSTER_ID, *MATROSKA_BLOCK_IDS)
        file.seek(element_size, os.SEEK_CUR)
    return False


def _read_ebml_integer(file: IO[bytes]) -> bytes:
    """Return the bytes of a variable-length integer, or no bytes if it is incomplete or invalid."""
    first_byte = file.read(1)
    if first_byte in (b"", b"\x00"):
        return b""
    length = 9 - first_byte[0].bit_length()
    encoded = first_byte + file.read(length - 1)
    return encoded if len(encoded) == length else b""
