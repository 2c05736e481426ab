"""Reasons for a retake or a rejection. Programs branch on a reason's `code`; users read its `message`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

#: The image of a comparison that a reason concerns.
Role = Literal["probe", "reference"]


@dataclass(frozen=True)
class Reason:
    """One cause of a retake or a rejection."""

    #: A stable identifier, which appears in `reason_codes`.
    code: str
    problem: str
    #: What the person in front of the camera can do about it, in everyday language. It never contains a score.
    advice: str = ""
    role: Role | None = None

    @property
    def message(self) -> str:
        """The text that appears in `reasons`: "ROLE: PROBLEM; ADVICE", without the fields that are not set."""
        text = f"{self.problem}; {self.advice}" if self.advice else self.problem
        return f"{self.role}: {text}" if self.role else text


def assign_role(reasons: Iterable[Reason], role: Role | None) -> tuple[Reason, ...]:
    """Return copies of `reasons` that concern the image `role`."""
    return tuple(replace(reason, role=role) for reason in reasons)


def get_messages(reasons: Iterable[Reason]) -> tuple[str, ...]:
    """Return the message of each reason."""
    return tuple(reason.message for reason in reasons)


def get_codes(reasons: Iterable[Reason]) -> tuple[str, ...]:
    """Return the code of each reason."""
    return tuple(reason.code for reason in reasons)
