"""Verify a probe against a reference, and `load`, which sets up a verifier."""

import logging
import os
import time
from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, TypeAlias, Union

import numpy as np

from faceroute.bundle.files import SHIPPED_BUNDLE_NAMES, read_bundle, read_shipped_fingerprint
from faceroute.bundle.model import Bundle
from faceroute.errors import ModelUnavailable, NoUsableFace, WrongBundle
from faceroute.faces.clips import Clip, read_photo_or_clip
from faceroute.faces.decode import PhotoSource
from faceroute.faces.photo import Photo
from faceroute.monitor import DISAGREEMENT_BUDGET, RECHECK_FRACTION, Monitor
from faceroute.pipeline.attempt import Attempt, check_probe, compare_probe, get_outcome_reasons
from faceroute.pipeline.extractor import Extractor
from faceroute.pipeline.probe import Probe
from faceroute.pipeline.template import PhotoReference, Reference, Template, select_template_probes
from faceroute.pipeline.tracking import extract_clip_probe
from faceroute.quality.liveness import PASSIVE, Liveness, Passive, load_liveness_check
from faceroute.quality.reasons import get_codes, get_messages
from faceroute.results import Decision, Result, Step, generate_decision_id
from faceroute.runtime.models import SFACE, YUNET
from faceroute.selector.adapted_thresholds import AdaptedThresholds
from faceroute.selector.cascade import Cascade, find_strongest_route
from faceroute.selector.decision import Outcome

if TYPE_CHECKING:
    from faceroute.storage.ledger import Ledger

PhotoOrProbe: TypeAlias = Union[PhotoSource, Clip, Probe]  # noqa: UP007

LESS_RECOGNISABLE_MESSAGE = "the face is not clearly recognisable, and other photos are"
#: The sizes, in pixels, of the detection passes that find every face in a photo.
DETECTION_SIZES = (160, 320, 640, 1280)
MAX_FACE_COUNT = 200

logger = logging.getLogger("faceroute")


