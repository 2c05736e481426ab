"""Upgrade the templates of releases before 0.5. That needs the master key and the models, so no migration can do it.

Releases before 0.4 did not measure recognisability, so their templates are computed again from the crops. Releases
before 0.5 stored no probe, so one is added. The database migration marks every bundle that may have such templates,
and the upgrade runs when a marked bundle is active: on opening the gallery, after a move, and after a restore.
"""

import logging
import math
from contextlib import suppress

from faceroute.errors import DamagedSubject, Error, InvalidTemplate
from faceroute.gallery.bundle_migration import rebuild_templates
from faceroute.gallery.bundles import LoadedBundle, load_bundle
from faceroute.gallery.crops import decode_crop_probe
from faceroute.gallery.store import ConcurrentChange, Store
from faceroute.gallery.templates import serialize_probe
from faceroute.storage.encryption import PROBE_LABEL

READ_BATCH_SIZE = 200

logger = logging.getLogger("faceroute")


def upgrade_templates(store: Store) -> None:
    """Upgrade the templates of the active bundle, if it is marked. An interrupted upgrade continues on the next call.

    A failure, such as a missing model, is logged and not raised, since it must not prevent an erasure or a move. Until
    the upgrade succeeds, a template without recognisability is scored under the riskiest assumption.
    """
    try:
        with store.database.connect() as repository:
            fingerprint = repository.get_state().active_bundle
            bundle_row = repository.get_bundles().get(fingerprint)
        if bundle_row and bundle_row.needs_upgrade:
            _upgrade_bundle(store, load_bundle(store.database, fingerprint))
    except ConcurrentChange:
        pass  # The process that moved the gallery upgrades the new bundle.
    except Error as error:
        logger.warning(
            "Templates of an earlier release could not be upgraded, and will be at the next start: %s", error
        )


def _upgrade_bundle(store: Store, loaded: LoadedBundle) -> None:
    outdated_row_ids, probeless_row_ids = _find_outdated_subjects(store, loaded)
    if outdated_row_ids or probeless_row_ids:
        subject_count = len(outdated_row_ids) + len(probeless_row_ids)
        logger.warning("Upgrading the templates of %d subjects from an earlier release.", subject_count)
    # A rebuild from corrupt crops would delete a template that still works.
    rebuild_templates(store, loaded, [row_id for row_id in outdated_row_ids if _has_intact_crops(store, row_id)])
    for row_id in probeless_row_ids:
        with suppress(DamagedSubject):
            _add_probe(store, loaded, row_id)
    with store.database.begin_transaction() as repository:
        if repository.get_state(lock=True).active_bundle == loaded.fingerprint:
            repository.mark_bundle_upgraded(loaded.fingerprint)


def _find_outdated_subjects(store: Store, loaded: LoadedBundle) -> tuple[list[int], list[int]]:
    """Return the row ids of the subjects whose templates lack recognisability, and of the others who lack a probe."""
    with store.database.connect() as repository:
        row_ids = repository.list_row_ids()
    outdated_row_ids = []
    probeless_row_ids = []
    for start in range(0, len(row_ids), READ_BATCH_SIZE):
        with store.database.connect() as repository:
            rows = repository.list_subjects(row_ids[start : start + READ_BATCH_SIZE], "template_and_probe")
        for record in store.decrypt_subjects(rows):
            with suppress(DamagedSubject, InvalidTemplate):
                template = record.decrypt_template(loaded.bundle)
                if template and math.isnan(template.recognisability):
                    outdated_row_ids.append(record.row.row_id)
                elif template and record.row.encrypted_probe is None:
                    probeless_row_ids.append(record.row.row_id)
    return outdated_row_ids, probeless_row_ids


def _has_intact_crops(store: Store, row_id: int) -> bool:
    try:
        _, crops = store.load_crops(row_id)
    except DamagedSubject:
        return False
    return bool(crops)


def _add_probe(store: Store, loaded: LoadedBundle, row_id: int) -> None:
    """Store the probe of the last crop of the subject `row_id`, if it is usable."""
    record, crops = store.load_crops(row_id)
    if not (record and crops):
        return
    probe = decode_crop_probe(loaded.extractor, crops[-1])
    if probe.retake_reasons:
        return
    label = PROBE_LABEL.format(fingerprint=loaded.fingerprint)
    encrypted_probe = record.cipher.encrypt(label, serialize_probe(loaded.bundle, probe))
    with store.database.begin_transaction(durable=False) as repository:
        repository.set_missing_probe(row_id, loaded.fingerprint, encrypted_probe)
