"""The quality vector."""

from dataclasses import dataclass, fields, make_dataclass
from functools import cache

import numpy as np

from faceroute.arrays import Array


# Bundles, templates, ledgers and responses depend on the names and the order of the fields.
@dataclass(frozen=True)
class Quality:
    """The quality measures of one face.

    Lighting and detail are measured on the aligned crop, from the brows to the mouth. The values of a bundle's
    measure plugins follow as further attributes.
    """

    #: The out-of-plane rotation from frontal, which combines yaw and pitch, from 0 to 90 degrees.
    pose: float
    #: The Shannon entropy of the grey-level histogram, from 0 to 8 bits.
    entropy: float
    #: The standard deviation of the grey levels, divided by half their range, from 0 to 1.
    contrast: float
    #: From -90 to 90 degrees, positive when the face points to the viewer's left.
    yaw: float
    #: From -90 to 90 degrees, positive when the face points up.
    pitch: float
    #: The in-plane rotation within the photo, from -180 to 180 degrees, positive clockwise.
    roll: float
    #: The entropy of the differences between horizontally adjacent pixels, from 0 to 8 bits.
    difference_entropy: float
    #: The root mean square of the smoothed Laplacian, relative to the contrast. Higher is sharper.
    sharpness: float
    #: The estimated standard deviation of pixel noise, in grey levels.
    noise: float
    #: The distance between the eyes, in pixels of the photo.
    eye_distance: float
    #: The width of the aligned crop, in pixels of the photo. Unlike `eye_distance`, it does not shrink in profile.
    face_size: float
    #: The mean grey level, from 0 (black) to 1 (white).
    exposure: float
    #: The fraction of pixels that are clipped to black or white, from 0 to 1.
    clipping: float
    #: The brightness of the darker half of the face, left or right, divided by that of the other, from 0 to 1.
    evenness: float
    #: The saturation of the face's mean colour, from 0 to 1. Monochrome and infrared cameras give 0.
    saturation: float
    #: The fraction of the aligned crop that lies inside the photo. A tightly cropped face has less than 1.
    coverage: float
    #: The variation of colour beside and above the head, relative to its brightness. A plain wall is near 0.
    clutter: float
    #: The detector's confidence, from 0 to 1.
    confidence: float
    #: The strength of JPEG's 8-pixel grid in the face: below 1 in ordinary photos, above 3 in heavily compressed ones.
    blocking: float
    #: The estimated cosine between the embeddings of this face and of an undegraded copy, from 0 to 1. A good photo
    #: has more than 0.9.
    recognisability: float
    #: The absolute roll that remains after alignment, from 0 to 180 degrees. Detectors underestimate a large roll.
    tilt: float

    def to_vector(self) -> Array:
        """Return the values as a float array in field order, followed by those of plugins."""
        return np.array(list(vars(self).values()))

    def __reduce__(self) -> tuple[object, ...]:
        # Pickle cannot import a subclass from `_create_quality_class` by its name.
        return build_quality, (vars(self),)


MEASURES = tuple(field.name for field in fields(Quality))
#: The indices in a quality vector of the two measures that calibration reads.
RECOGNISABILITY_COLUMN = MEASURES.index("recognisability")
YAW_COLUMN = MEASURES.index("yaw")


def build_quality(values: dict[str, float]) -> Quality:
    """Return the `Quality` of `values`: the built-in measures in field order, followed by any that plugins add."""
    plugin_names = tuple(values)[len(MEASURES) :]
    return _create_quality_class(plugin_names)(**values)


@cache
def _create_quality_class(plugin_names: tuple[str, ...]) -> type[Quality]:
    if not plugin_names:
        return Quality
    return make_dataclass("Quality", [(name, float) for name in plugin_names], bases=(Quality,), frozen=True)


def serialize_quality(quality: Quality | None) -> dict[str, float] | None:
    """Return the values of `quality` by name, or None if it is None."""
    return dict(vars(quality)) if quality else None
