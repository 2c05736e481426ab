"""Detect a photo of a printed document, so that a retake gets suitable advice."""

import cv2
import numpy as np

from faceroute.faces.photo import Photo

DOCUMENT_ADVICE = "scan or photograph the document flat and sharp, filling the frame, without glare"
MAX_THUMBNAIL_SIZE = 512
#: In grey levels: the brightness of paper, and the difference between paper and ink.
MIN_PAPER_LEVEL = 150
MIN_INK_CONTRAST = 50
#: In pixels of the thumbnail.
MIN_GLYPH_AREA = 5
MIN_GLYPH_COUNT = 12


def is_document(photo: Photo) -> bool:
    """Return whether `photo` has several small, dark marks on a uniform, light background.

    The result affects only the wording of advice, never a decision.
    """
    scale = max(1.0, photo.width / MAX_THUMBNAIL_SIZE, photo.height / MAX_THUMBNAIL_SIZE)
    width = max(1, int(photo.width / scale))
    height = max(1, int(photo.height / scale))
    grey = cv2.cvtColor(photo.warp_region(np.eye(2, 3) * scale, width, height), cv2.COLOR_RGB2GRAY)
    background = cv2.morphologyEx(grey, cv2.MORPH_CLOSE, np.ones((7, 7), np.uint8))
    is_uniform = cv2.morphologyEx(background, cv2.MORPH_GRADIENT, np.ones((9, 9), np.uint8)) < MIN_INK_CONTRAST / 3
    is_ink = (background > MIN_PAPER_LEVEL) & is_uniform & (background - grey > MIN_INK_CONTRAST)
    _, _, statistics, _ = cv2.connectedComponentsWithStats(is_ink.astype(np.uint8))
    areas = statistics[1:, cv2.CC_STAT_AREA]  # Component 0 is the background.
    return bool(np.count_nonzero(areas >= MIN_GLYPH_AREA) >= MIN_GLYPH_COUNT)
