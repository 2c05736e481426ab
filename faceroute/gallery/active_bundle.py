"""Cache the active bundle and its verifiers, and follow the changes that any process makes to the gallery."""

import threading
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from faceroute.errors import WrongBundle
from faceroute.gallery.adaptation import NO_ADAPTATION, Adaptation, save_adaptation, update_adaptation
from faceroute.gallery.bundles import LoadedBundle, load_bundle
from faceroute.gallery.records import SiteRate
from faceroute.gallery.store import MAX_RETRY_COUNT, ConcurrentChange, Store, create_retry_limit_error
from faceroute.monitor import Monitor
from faceroute.pipeline.probe import Probe, RemoteProbe
from faceroute.quality.liveness import Liveness
from faceroute.verifier import MonitoredVerifier, PhotoOrProbe, Verifier

if TYPE_CHECKING:
    from faceroute.edge.bundle import DoorBundle


class AdaptedVerifiers(NamedTuple):
    """The verifiers for one adaptation. They share one extractor."""

    adaptation: Adaptation
    #: For a reference who is an enrolled subject. It has the gallery's projections and thresholds.
    for_subjects: Verifier
    #: For any two faces. It has the gallery's projections and the bundle's thresholds.
    for_any_face: Verifier


class ActiveBundle:
    """One loaded bundle with its verifiers. Threads may share one."""

    def __init__(self, store: Store, loaded: LoadedBundle, verifier: MonitoredVerifier) -> None:
        self.loaded = loaded
        #: It has no adaptation to the gallery.
        self.verifier = verifier
        self._store = store
        self._lock = threading.Lock()
        self._checked_revision = -1
        self._adapted = self._build_verifiers(NO_ADAPTATION)

    @cached_property
    def door_bundle(self) -> "DoorBundle":
        from faceroute.edge.bundle import DoorBundle  # It imports pydantic, which would slow every command down.

        return DoorBundle.from_bundle(self.verifier.bundle, self.verifier.extractor, self.verifier.fmr)

    def get_adapted_verifiers(self, revision: int) -> AdaptedVerifiers:
        """Return the verifiers for the gallery at `revision` or later. It writes nothing.

        Raises `ConcurrentChange` if they must be computed and this is no longer the active bundle.
        """
        if self._checked_revision < revision:
            with self._lock:
                if self._checked_revision < revision:
                    adaptation = update_adaptation(self._store, self.loaded.bundle, self._adapted.adaptation)
                    if adaptation is not self._adapted.adaptation:
                        self._adapted = self._build_verifiers(adaptation)
                    self._checked_revision = revision
        return self._adapted

    def get_search_verifier(self, revision: int) -> Verifier:
        """Return the verifier for a search, which needs the gallery's projections only if the strongest route does."""
        bundle = self.loaded.bundle
        if bundle.adapts_to_gallery and bundle.routes[bundle.strongest_route].gallery_projection:
            return self.get_adapted_verifiers(revision).for_any_face
        return self.verifier

    def get_general_verifier(self, revision: int) -> Verifier:
        """Return the verifier for faces that need not be enrolled."""
        if self.loaded.bundle.adapts_to_gallery:
            return self.get_adapted_verifiers(revision).for_any_face
        return self.verifier

    def summarize_false_matches(self, revision: int) -> SiteRate | None:
        """Return the false-match rate among the gallery's subjects at `revision`, if there are enough of them."""
        adaptation, verifier, _ = self.get_adapted_verifiers(revision)
        return adaptation.summarize_false_matches(verifier.bundle, verifier.fmr)

    def save_adaptation(self) -> None:
        """Store the adaptation that is in memory, for other processes. It computes none."""
        save_adaptation(self._store, self.loaded.fingerprint, self._adapted.adaptation)

    def _build_verifiers(self, adaptation: Adaptation) -> AdaptedVerifiers:
        base = self.verifier
        if adaptation.is_empty:
            return AdaptedVerifiers(adaptation, base, base)
        for_subjects = Verifier(
            adaptation.adapt_bundle(base.bundle, for_subjects=True),
            base.fmr,
            base.liveness,
            extractor=base.extractor,
            adapted_thresholds=adaptation.thresholds,
        )
        general_bundle = adaptation.adapt_bundle(base.bundle, for_subjects=False)
        for_any_face = MonitoredVerifier(
            base.monitor, general_bundle, base.fmr, base.liveness, extractor=base.extractor
        )
        return AdaptedVerifiers(adaptation, for_subjects, for_any_face)


class BundleCache:
    """Holds the active bundle, and loads the next one after a move. Threads may share one."""

    def __init__(self, store: Store, monitor: Monitor, fmr: float | None, liveness: Liveness | None) -> None:
        self._store = store
        self._monitor = monitor
        self._fmr = fmr
        self._liveness = liveness
        self._lock = threading.Lock()
        self._active: ActiveBundle | None = None

    def get_active_bundle(self, fingerprint: str | None = None) -> ActiveBundle:
        """Return the active bundle. A caller who has just read its `fingerprint` passes it to save a query."""
        fingerprint = fingerprint or self._store.get_state().active_bundle
        active = self._active
        if active and active.loaded.fingerprint == fingerprint:
            return active
        with self._lock:
            fingerprint = self._store.get_state().active_bundle
            active = self._active
            if not active or active.loaded.fingerprint != fingerprint:
                loaded = load_bundle(self._store.database, fingerprint)
                verifier = MonitoredVerifier(
                    self._monitor, loaded.bundle, self._fmr, self._liveness, extractor=loaded.extractor
                )
                active = ActiveBundle(self._store, loaded, verifier)
                self._active = active
            return active

    def get_search_verifier(self) -> Verifier:
        """Return the current verifier for a search. Raises `ConcurrentChange` during a move's switch."""
        state = self._store.get_state()
        return self.get_active_bundle(state.active_bundle).get_search_verifier(state.revision)

    def get_general_verifier(self) -> Verifier:
        """Return the current verifier for faces that need not be enrolled."""
        for _ in range(MAX_RETRY_COUNT):
            state = self._store.get_state()
            try:
                return self.get_active_bundle(state.active_bundle).get_general_verifier(state.revision)
            except ConcurrentChange:
                continue
        raise create_retry_limit_error()

    def save_adaptation(self) -> None:
        """Store the adaptation that is in memory, if there is one."""
        active = self._active
        if active:
            active.save_adaptation()

    def evict_refitted_bundle(self) -> None:
        """Remove a refitted bundle from memory, with all that it has fitted to subjects."""
        active = self._active
        if active and len(active.loaded.lineage) > 1:
            self._active = None


def convert_outdated_probe(verifier: Verifier, source: PhotoOrProbe) -> PhotoOrProbe:
    """Return `source`, extracted again if it is a probe of another bundle than that of `verifier`.

    That happens if the gallery moved after the probe was made. A probe without pixels then raises `WrongBundle`.
    """
    if not isinstance(source, Probe) or source.fingerprint == verifier.bundle.fingerprint:
        return source
    if isinstance(source, RemoteProbe):
        raise WrongBundle("the gallery has just moved to another bundle; fetch it and send new features")
    if source.retake_reasons or not source.face:
        return verifier.extractor.create_probe(None, None, source.retake_reasons)
    return verifier.extractor.convert_probe(source)
