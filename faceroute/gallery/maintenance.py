"""Operations on the whole gallery: status, health, integrity, bundle migration, refit and key rotation."""

import math
import os
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from faceroute.bundle.files import SHIPPED_BUNDLE_NAMES, check_destination, read_shipped_fingerprint, write_bundle
from faceroute.errors import Error
from faceroute.gallery import bundle_migration, key_rotation
from faceroute.gallery.active_bundle import BundleCache
from faceroute.gallery.adaptation import MIN_SUBJECTS, SAMPLE_SIZE
from faceroute.gallery.bundles import pack_bundle
from faceroute.gallery.erasure import erase_subject
from faceroute.gallery.index import Index
from faceroute.gallery.integrity import check_gallery, check_subjects
from faceroute.gallery.records import Corruption, OnProgress, SiteRate, Status
from faceroute.gallery.search import Searcher
from faceroute.gallery.store import MAX_RETRY_COUNT, ConcurrentChange, Store, create_retry_limit_error
from faceroute.gallery.upgrade import upgrade_templates
from faceroute.runtime.models import has_default_models
from faceroute.storage.ledger import Ledger
from faceroute.storage.repository.gallery import BundleRow

HEALTH_WRITE_INTERVAL_SECONDS = 1


@dataclass
class MaintenanceService:
    """Implements the methods of `Gallery` that concern no single subject."""

    store: Store
    bundles: BundleCache
    ledger: Ledger
    searcher: Searcher
    _last_health_write_time: float = field(default=-math.inf, init=False)

    def get_status(self, query_hub: bool = False) -> Status:
        false_matches = self._summarize_false_matches()
        with self.store.database.connect() as repository:
            sampled_row_ids = [subject.row_id for subject in repository.sample_subjects(SAMPLE_SIZE)]
            is_fallback = bool(repository.get_state().preferred_bundle)
        corruptions = check_subjects(self.store, sampled_row_ids)
        # A request to the hub must not hold a snapshot open.
        can_leave_fallback = is_fallback and has_default_models(query_hub)
        with self.store.database.begin_snapshot() as repository:
            state = repository.get_state()
            active = repository.get_bundles()[state.active_bundle]
            return Status(
                subjects=repository.count_subjects(),
                bundle=state.active_bundle,
                bundle_name=active.name,
                refreshed_from=active.base,
                newer_bundle=state.preferred_bundle if can_leave_fallback else _find_newer_bundle(active),
                on_fallback=is_fallback,
                previous=state.previous_bundle,
                moving_to=state.target_bundle,
                pending=repository.count_pending_subjects(state.target_bundle) if state.target_bundle else 0,
                site=false_matches,
                damaged=corruptions,
                changing_key=bool(state.next_key_check),
            )

    def check_health(self) -> None:
        self.store.database.check_free_space()
        self.ledger.flush()
        if time.monotonic() - self._last_health_write_time > HEALTH_WRITE_INTERVAL_SECONDS:
            with self.store.database.begin_transaction(durable=False) as repository:
                repository.set_health_check_time(time.time())
            self._last_health_write_time = time.monotonic()

    def check_integrity(self, repair: bool, erase_unrecoverable: bool, progress: OnProgress | None) -> list[Corruption]:
        """Return the corrupt items that remain after the requested repairs and erasures."""
        remaining = []
        repairable_row_ids = []
        unrecoverable_row_ids = []
        for corruption in check_gallery(self.store, progress):
            if corruption.number and corruption.repairable and repair:
                repairable_row_ids.append(corruption.number)
            elif corruption.number and not corruption.repairable and erase_unrecoverable:
                unrecoverable_row_ids.append(corruption.number)
            else:
                remaining.append(corruption)
        if repairable_row_ids:
            bundle_migration.rebuild_templates(self.store, self.bundles.get_active_bundle().loaded, repairable_row_ids)
        for row_id in unrecoverable_row_ids:
            erase_subject(self.store, self.searcher.index, row_id, None)
        return remaining

    def rotate_master_key(self, progress: OnProgress | None) -> None:
        key_rotation.rotate_master_key(self.store, progress)
        # The rotation deleted the saved index. A new index finds every block unsaved, and saves it again.
        Index(self.store).synchronize_and_save()

    def migrate_bundle(
        self, bundle: str | os.PathLike[str] | None, leave_behind: bool, progress: OnProgress | None
    ) -> Status:
        """Migrate to `bundle`, or without it complete the pending migration."""
        initial_bundle = self.store.get_state().active_bundle
        if bundle is not None:
            bundle_migration.start_migration(self.store, pack_bundle(bundle))
        bundle_migration.complete_migration(self.store, leave_behind, progress)
        upgrade_templates(self.store)
        # A move to the active bundle repairs its templates.
        if bundle is not None and self.store.get_state().active_bundle == initial_bundle:
            self.check_integrity(repair=True, erase_unrecoverable=False, progress=progress)
        self.searcher.index.synchronize_and_save()
        self.update_stored_adaptation()
        return self.get_status()

    def roll_back_bundle(self, leave_behind: bool, progress: OnProgress | None) -> Status:
        bundle_migration.start_rollback(self.store)
        return self.migrate_bundle(None, leave_behind, progress)

    def refit_bundle(self, output_directory: str | os.PathLike[str] | None, progress: OnProgress | None) -> Status:
        from faceroute.gallery.refit import refit_to_gallery  # It imports `training`, which serving must not.

        if output_directory:
            check_destination(Path(output_directory), replace=False)
        adaptive, standalone = refit_to_gallery(self.searcher, self.bundles.get_active_bundle().loaded, progress)
        if output_directory:
            write_bundle(standalone, Path(output_directory))
        with tempfile.TemporaryDirectory() as temporary_directory:
            bundle_directory = Path(temporary_directory, "refreshed")
            write_bundle(adaptive, bundle_directory)
            bundle_migration.start_migration(self.store, pack_bundle(bundle_directory))
        return self.migrate_bundle(None, leave_behind=False, progress=progress)

    def update_stored_adaptation(self) -> None:
        """Compute the adaptation to the gallery's current subjects, unless it is up to date, and store it."""
        self._summarize_false_matches()
        self.bundles.save_adaptation()

    def save_caches(self) -> None:
        """Store the index and the adaptation that are in memory. A failure is ignored, since both can be recomputed."""
        with suppress(Error):
            self.searcher.index.save_blocks()
            self.bundles.save_adaptation()

    def _summarize_false_matches(self) -> SiteRate | None:
        for _ in range(MAX_RETRY_COUNT):
            with self.store.database.connect() as repository:
                state = repository.get_state()
                if not repository.has_subjects(MIN_SUBJECTS):
                    return None
            with suppress(ConcurrentChange):
                return self.bundles.get_active_bundle(state.active_bundle).summarize_false_matches(state.revision)
        raise create_retry_limit_error()


def _find_newer_bundle(active: BundleRow) -> str | None:
    """Return the name of `active` if it is a copy of a shipped bundle, and this release ships another version."""
    if active.name not in SHIPPED_BUNDLE_NAMES:
        return None
    return None if (active.base or active.fingerprint) == read_shipped_fingerprint(active.name) else active.name
