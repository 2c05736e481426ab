"""Select the subject's face among several, for the peers that leave that choice to the caller."""

from collections.abc import Sequence


def compute_prominence(box: Sequence[float], image_shape: Sequence[int]) -> float:
    """Return a score that is highest for a large, central face. `box` is left, top, width and height in pixels."""
    left, top, width, height = box
    offset_x = left + (width - image_shape[1]) / 2
    offset_y = top + (height - image_shape[0]) / 2
    return width * height - 2 * (offset_x**2 + offset_y**2)
