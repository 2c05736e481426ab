"""Bound the cost of large images: one is decoded at a time in a process, and a request has a budget of pixels."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass

from faceroute.errors import PhotoTooLarge

#: An image with more pixels is large. It is downscaled to this limit, unless a small face needs full resolution.
LARGE_PIXELS = 16_000_000


@dataclass
class _PixelBudget:
    max_pixels: int
    used_pixels: int = 0


_CURRENT_BUDGET: ContextVar[_PixelBudget | None] = ContextVar("pixel_budget", default=None)
_LARGE_DECODE_LOCK = threading.Lock()


def reserve_decoder(pixel_count: int) -> AbstractContextManager[object]:
    """Return the context in which to decode `pixel_count` pixels. A large image waits for any other to finish."""
    return _LARGE_DECODE_LOCK if pixel_count > LARGE_PIXELS else nullcontext()


@contextmanager
def set_pixel_budget(max_pixels: int) -> Iterator[None]:
    """Within this context and thread, limit the large images that are decoded at full size to `max_pixels` in total."""
    token = _CURRENT_BUDGET.set(_PixelBudget(max_pixels))
    try:
        yield
    finally:
        _CURRENT_BUDGET.reset(token)


def charge_pixel_budget(pixel_count: int, name: str) -> None:
    """Count the image `name`, of `pixel_count` pixels, if it is large. Raise `PhotoTooLarge` past the budget."""
    budget = _CURRENT_BUDGET.get()
    if budget is None or pixel_count <= LARGE_PIXELS:
        return
    if budget.used_pixels + pixel_count > budget.max_pixels:
        raise PhotoTooLarge(
            f"{name} exceeds this request's limit of {budget.max_pixels // 10**6:,} megapixels in photos of more than "
            f"{LARGE_PIXELS // 10**6} megapixels; send it in another request, or as a baseline JPEG"
        )
    budget.used_pixels += pixel_count
