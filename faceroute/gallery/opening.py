"""Open a gallery: create it if it is new, upgrade what an earlier release stored, and check its bundle and limits."""

import json
import logging
import os
import uuid
from contextlib import ExitStack

from faceroute.bundle.files import SHIPPED_BUNDLE_NAMES, read_bundle
from faceroute.errors import InvalidConfig, NoGallery
from faceroute.gallery.active_bundle import BundleCache
from faceroute.gallery.bundles import pack_bundle, store_bundle
from faceroute.gallery.gallery import Gallery
from faceroute.gallery.records import AttemptLimits
from faceroute.gallery.store import Store
from faceroute.gallery.upgrade import upgrade_templates
from faceroute.monitor import DISAGREEMENT_BUDGET, RECHECK_FRACTION, Monitor
from faceroute.quality.liveness import Liveness, load_liveness_check
from faceroute.storage.database import Database, Location
from faceroute.storage.encryption import KeyRing
from faceroute.storage.ledger import ServiceLedger
from faceroute.storage.repository.gallery import GalleryState
from faceroute.verifier import select_shipped_bundle

#: The keys of the stored JSON of the limits on failed attempts. Each is also a field of `AttemptLimits`.
ATTEMPT_LIMIT_KEYS = ("per_subject", "per_key", "seconds")

logger = logging.getLogger("faceroute")


def open_gallery(
    database: Location = None,
    bundle: str | os.PathLike[str] | None = None,
    *,
    create: bool = True,
    fmr: float | None = None,
    search_rate: float | None = None,
    limits: AttemptLimits | None = None,
    ledger_rows: int | None = None,
    ledger_days: float | None = None,
    recheck_share: float = RECHECK_FRACTION,
    disagreement_budget: float = DISAGREEMENT_BUDGET,
    liveness: Liveness | str | None = None,
) -> Gallery:
    """Open the gallery in `database`, and return it.

    `database` is a URL or the path of an SQLite file; by default it is `FACEROUTE_DATABASE_URL`, or else a file in
    `FACEROUTE_HOME`. If it has no gallery and `create` is set, one is created with a copy of `bundle`, which the
    gallery keeps until `move`. `search_rate` is the default `rate` of `identify`, and by default `fmr`. `limits` are
    stored for all processes. While the gallery is open, ledger rows past the newest `ledger_rows` or older than
    `ledger_days` days are deleted. `fmr`, `recheck_share`, `disagreement_budget` and `liveness` are as in `load`.

    Raises `NoGallery`, `MasterKeyError`, `StorageUnavailable`, or `InvalidConfig` if a gallery with subjects uses
    another bundle than `bundle`.
    """
    with ExitStack() as on_failure:
        ledger = ServiceLedger(database, ledger_rows, ledger_days)
        on_failure.callback(ledger.close)
        monitor = Monitor(ledger, recheck_share, disagreement_budget)
        with ledger.database.connect() as repository:
            state = repository.find_state()
        if state is None:
            if not create:
                raise NoGallery("this database holds no gallery yet; enrol someone, or restore a backup")
            state = _create_gallery(ledger.database, bundle)
        store = Store(ledger.database, KeyRing())
        store.key_ring.get_active_keys(state)  # A wrong master key raises here.
        bundles = BundleCache(store, monitor, fmr, load_liveness_check(liveness))
        gallery = Gallery(store, bundles, monitor, _resolve_limits(store, state, limits), search_rate)
        gallery.keys.import_key_file()
        upgrade_templates(store)
        if bundle is not None and _is_move_needed(store, bundle):
            gallery.move(bundle)
        on_failure.pop_all()
    return gallery


def _create_gallery(database: Database, bundle: str | os.PathLike[str] | None) -> GalleryState:
    """Create a gallery, unless another process has just done so, and return its state."""
    selected_bundle = select_shipped_bundle() if bundle is None else bundle
    is_fallback = bundle is None and selected_bundle != "default"
    packed = pack_bundle(selected_bundle)
    with database.begin_exclusive_transaction() as repository:
        state = repository.find_state()
        if state is None:
            state = GalleryState(
                id=uuid.uuid4().hex,
                key_check=KeyRing(may_create=True).newest.check,
                active_bundle=packed.bundle.fingerprint,
                preferred_bundle="default" if is_fallback else None,
            )
            repository.insert_state(state)
            store_bundle(repository, state.id, packed)
    return state


def _resolve_limits(store: Store, state: GalleryState, limits: AttemptLimits | None) -> AttemptLimits:
    """Return `limits`, or else the stored ones. New limits are stored, so that commands and the service count alike."""
    stored_limits = AttemptLimits(**json.loads(state.attempt_limits or "{}"))
    if limits not in (None, stored_limits):
        with store.begin_change() as (repository, _):
            repository.set_attempt_limits(json.dumps({key: getattr(limits, key) for key in ATTEMPT_LIMIT_KEYS}))
    return limits or stored_limits


def _is_move_needed(store: Store, bundle: str | os.PathLike[str]) -> bool:
    """Return whether the gallery is empty and not on `bundle`.

    Raises `InvalidConfig` if it has subjects and is on neither `bundle` nor another version of that shipped bundle.
    """
    fingerprint = read_bundle(bundle).fingerprint
    with store.database.begin_snapshot() as repository:
        active = repository.get_bundles()[repository.get_state().active_bundle]
        is_empty = not repository.has_subjects(1)
    if fingerprint in (active.fingerprint, active.base):
        return False
    if is_empty:
        logger.warning("The gallery is empty, and moves from the bundle %s to %s.", active.name, bundle)
        return True
    if bundle == active.name and bundle in SHIPPED_BUNDLE_NAMES:
        logger.warning(
            "The gallery stays on its own copy of %s. `faceroute move %s` takes this version's.", bundle, bundle
        )
        return False
    raise InvalidConfig(
        f"the gallery's templates belong to the bundle {active.name} ({active.fingerprint}), not {bundle} "
        f"({fingerprint}); name no bundle, or run `faceroute move {bundle}` first"
    )
