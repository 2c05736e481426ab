"""The interface between a host application and one modality."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

Sample = TypeVar("Sample", contravariant=True)


@dataclass(frozen=True)
class Comparison:
    """The result of comparing one sample with one template in one modality."""

    #: The base-10 log-likelihood ratio, which favours the same subject above zero, or None if the capture failed.
    #: Any score that increases with similarity will do, if the policy was fitted on that score.
    llr: float | None
    #: The quality of the sample from 0 to 1, as `Modality.quality` returns it, or None if it is unknown.
    quality: float | None = None
    #: The reasons why the capture failed. It is empty otherwise.
    reasons: tuple[str, ...] = ()


class Modality(Protocol[Sample]):
    """One biometric modality, such as face, fingerprint or iris.

    This is a protocol, so a class needs these members and no base class. An implementation must be thread-safe.
    """

    @property
    def cost(self) -> float:
        """The cost of capturing and comparing one sample: above zero, in a unit that all the modalities share."""

    def quality(self, sample: Sample) -> float | None:
        """Return the quality of `sample` from 0 to 1, where higher is better.

        Returns None if the sample is unusable, or if the modality has no quality measure.
        """

    def template(self, samples: Sequence[Sample]) -> bytes:
        """Return the serialized template of one subject's `samples`, which can be stored or sent to another machine.

        Raises an exception if no sample is usable.
        """

    def compare(self, sample: Sample, template: bytes, *, full_strength: bool = False) -> Comparison:
        """Compare `sample` with `template`. A failed capture returns a `Comparison` whose `llr` is None.

        With `full_strength`, it uses the most accurate method even if a cheaper one could decide.
        """
