"""API keys. Only their hashes are stored."""

import hmac
import logging
import os
import re
import secrets
import time
from typing import cast, get_args

from faceroute.errors import InvalidKey, UnknownKey
from faceroute.gallery.records import Caller, RequiredLiveness, Role
from faceroute.gallery.store import Store
from faceroute.gallery.verification import SEARCH_COUNTER_NAME
from faceroute.runtime.files import get_home_directory
from faceroute.storage.encryption import hash_secret
from faceroute.storage.repository import Repository
from faceroute.storage.repository.access import ApiKeyRow

#: The environment variable that can hold an admin key. It is also that key's name.
KEY_VARIABLE = "FACEROUTE_API_KEY"
#: The file in which release 0.1 stored the hash of its admin key. It is also that key's name once it is imported. As
#: in that release, the key is disabled while `KEY_VARIABLE` is set.
KEY_FILE_NAME = "api-key.sha256"
NAME_PATTERN = re.compile(r"\w[\w .@+-]{0,63}(?<! )")
HASH_PATTERN = re.compile("[0-9a-f]{64}")
#: It keeps a secret from starting with "-", which a command would parse as an option.
SECRET_PREFIX = "fr_"

logger = logging.getLogger("faceroute")


class Keys:
    """The API keys of a gallery."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._key_file_path = get_home_directory() / KEY_FILE_NAME

    def create(self, name: str, role: Role, scores: bool = False, liveness: RequiredLiveness | None = None) -> str:
        """Create the key `name` with `role`, and return its secret, which cannot be read again.

        With `scores`, a "verify" key sees scores. With `liveness`, every probe that it sends must pass that check.
        Raises `InvalidKey` if `name` is invalid or taken, or if the options contradict `role`.
        """
        _validate_key(name, role, scores, liveness)
        with self._store.begin_change() as (repository, _):
            if name in (KEY_VARIABLE, KEY_FILE_NAME) or _find_key(repository, name):
                raise InvalidKey(f"the name {name!r} is taken; choose another, or revoke that key")
            return _generate_key(repository, name, role, scores, liveness)

    def create_initial_admin_key(self) -> str | None:
        """Create a key named "admin" and return its secret, or return None if that name or an admin key exists."""
        with self._store.begin_change() as (repository, _):
            has_admin_key = any("admin" in (row.role, row.name) for row in repository.list_api_keys())
            if has_admin_key or _get_configured_secret():
                return None
            return _generate_key(repository, "admin", "admin", True, None)

    def import_key_file(self) -> None:
        """Store the admin key of release 0.1, if its file exists and the key is neither stored nor revoked."""
        if not os.path.exists(self._key_file_path):
            return
        try:
            secret_hash = self._key_file_path.read_text(errors="replace").strip()
        except OSError as error:
            logger.warning("%s cannot be read (%s), so its key is not imported.", self._key_file_path, error.strerror)
            return
        if not HASH_PATTERN.fullmatch(secret_hash):
            return
        with self._store.database.begin_transaction() as repository:
            repository.get_state(lock=True)
            is_stored = _find_key(repository, KEY_FILE_NAME) or repository.find_api_key(secret_hash)
            if not is_stored and secret_hash not in repository.list_revoked_hashes():
                _insert_key(repository, ApiKeyRow(KEY_FILE_NAME, secret_hash, "admin", True, time.time(), None))

    def revoke(self, name: str) -> None:
        """Revoke the key `name` permanently. Raises `UnknownKey`, or `InvalidKey` for the key in the environment."""
        if name == KEY_VARIABLE:
            raise InvalidKey(f"to revoke this key, unset {KEY_VARIABLE} and start the service again")
        with self._store.begin_change() as (repository, _):
            row = _find_key(repository, name)
            if row is None:
                raise _create_unknown_key_error(name)
            revoke_key(repository, row)
            repository.insert_event("key_revoked", None, detail=f"the key {name}")
            if name == KEY_FILE_NAME:  # Another database would import it again.
                self._key_file_path.unlink(missing_ok=True)

    def clear_attempts(self, name: str, caller_name: str | None = None) -> None:
        """Clear the failed attempts of the key `name`, on behalf of the key `caller_name`. Raises `UnknownKey`."""
        is_known = any(caller.name == name for caller in self.list())
        with self._store.database.begin_transaction() as repository:
            had_failures = NAME_PATTERN.fullmatch(name) and _delete_failure_counters(repository, name)
            if not (had_failures or is_known):
                raise _create_unknown_key_error(name)
            repository.insert_event("unlocked", caller_name, detail=f"the key {name}")

    def authenticate(self, secret: str) -> Caller | None:
        """Return the `Caller` who holds `secret`, or None if it is not a valid key."""
        secret_hash = hash_secret(secret)
        configured_secret = _get_configured_secret()
        if configured_secret and hmac.compare_digest(secret_hash, hash_secret(configured_secret)):
            return Caller(KEY_VARIABLE, "admin", True)
        with self._store.database.connect() as repository:
            row = repository.find_api_key(secret_hash)
        if row is None or (configured_secret and row.name == KEY_FILE_NAME):
            return None
        return _to_caller(row)

    def list(self) -> list[Caller]:
        """Return a `Caller` for each valid key: the one in `FACEROUTE_API_KEY`, then the stored ones by age."""
        with self._store.database.connect() as repository:
            callers = [_to_caller(row) for row in repository.list_api_keys()]
        if not _get_configured_secret():
            return callers
        return [Caller(KEY_VARIABLE, "admin", True), *(caller for caller in callers if caller.name != KEY_FILE_NAME)]


def revoke_key(repository: Repository, row: ApiKeyRow) -> None:
    """Revoke the key in `row` and delete its failure counts, in the caller's transaction."""
    repository.revoke_api_key(row)
    _delete_failure_counters(repository, row.name)