class Verifier:
    """Decides whether two faces belong to one person. `faceroute.load` makes one, and threads may share it."""

    def __init__(
        self,
        bundle: Bundle,
        fmr: float | None = None,
        liveness: Liveness | None = None,
        *,
        extractor: Extractor | None = None,
        adapted_thresholds: AdaptedThresholds | None = None,
    ) -> None:
        """Load the models of `bundle`, unless they are given as `extractor`.

        `fmr` replaces the bundle's default false-match rate, and `adapted_thresholds` are a gallery's offsets to its
        thresholds. Raises `UnsupportedRate` if the bundle has no thresholds for `fmr`.
        """
        self.bundle = bundle
        self.liveness = liveness
        self.fmr = bundle.fmr if fmr is None else float(fmr)
        self._adapted_thresholds = adapted_thresholds
        self.get_cascade = lru_cache(maxsize=64)(self._build_cascade)
        self.get_cascade(self.fmr, None, frozenset())
        self.extractor = extractor or Extractor.from_bundle(bundle)

    @property
    def routes(self) -> tuple[str, ...]:
        """The names of the routes, from weak to strong."""
        return tuple(self.bundle.routes)

    def verify(
        self,
        probe: PhotoOrProbe,
        reference: PhotoOrProbe | Template,
        fmr: float | None = None,
        route: str | None = None,
    ) -> Result:
        """Decide whether `probe` shows the person in `reference`, and return the `Result`.

        `probe` is a photo, a clip or a `Probe`, and `reference` may also be a `Template`. `fmr` is the target
        false-match rate, by default the verifier's. `route` bypasses the selector and lets that route decide alone, at
        the same rate. A photo without a usable face gives the decision `retake`.

        Raises `UnreadablePhoto`, `PhotoTooLarge`, `UnsupportedRate`, `UnknownRoute` or `WrongBundle`.
        """
        return self.run_attempt(probe, reference, fmr, route).result

    def run_attempt(
        self,
        probe: PhotoOrProbe,
        reference: PhotoOrProbe | Template,
        fmr: float | None = None,
        route: str | None = None,
        *,
        suspended_routes: frozenset[str] = frozenset(),
        liveness: Liveness | None = None,
    ) -> Attempt:
        """Run one verification as `verify` describes, and record nothing.

        The selector avoids `suspended_routes`. `liveness` is the check to run if the verifier has none of its own.
        """
        start_time = time.perf_counter()
        fmr = self.fmr if fmr is None else float(fmr)
        cascade = self.get_cascade(fmr, route, suspended_routes)

        probe = self.resolve_probe(probe, "the probe")
        reasons = check_probe(probe, self.liveness or liveness)
        treatments = probe.treatments
        template: Reference | None
        if isinstance(reference, Template):
            self._check_fingerprint(reference.fingerprint, "the template")
            template = reference
        else:
            reference = self.resolve_probe(reference, "the reference")
            reasons += check_probe(reference, None, "reference")
            treatments += reference.treatments
            template = None if reference.retake_reasons else PhotoReference.from_probes([reference])

        decision: Decision = "retake"
        steps: tuple[Step, ...] = ()
        if template and not reasons:
            outcome, steps = compare_probe(self.bundle, cascade, probe, template)
            reasons = get_outcome_reasons(outcome, probe)
            if not reasons:
                decision = "match" if outcome is Outcome.MATCH else "no_match"

        result = Result(
            decision=decision,
            reasons=get_messages(reasons),
            reason_codes=get_codes(reasons),
            llr=None if reasons else steps[-1].llr,
            route=None if reasons else steps[-1].route,
            steps=steps,
            quality=probe.quality,
            treatments=tuple(dict.fromkeys(treatments)),
            fmr=fmr,
            milliseconds=(time.perf_counter() - start_time) * 1000,
            id=generate_decision_id(),
            bundle=self.bundle.fingerprint,
        )
        recheck_cascade = None if route else self._get_recheck_cascade(result)
        return Attempt(result, self.bundle, probe, template, recheck_cascade)

    def probe(self, photo: PhotoSource | Clip, name: str = "the probe") -> Probe:
        """Detect and measure the face in `photo`, or in the best frame of a video or a `Clip`, and return its `Probe`.

        A photo without a usable face gives a probe with `reasons`. Raises `UnreadablePhoto` or `PhotoTooLarge`, whose
        messages call the photo `name`.
        """
        source, name = read_photo_or_clip(photo, name)
        if isinstance(source, Photo):
            return self.extractor.extract_probe(source)
        return extract_clip_probe(self.extractor, source.iterate_frames(name))

    def faces(self, photo: PhotoSource) -> list[Probe]:
        """Return a `Probe` for every face in `photo`, the largest first. Raises as `probe` does."""
        image = Photo(photo)
        sizes = [size for size in DETECTION_SIZES if size < 2 * max(image.width, image.height)]
        untreated = self.extractor.extract_all_probes(image, sizes or DETECTION_SIZES[:1], MAX_FACE_COUNT)
        probes = [self.extractor.apply_treatments(probe) for probe in untreated]
        if any(not probe.retake_reasons for probe in probes):
            return probes
        # A face that fills the photo, or lies on its side, needs the detection passes that a single face gets.
        probe = self.extractor.extract_probe(image)
        return [probe] if probe.face else []

    def template(self, photos: Iterable[PhotoOrProbe] | PhotoOrProbe) -> Template:
        """Return a `Template` from one or more `photos` of one person.

        Unusable photos are left out and listed in its `dropped`. Raises `NoUsableFace` if none remains.
        """
        probes = [
            self.resolve_probe(photo, f"photo {number}") for number, photo in enumerate(normalize_photo_list(photos), 1)
        ]
        selected = select_template_probes(self.bundle, probes)
        dropped = []
        for number, probe in enumerate(probes, 1):
            if probe not in selected:
                dropped += [f"photo {number}: {message}" for message in probe.reasons or [LESS_RECOGNISABLE_MESSAGE]]
        if not selected:
            raise NoUsableFace(f"no photo can serve as a reference ({'; '.join(dropped) or 'none was given'})")
        return Template.from_probes(self.bundle, selected, tuple(dropped))

    def resolve_probe(self, source: PhotoOrProbe, name: str) -> Probe:
        """Return `source` if it is a probe of this bundle, or else extract one. Errors call the source `name`."""
        if not isinstance(source, Probe):
            return self.probe(source, name)
        self._check_fingerprint(source.fingerprint, name)
        return source

    def __reduce__(self) -> tuple[object, ...]:
        """Support process pools. Each process loads the models once, however often it receives the verifier."""
        return _restore_verifier, self._get_pickle_arguments()

    def _get_pickle_arguments(self) -> tuple[object, ...]:
        shipped_names = {read_shipped_fingerprint(name): name for name in SHIPPED_BUNDLE_NAMES}
        bundle = shipped_names.get(self.bundle.fingerprint, self.bundle)
        liveness = PASSIVE if isinstance(self.liveness, Passive) else self.liveness
        return self.bundle.fingerprint, bundle, self.fmr, liveness

    def _build_cascade(self, fmr: float, route: str | None, suspended_routes: frozenset[str]) -> Cascade:
        return self.bundle.build_cascade(fmr, route, suspended_routes, self._adapted_thresholds)

    def _get_recheck_cascade(self, result: Result) -> Cascade | None:
        strongest_route = find_strongest_route(self.bundle.thresholds, result.fmr)
        if strongest_route is None or result.route in (None, strongest_route):
            return None
        return self.get_cascade(result.fmr, strongest_route, frozenset())

    def _check_fingerprint(self, fingerprint: str, name: str) -> None:
        if fingerprint != self.bundle.fingerprint:
            raise WrongBundle(f"{name} was made by bundle {fingerprint}, not {self.bundle.fingerprint}; make it again")


