"""Read what a gallery has stored, and report what is corrupt. Every encrypted value has an authentication tag."""

from collections.abc import Sequence

from faceroute.errors import DamagedSubject, Error
from faceroute.gallery.bundles import load_bundle
from faceroute.gallery.records import Corruption, OnProgress
from faceroute.gallery.store import Store
from faceroute.storage.encryption import CROP_LABEL, INDEX_VECTOR_LABEL, PROBE_LABEL, TEMPLATE_LABEL, Cipher
from faceroute.storage.repository import Repository
from faceroute.storage.repository.subjects import SubjectRow, TemplateRow

CHECK_BATCH_SIZE = 50
#: The value of `Corruption.part` for the only item that can be repaired.
TEMPLATE_PART = "a template"


def check_gallery(store: Store, progress: OnProgress | None = None) -> list[Corruption]:
    """Return the corrupt items in the database's file, in the stored bundles and in all subjects."""
    parts = [f"the database's file ({message})" for message in store.database.check_integrity()]
    with store.database.connect() as repository:
        state = repository.get_state()
        fingerprints = [state.active_bundle, state.previous_bundle, state.target_bundle, *repository.get_bundles()]
        row_ids = repository.list_row_ids()
    for fingerprint in dict.fromkeys(fingerprints):
        if fingerprint and not _is_bundle_intact(store, fingerprint):
            parts.append(f"the stored bundle {fingerprint}")
    return [Corruption(None, None, part, False) for part in parts] + check_subjects(store, row_ids, progress)


def check_subjects(store: Store, row_ids: Sequence[int], progress: OnProgress | None = None) -> list[Corruption]:
    """Return the first corrupt item of each of the subjects `row_ids` who has one."""
    corruptions = []
    for start in range(0, len(row_ids), CHECK_BATCH_SIZE):
        batch = row_ids[start : start + CHECK_BATCH_SIZE]
        with store.database.begin_snapshot() as repository:
            for row in repository.list_subjects(batch):
                part = _find_corrupt_part(store, repository, row)
                if part:
                    corruptions.append(Corruption(store.get_display_id(row), row.row_id, part, part == TEMPLATE_PART))
        if progress:
            progress(start + len(batch), len(row_ids))
    return corruptions


def _is_bundle_intact(store: Store, fingerprint: str) -> bool:
    try:
        return load_bundle(store.database, fingerprint).bundle.fingerprint == fingerprint
    except Error:
        return False


def _find_corrupt_part(store: Store, repository: Repository, row: SubjectRow) -> str | None:
    try:
        record = store.decrypt_subject(row)
    except DamagedSubject:
        return "the key"
    try:
        record.decrypt_id()
        record.decrypt_details()
    except DamagedSubject:
        return "the id or the name"
    crops = repository.list_crops(row.row_id)
    if len(crops) != row.photo_count or not all(_is_authentic(record.cipher, CROP_LABEL, crop) for crop in crops):
        return "a photo"
    templates = repository.list_templates(row.row_id)
    has_active_template = any(template.bundle == row.active_bundle for template in templates)
    if not has_active_template or not all(_is_template_intact(record.cipher, template) for template in templates):
        return TEMPLATE_PART
    return None


def _is_template_intact(cipher: Cipher, row: TemplateRow) -> bool:
    ciphertexts = {
        TEMPLATE_LABEL: row.encrypted_template,
        INDEX_VECTOR_LABEL: row.encrypted_index_vector,
        PROBE_LABEL: row.encrypted_probe,
    }
    return all(
        _is_authentic(cipher, label.format(fingerprint=row.bundle), ciphertext)
        for label, ciphertext in ciphertexts.items()
        if ciphertext
    )


def _is_authentic(cipher: Cipher, label: str, ciphertext: bytes) -> bool:
    try:
        cipher.decrypt(label, ciphertext)
    except DamagedSubject:
        return False
    return True