def _get_configured_secret() -> str:
    return os.environ.get(KEY_VARIABLE, "").strip()


def _to_caller(row: ApiKeyRow) -> Caller:
    return Caller(row.name, cast(Role, row.role), row.scores, row.created, cast(RequiredLiveness | None, row.liveness))


def _find_key(repository: Repository, name: str) -> ApiKeyRow | None:
    return next((row for row in repository.list_api_keys() if row.name == name), None)


def _delete_failure_counters(repository: Repository, name: str) -> bool:
    return repository.delete_failure_counters([name, SEARCH_COUNTER_NAME.format(key_name=name)])


def _create_unknown_key_error(name: str) -> UnknownKey:
    return UnknownKey(f"there is no key named {name[:64]!r}")


def _validate_key(name: str, role: Role, scores: bool, liveness: RequiredLiveness | None) -> None:
    if not NAME_PATTERN.fullmatch(name):
        raise InvalidKey(
            "name must have up to 64 letters, digits, spaces and . @ + - _, and start with a letter, a digit or _, "
            f"got {name[:80]!r}"
        )
    if role not in get_args(Role):
        raise InvalidKey(f"role must be {' or '.join(get_args(Role))}, got {role!r}")
    if role == "edge" and scores:
        raise InvalidKey("an edge key cannot see scores, since scores of crafted features would reveal a template")
    if liveness not in (None, *get_args(RequiredLiveness)) or (role == "edge" and liveness == "challenge"):
        raise InvalidKey(f"liveness must be passive or, unless the role is edge, challenge; got {liveness!r}")


def _generate_key(
    repository: Repository, name: str, role: Role, scores: bool, liveness: RequiredLiveness | None
) -> str:
    secret = SECRET_PREFIX + secrets.token_urlsafe(32)
    row = ApiKeyRow(name, hash_secret(secret), role, bool(scores) or role == "admin", time.time(), liveness)
    _insert_key(repository, row)
    return secret


def _insert_key(repository: Repository, row: ApiKeyRow) -> None:
    repository.insert_api_key(row)
    repository.insert_event("key_created", None, detail=f"the key {row.name}, with the role {row.role}")
