"""Store and load the gallery's copies of bundles. They are in its database, where every server finds them."""

import io
import os
import zipfile
from dataclasses import dataclass
from functools import cached_property

from faceroute.bundle.files import read_bundle, read_bundle_directory, resolve_bundle_directory
from faceroute.bundle.model import Bundle
from faceroute.errors import MoveRefused, StorageUnavailable
from faceroute.pipeline.extractor import Extractor
from faceroute.storage.database import Database
from faceroute.storage.repository import Repository
from faceroute.storage.repository.gallery import BundleRow, GalleryState

# The keys under which `refresh` describes a refitted bundle in its provenance. They are part of the bundle format.
REFIT_KEY = "refresh"
GALLERY_ID_KEY = "gallery"
BASE_KEY = "base"
SUBJECT_COUNT_KEY = "people"
REVISION_KEY = "through"
ADAPTS_KEY = "follows"
GAINS_KEY = "gains"


@dataclass(frozen=True)
class PackedBundle:
    """A bundle with the ZIP archive of its directory."""

    name: str
    bundle: Bundle
    archive: bytes


@dataclass(frozen=True)
class LoadedBundle:
    """A stored bundle, read from the database. Its models are loaded on first use."""

    #: The fingerprint under which it is stored.
    fingerprint: str
    #: The bundle, followed by its base if it was refitted. An erasure can replace a refitted bundle by its base at any
    #: time, so subjects get a template for each.
    lineage: list[Bundle]

    @property
    def bundle(self) -> Bundle:
        return self.lineage[0]

    @cached_property
    def extractor(self) -> Extractor:
        return Extractor.from_bundle(self.bundle)


def pack_bundle(name_or_path: str | os.PathLike[str]) -> PackedBundle:
    """Read a shipped bundle or a bundle's directory. Raises `InvalidBundle` or `ModelUnavailable`."""
    bundle = read_bundle(name_or_path)
    Extractor.from_bundle(bundle)  # A gallery must not depend on a bundle whose models are missing.
    directory = resolve_bundle_directory(name_or_path)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", strict_timestamps=False) as archive:
        for path in sorted(directory.rglob("*")):
            archive.write(path, path.relative_to(directory))
    return PackedBundle(directory.resolve().name, bundle, buffer.getvalue())


def store_bundle(repository: Repository, gallery_id: str, packed: PackedBundle) -> None:
    """Store `packed`. Raises `MoveRefused` if it was refitted to a subject of `gallery_id` who has been erased."""
    fingerprint = packed.bundle.fingerprint
    stored_bundles = repository.get_bundles()
    if fingerprint in stored_bundles:
        # The stored archive may be corrupt, and this one has just been read.
        repository.set_bundle_archive(fingerprint, packed.archive)
        return
    row = BundleRow(fingerprint, packed.name)
    refit = packed.bundle.provenance.get(REFIT_KEY, {})
    if refit.get(GALLERY_ID_KEY) == gallery_id:
        base = stored_bundles.get(refit[BASE_KEY])
        # A bundle that adapts to the gallery holds no data of any subject, and so has no revision.
        revision = refit.get(REVISION_KEY)
        deletions = repository.list_deletions(revision) if revision else []
        if not base or any(deletion.row_id <= revision for deletion in deletions):
            raise MoveRefused(
                f"since bundle {fingerprint} was refreshed, one of its subjects was erased or its base bundle was "
                "deleted; refresh again"
            )
        row = BundleRow(fingerprint, base.name, base.fingerprint, revision)
    repository.insert_bundle(row, packed.archive)


def assign_bundle_roles(repository: Repository, active: str, previous: str | None, target: str | None) -> None:
    """Set the `active`, `previous` and `target` bundles, and delete every other that is not the base of one."""
    repository.set_bundle_roles(active, None if previous == active else previous, None if target == active else target)
    stored_bundles = repository.get_bundles()
    used_fingerprints = {active, previous, target}
    used_fingerprints |= {row.base for row in stored_bundles.values() if row.fingerprint in used_fingerprints}
    for fingerprint in stored_bundles:
        if fingerprint not in used_fingerprints:
            repository.delete_bundle(fingerprint)


def delete_fitted_bundles(repository: Repository, state: GalleryState, row_id: int) -> bool:
    """Replace each bundle that may be fitted to the subject `row_id` by its base, and return whether there was one."""
    bases = {
        row.fingerprint: row.base
        for row in repository.get_bundles().values()
        if row.base and (row.fitted_revision or 0) >= row_id
    }
    if bases:
        assign_bundle_roles(
            repository,
            active=bases.get(state.active_bundle, state.active_bundle),
            previous=state.previous_bundle and bases.get(state.previous_bundle, state.previous_bundle),
            target=None if state.target_bundle in bases else state.target_bundle,
        )
    return bool(bases)


def load_bundle(database: Database, fingerprint: str) -> LoadedBundle:
    """Read the stored bundle `fingerprint`. Raises `StorageUnavailable` if it was deleted or is corrupt."""
    with database.connect() as repository:
        row = repository.get_bundles().get(fingerprint)
        content = repository.find_bundle_archive(fingerprint)
    if row is None or content is None:
        raise StorageUnavailable("the gallery has just moved to another bundle; try again")
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            archive.filename = "the stored copy"  # Error messages quote this name.
            bundle = read_bundle_directory(zipfile.Path(archive))
    except Exception as error:  # A corrupt archive raises errors of many types.
        raise StorageUnavailable(
            f"the gallery's bundle cannot be unpacked ({error}); `faceroute move BUNDLE` stores it again"
        ) from error
    bases = load_bundle(database, row.base).lineage if row.base else []
    return LoadedBundle(fingerprint, [bundle, *bases])


def read_active_bundle(database: Database) -> Bundle | None:
    """Return the gallery's bundle, or None if `database` has no gallery. It needs no master key."""
    with database.connect() as repository:
        state = repository.find_state()
    if state is None:
        return None
    # The projections of a bundle that adapts to the gallery are encrypted, so its base is used instead.
    lineage = load_bundle(database, state.active_bundle).lineage
    return next((bundle for bundle in lineage if not bundle.adapts_to_gallery), None)
