"""Decide which photos of an enrolment show the subject, by the decision rule of verification."""

from collections.abc import Mapping

from faceroute.errors import DifferentPerson
from faceroute.gallery.enrolment_photos import EnrolmentPhoto
from faceroute.pipeline.attempt import compare_probe
from faceroute.pipeline.probe import Probe
from faceroute.pipeline.template import PhotoReference, Reference
from faceroute.selector.decision import Outcome
from faceroute.verifier import Verifier

#: With fewer matching photos for each impostor photo, either side could be the mistake, and the enrolment is refused.
MIN_MATCHES_PER_IMPOSTOR = 3
#: Impostors from one camera often have an LLR slightly above zero, so a photo is probably genuine only from 3 to 1.
MIN_GENUINE_LLR = 0.5


class IdentityCheck:
    """Compares with the thresholds of `verifier`, at its FMR or at the bundle's if that is stricter.

    It avoids `suspended_routes`, records nothing, and runs no liveness check, since an enrolment keeps only crops.
    """

    def __init__(self, verifier: Verifier, suspended_routes: frozenset[str]) -> None:
        self._bundle = verifier.bundle
        self._cascade = verifier.get_cascade(min(verifier.fmr, verifier.bundle.fmr), None, suspended_routes)

    def select_additions(
        self, template: Reference, probes: Mapping[EnrolmentPhoto, Probe], repeated_count: int
    ) -> list[EnrolmentPhoto]:
        """Return the photos in `probes` that match an enrolled subject's `template`. No photo supports another.

        `repeated_count` is the number of further photos in the enrolment that the subject already has. Raises
        `DifferentPerson` unless most photos show the subject.
        """
        matches = [photo for photo, probe in probes.items() if self._is_match(probe, template)]
        mismatches = {photo: probe for photo, probe in probes.items() if photo not in matches}
        self._validate_majority(template, len(matches) + repeated_count, mismatches, "the enrolled subject")
        return matches

    def select_first_photos(self, probes: Mapping[EnrolmentPhoto, Probe]) -> list[EnrolmentPhoto]:
        """Return the photos in `probes` that show a new subject, who is the person in the first one.

        Each other photo must match the template of those accepted so far, as if a later enrolment added it. Raises
        `DifferentPerson` unless most photos show the subject.
        """
        accepted: list[EnrolmentPhoto] = []
        matches = list(probes)[:1]
        while matches:
            accepted += matches
            template = PhotoReference.from_probes([probes[photo] for photo in accepted])
            remaining = {photo: probe for photo, probe in probes.items() if photo not in accepted}
            matches = [photo for photo, probe in remaining.items() if self._is_match(probe, template)]
        self._validate_majority(template, len(accepted), remaining, f"the person in {accepted[0].name}")
        return accepted

    def _is_match(self, probe: Probe, template: Reference) -> bool:
        outcome, _ = compare_probe(self._bundle, self._cascade, probe, template)
        return outcome is Outcome.MATCH

    def _is_probably_genuine(self, probe: Probe, template: Reference) -> bool:
        return template.score_probe(self._bundle, self._bundle.strongest_route, probe).llr.item() >= MIN_GENUINE_LLR

    def _validate_majority(
        self, template: Reference, match_count: int, mismatches: Mapping[EnrolmentPhoto, Probe], description: str
    ) -> None:
        impostor_names = [
            photo.name
            for photo, probe in mismatches.items()
            if not (match_count and self._is_probably_genuine(probe, template))
        ]
        if match_count < MIN_MATCHES_PER_IMPOSTOR * len(impostor_names):
            raise DifferentPerson(f"nothing was enrolled, since this is not {description}: {', '.join(impostor_names)}")