class MonitoredVerifier(Verifier):
    """A verifier whose `verify` avoids suspended routes, and passes each attempt to a monitor, which records it."""

    def __init__(
        self,
        monitor: Monitor,
        bundle: Bundle,
        fmr: float | None = None,
        liveness: Liveness | None = None,
        *,
        extractor: Extractor | None = None,
    ) -> None:
        super().__init__(bundle, fmr, liveness, extractor=extractor)
        self.monitor = monitor

    def verify(
        self,
        probe: PhotoOrProbe,
        reference: PhotoOrProbe | Template,
        fmr: float | None = None,
        route: str | None = None,
    ) -> Result:
        """As `Verifier.verify`. It also raises `StorageUnavailable` if the result cannot be recorded."""
        suspended_routes = self.monitor.get_suspended_routes(self.bundle.fingerprint)
        attempt = self.run_attempt(probe, reference, fmr, route, suspended_routes=suspended_routes)
        self.monitor.record_attempt(attempt)
        return attempt.result

    def _get_pickle_arguments(self) -> tuple[object, ...]:
        return *super()._get_pickle_arguments(), self.monitor.settings


def load(
    bundle: str | os.PathLike[str] | Bundle | None = None,
    *,
    fmr: float | None = None,
    ledger: "Ledger | str | os.PathLike[str] | bool" = False,
    recheck_share: float = RECHECK_FRACTION,
    disagreement_budget: float = DISAGREEMENT_BUDGET,
    liveness: Liveness | str | None = None,
) -> Verifier:
    """Load a bundle and its models, and return a `Verifier`.

    `bundle` is "default", "offline" or a bundle's directory. Without it, "default" is loaded, or "offline" with a
    warning if the default models are unavailable. `fmr` replaces the bundle's false-match rate as the default of
    `verify`. `liveness` is the name of an installed check, or a function `(pixels, box) -> bool`; a probe that fails
    it gives `retake`.

    Nothing is recorded unless `ledger` is a `Ledger`, a path, a URL, or True for the default database. The strongest
    route then rechecks the fraction `recheck_share` of other routes' decisions, and a route is suspended if it clearly
    disagrees with more than the fraction `disagreement_budget`.

    Raises `InvalidBundle`, `InvalidConfig`, `ModelUnavailable`, `UnsupportedRate` or `StorageUnavailable`.
    """
    liveness = load_liveness_check(liveness)
    if not isinstance(bundle, Bundle):
        bundle = read_bundle(select_shipped_bundle() if bundle is None else bundle)
    if ledger is False:
        return Verifier(bundle, fmr, liveness)
    return MonitoredVerifier(Monitor.from_location(ledger, recheck_share, disagreement_budget), bundle, fmr, liveness)


def normalize_photo_list(photos: Iterable[PhotoOrProbe] | PhotoOrProbe) -> Iterable[PhotoOrProbe]:
    """Return `photos` as an iterable of photos. Bytes, arrays and open files are iterable, but each is one photo."""
    is_single = isinstance(photos, str | bytes | bytearray | memoryview | np.ndarray) or hasattr(photos, "read")
    if is_single or not isinstance(photos, Iterable):
        return [photos]  # type: ignore[list-item]
    return photos  # type: ignore[return-value]


#: The verifiers that have been unpickled, by process id and settings.
_restored_verifiers: dict[tuple[object, ...], Verifier] = {}


def _restore_verifier(
    fingerprint: str,
    bundle: str | Bundle,
    fmr: float,
    liveness: Liveness | str | None,
    monitor_settings: tuple[str, float, float] | None = None,
) -> Verifier:
    key = (os.getpid(), fingerprint, fmr, monitor_settings)
    if key not in _restored_verifiers:
        ledger, recheck_share, budget = monitor_settings or (False, 0, 0)
        _restored_verifiers[key] = load(
            bundle, fmr=fmr, ledger=ledger, recheck_share=recheck_share, disagreement_budget=budget
        )
    shared = _restored_verifiers[key]
    if liveness is None:
        return shared
    check = load_liveness_check(liveness)
    if isinstance(shared, MonitoredVerifier):
        return MonitoredVerifier(shared.monitor, shared.bundle, fmr, check, extractor=shared.extractor)
    return Verifier(shared.bundle, fmr, check, extractor=shared.extractor)


def select_shipped_bundle() -> str:
    """The name of the shipped bundle, and config, to use when none was named."""
    try:
        YUNET.resolve_path()
        SFACE.resolve_path()
    except ModelUnavailable as error:
        logger.warning(
            "Using the offline bundle: %s. For the default one, allow the download or set FACEROUTE_MODELS "
            "to a directory with %s and %s.",
            error,
            YUNET.file_name,
            SFACE.file_name,
        )
        return "offline"
    return "default"
