"""The quality gate: which photos need a retake, and what advice the person gets."""

from dataclasses import dataclass, replace

import numpy as np

from faceroute.arrays import Array
from faceroute.quality.reasons import Reason
from faceroute.quality.vector import Quality

NO_FACE = Reason("no_face", "no face was found", "face the camera in good light")
MULTIPLE_FACES = Reason(
    "multiple_faces", "several faces are about the same size", "take the photo with one person in it"
)

#: Enrolment is stricter than verification: a poor reference harms every later attempt, and resembles poor probes.
ENROLMENT_LIMITS = {
    "least_face_size": 48,
    "least_exposure": 0.1,
    "most_exposure": 0.92,
    "least_contrast": 0.05,
    "least_sharpness": 0.085,
}
MAX_ENROLMENT_YAW = 45
#: By reason code: the problem of a probe, the problem of an enrolment photo, and the advice, unless quality decides it.
MESSAGES = {
    "face_too_small": (
        "the face is {size:.0f} px across and needs {min_size:g}",
        "the face is {size:.0f} px across and needs {min_size:g} to enrol",
        "move closer",
    ),
    "too_dark": ("the face is too dark", "the face is too dark to enrol", "add light in front of it"),
    "too_bright": ("the face is overexposed", "the face is too bright to enrol", "step out of direct light"),
    "low_contrast": (
        "the face has almost no contrast",
        "the face has too little contrast to enrol",
        "clean the lens and add light",
    ),
    "blurred": ("the face is blurred", "the face is too blurred to enrol", "hold still and let the camera focus"),
    "turned_away": ("the face is turned too far", "the face is turned too far to enrol", "look at the camera"),
    "unrecognisable": ("the face cannot be recognised", "the face is not recognisable enough to enrol", ""),
}


@dataclass(frozen=True)
class Gate:
    """The thresholds on `Quality`. A bundle stores those that it was calibrated with.

    The field names are keys in bundles, enter their fingerprints, and are sent to edge devices, so they must not
    change. `least_` is a minimum and `most_` a maximum of the measure that follows, in that measure's unit.
    """

    least_face_size: float = 24
    least_exposure: float = 0.03
    most_exposure: float = 0.97
    least_contrast: float = 0.02
    least_sharpness: float = 0.06
    #: Below this, a photo is not scored.
    least_recognisability: float = 0.4
    #: The probe or the reference of a comparison must reach this, and so must every enrolment photo.
    clear_recognisability: float = 0.75
    #: A genuine probe below this recognisability, or above this absolute yaw in degrees, is often falsely rejected.
    trusted_recognisability: float = 0.6
    trusted_yaw: float = 50
    #: At or below this LLR, the rejection of even such a probe is conclusive.
    trusted_llr: float = -1

    def get_retake_reasons(self, quality: Quality, for_enrolment: bool = False) -> tuple[Reason, ...]:
        """Return the reasons why a face of this `quality` needs a retake. There are none if it is usable.

        With `for_enrolment`, stricter limits apply. Each condition tests for a valid value, so that a NaN fails it.
        """
        limits = replace(self, **ENROLMENT_LIMITS) if for_enrolment else self
        codes = []
        if not quality.face_size >= limits.least_face_size:
            codes.append("face_too_small")
        if not quality.exposure >= limits.least_exposure:
            codes.append("too_dark")
        elif not quality.exposure <= limits.most_exposure:
            codes.append("too_bright")
        elif not quality.contrast >= limits.least_contrast:
            codes.append("low_contrast")
        elif not quality.sharpness >= limits.least_sharpness:
            codes.append("blurred")
        if for_enrolment and not abs(quality.yaw) <= MAX_ENROLMENT_YAW:
            codes.append("turned_away")
        min_recognisability = self.clear_recognisability if for_enrolment else self.least_recognisability
        if not codes and not quality.recognisability >= min_recognisability:
            codes.append("unrecognisable")

        reasons = []
        for code in codes:
            probe_problem, enrolment_problem, advice = MESSAGES[code]
            problem = enrolment_problem if for_enrolment else probe_problem
            problem = problem.format(size=quality.face_size, min_size=limits.least_face_size)
            reasons.append(Reason(code, problem, advice or get_advice(quality)))
        return tuple(reasons)

    def is_recognisable(self, recognisability: Array | float) -> Array:
        """Return whether each `recognisability` reaches `clear_recognisability`."""
        return np.asarray(recognisability) >= self.clear_recognisability

    def is_comparable(self, probe_recognisability: Array | float, reference_recognisability: Array | float) -> Array:
        """Return, for each pair, whether the probe or the reference reaches `clear_recognisability`.

        Networks map all unrecognisable faces to nearly the same vector, so two of them would match.
        """
        return self.is_recognisable(np.maximum(probe_recognisability, reference_recognisability))

    def select_template_photos(self, recognisability: Array) -> Array:
        """Return a mask of the photos that form a subject's template, from the `recognisability` of the usable ones.

        It selects those that reach `clear_recognisability`, or all if none does.
        """
        is_recognisable = self.is_recognisable(recognisability)
        return is_recognisable if is_recognisable.any() else np.ones_like(is_recognisable)

    def is_rejection_inconclusive(
        self, recognisability: Array | float, yaw: Array | float, llr: Array | float
    ) -> Array:
        """Return, for each rejected probe, whether it gets a retake instead of `no_match`.

        That needs both a poor probe, by its `recognisability` or its `yaw` in degrees, and an `llr` above
        `trusted_llr`.
        """
        is_poor = np.logical_or(recognisability < self.trusted_recognisability, np.abs(yaw) > self.trusted_yaw)
        return is_poor & (llr > self.trusted_llr)


def get_advice(quality: Quality) -> str:
    """Return advice on at most two likely causes of a poor `quality`. These thresholds affect only the wording."""
    conditions = {
        "look straight at the camera": abs(quality.yaw) > 45,
        "add light in front of the face": quality.exposure < 0.18,
        "move closer": quality.face_size < 48,
        "send the photo with less compression": quality.blocking > 3,
        "hold still, with nothing covering the face": quality.sharpness < 0.1,
    }
    applicable_advice = [advice for advice, is_applicable in conditions.items() if is_applicable]
    if not applicable_advice:
        return "hold the camera upright, in even light, with no filter and nothing covering the face"
    return ", and ".join(applicable_advice[:2])
