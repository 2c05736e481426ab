"""AES-GCM under a key for each subject, which is encrypted under a master key that the database never holds."""

import glob
import hashlib
import hmac
import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

import platformdirs
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from faceroute.errors import DamagedSubject, MasterKeyError
from faceroute.runtime.files import get_home_directory, stage_atomic_write
from faceroute.storage.repository.gallery import GalleryState
from faceroute.storage.repository.subjects import SubjectRow

# These labels are part of the stored format. Changing a value makes existing galleries undecryptable.
# Key derivation from the master secret:
KEY_CHECK_LABEL = b"check"
ID_DIGEST_KEY_LABEL = b"naming"
ENCRYPTION_KEY_LABEL = b"sealing"
# Associated data under a subject's key:
SUBJECT_ID_LABEL = "id"
DETAILS_LABEL = "details"
CROP_LABEL = "crop"
TEMPLATE_LABEL = "template {fingerprint}"
INDEX_VECTOR_LABEL = "sketch {fingerprint}"
PROBE_LABEL = "probe {fingerprint}"
# Associated data under the master key:
SUBJECT_KEY_LABEL = "{id_digest_hex}"
ADAPTATION_LABEL = "site"
INDEX_BLOCK_LABEL = "index {fingerprint} {block_id} {revision}"
ID_HASH_KEY_LABEL = "id hash key"

KEY_FILE_NAME = "master.key"
MIN_SECRET_LENGTH = 32
KEY_BYTES = 32
NONCE_BYTES = 12
#: SQLite can leave stale copies of a row's first bytes when it rebalances a tree. Bytes past the first page are in an
#: overflow page, which is never moved and is zeroed when it is freed. This prefix puts a ciphertext there.
KEY_PADDING = bytes(4096)
MISSING_KEY_ADVICE = "put the gallery's key there or in FACEROUTE_MASTER_KEY. No other key can open the gallery"


class Cipher:
    """AES-GCM under one key. The label is associated data, so a ciphertext can be decrypted only under its own."""

    def __init__(self, key: bytes) -> None:
        self._aes = AESGCM(key)

    def encrypt(self, label: str, plaintext: bytes) -> bytes:
        """Return a random nonce, followed by the ciphertext of `plaintext` under `label`."""
        nonce = os.urandom(NONCE_BYTES)
        return nonce + self._aes.encrypt(nonce, plaintext, label.encode())

    def decrypt(self, label: str, ciphertext: bytes) -> bytes:
        """Return the plaintext. Raises `DamagedSubject` if `ciphertext` is corrupt, or has another key or `label`."""
        try:
            return self._aes.decrypt(ciphertext[:NONCE_BYTES], ciphertext[NONCE_BYTES:], label.encode())
        except (InvalidTag, ValueError, TypeError) as error:
            raise DamagedSubject("this subject's record is damaged; run `faceroute check`") from error


class MasterKey:
    """The keys that are derived from one master secret."""

    def __init__(self, secret: str) -> None:
        secret_bytes = os.fsencode(secret)
        #: The database stores this value, to recognise the secret.
        self.check = hmac.digest(secret_bytes, KEY_CHECK_LABEL, "sha256")
        self.cipher = Cipher(hmac.digest(secret_bytes, ENCRYPTION_KEY_LABEL, "sha256"))
        self._id_digest_key = hmac.digest(secret_bytes, ID_DIGEST_KEY_LABEL, "sha256")

    def compute_id_digest(self, subject_id: str) -> bytes:
        """Return the keyed hash by which the row of `subject_id` is found without revealing the id."""
        return hmac.digest(self._id_digest_key, subject_id.encode(), "sha256")

    def encrypt_subject_key(self, id_digest: bytes, subject_key: bytes) -> bytes:
        """Return the stored form of `subject_key`, which is bound to the subject's `id_digest`."""
        return KEY_PADDING + self.cipher.encrypt(SUBJECT_KEY_LABEL.format(id_digest_hex=id_digest.hex()), subject_key)

    def decrypt_subject_key(self, id_digest: bytes, encrypted_key: bytes) -> bytes:
        """Invert `encrypt_subject_key`. Raises `DamagedSubject` if it is corrupt or under another master key."""
        label = SUBJECT_KEY_LABEL.format(id_digest_hex=id_digest.hex())
        return self.cipher.decrypt(label, encrypted_key[len(KEY_PADDING) :])


class KeyRing:
    """The newest master key and the earlier ones that are available. During a rotation, a gallery is under two."""

    def __init__(self, may_create: bool = False) -> None:
        """Read the keys. With `may_create`, a missing default key file is created. Raises `MasterKeyError`."""
        self._keys: dict[bytes, MasterKey] = {}
        self.reload_keys(may_create)

    def reload_keys(self, may_create: bool = False) -> None:
        """Read the keys again, since another process may have rotated them. Keys that were read before are kept."""
        secret, self._source = _read_secret(may_create)
        earlier_secrets = [os.environ.get("FACEROUTE_OLD_MASTER_KEY", "").strip()]
        if isinstance(self._source, Path):
            for path in _list_other_key_paths(self._source):
                with suppress(OSError, UnicodeError):
                    earlier_secrets.append(path.read_text(encoding="utf-8-sig").strip())
        self.newest = MasterKey(secret)
        earlier_keys = [MasterKey(earlier_secret) for earlier_secret in earlier_secrets if earlier_secret]
        self._keys = self._keys | {key.check: key for key in [*earlier_keys, self.newest]}

    def get_active_keys(self, state: GalleryState | SubjectRow) -> list[MasterKey]:
        """Return the one or two keys that a gallery in `state` is under. New data is encrypted under the first.

        Raises `MasterKeyError` if one is not available.
        """
        checks = [check for check in (state.next_key_check, state.key_check) if check]
        if not self._keys.keys() >= set(checks):
            self.reload_keys()
            if not self._keys.keys() >= set(checks):
                message = f"the master key in {self._source} is not the one that this gallery was made with"
                if state.next_key_check:
                    message += "; a rotation is unfinished, so give both the new key and FACEROUTE_OLD_MASTER_KEY"
                raise MasterKeyError(message)
        return [self._keys[check] for check in checks]

    def get_key(self, check: bytes) -> MasterKey:
        """Return the master key with the check value `check`. Raises `MasterKeyError` if it is not available."""
        if check not in self._keys:
            self.reload_keys()
        if check not in self._keys:
            raise MasterKeyError(f"the master key {check.hex()[:8]} is neither in {self._source} nor an earlier key")
        return self._keys[check]

    def decrypt_subject_key(self, row: SubjectRow) -> bytes:
        """Return the key of the subject in `row`. Raises `DamagedSubject` if it is missing or corrupt."""
        encrypted_key = row.encrypted_key or b""
        *next_keys, current_key = self.get_active_keys(row)
        for key in next_keys:
            with suppress(DamagedSubject):
                return key.decrypt_subject_key(row.id_digest, encrypted_key)
        return current_key.decrypt_subject_key(row.id_digest, encrypted_key)

    def generate_key(self) -> None:
        """Write a new secret to the key file. The old one is kept beside it, since earlier backups need it.

        Raises `MasterKeyError` if the key comes from the environment, or if the file cannot be written.
        """
        if not isinstance(self._source, Path):
            raise MasterKeyError(
                "to change a key that is given in FACEROUTE_MASTER_KEY, put the new one there and the old one in "
                "FACEROUTE_OLD_MASTER_KEY, restart every server with both, and then run this command with both"
            )
        retired_path = self._source.with_name(f"{self._source.name}.old-{self.newest.check.hex()[:8]}")
        try:
            _write_secret(retired_path, _read_secret()[0])
            _write_secret(self._source, secrets.token_urlsafe(KEY_BYTES))
        except OSError as error:
            raise MasterKeyError(f"a new key cannot be written to {self._source}: {error.strerror}") from error
        self.reload_keys()


def hash_secret(secret: str) -> str:
    """Return the hexadecimal SHA-256 under which a challenge or an API key is stored."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def _read_secret(may_create: bool = False) -> tuple[str, str | Path]:
    """Return the master secret, and the variable or the file that it comes from.

    The sources are, in order, `FACEROUTE_MASTER_KEY`, the file `FACEROUTE_MASTER_KEY_FILE` and the default key file.
    """
    source: str | Path = "FACEROUTE_MASTER_KEY"
    secret = os.environ.get("FACEROUTE_MASTER_KEY", "").strip()
    if not secret:
        configured_path = os.environ.get("FACEROUTE_MASTER_KEY_FILE")
        source = Path(configured_path).expanduser() if configured_path else _get_default_key_path()
        if may_create and not configured_path and not os.path.lexists(source):
            _create_key_file(source)
        try:
            secret = source.read_text(encoding="utf-8-sig").strip()
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", "not UTF-8")
            raise MasterKeyError(
                f"the master key cannot be read from {source} ({cause}); {MISSING_KEY_ADVICE}"
            ) from error
    if len(secret) < MIN_SECRET_LENGTH:
        problem = f"too short (it needs {MIN_SECRET_LENGTH} characters)" if secret else "empty"
        advice = "generate one with `openssl rand -base64 32`" if may_create else MISSING_KEY_ADVICE
        raise MasterKeyError(f"the master key in {source} is {problem}; {advice}")
    return secret, source


def _create_key_file(path: Path) -> None:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _write_secret(path, secrets.token_urlsafe(KEY_BYTES), replace=False)
    except OSError as error:
        raise MasterKeyError(
            f"a new master key cannot be written to {path} ({error.strerror}); set FACEROUTE_MASTER_KEY or "
            "FACEROUTE_MASTER_KEY_FILE"
        ) from error


def _list_default_key_directories() -> list[Path]:
    """Return the directories in which the default key file is looked for, in order. A new key goes into the last."""
    home_directory = get_home_directory()
    if os.environ.get("FACEROUTE_HOME"):
        return [home_directory]
    config_directory = platformdirs.user_config_path("faceroute")
    if config_directory.resolve() == home_directory.resolve():  # As on macOS and Windows.
        config_directory = config_directory.with_name("faceroute-keys")
    # Releases before 0.7 created the key in the home directory.
    return [home_directory, config_directory]


def _get_default_key_path() -> Path:
    key_paths = [directory / KEY_FILE_NAME for directory in _list_default_key_directories()]
    return next((path for path in key_paths if os.path.lexists(path)), key_paths[-1])


def _list_other_key_paths(key_path: Path) -> list[Path]:
    """Return the files that may contain the key of a backup or of another gallery, given the current `key_path`."""
    is_configured = bool(os.environ.get("FACEROUTE_MASTER_KEY_FILE"))
    directories = [key_path.parent] if is_configured else _list_default_key_directories()
    paths = []
    for directory in directories:
        paths.append(directory / key_path.name)
        paths.extend(map(Path, glob.glob(f"{glob.escape(str(directory / key_path.name))}.old-*")))
    return paths


def _write_secret(path: Path, secret: str, replace: bool = True) -> None:
    with stage_atomic_write(path, replace) as temporary_path:
        temporary_path.touch(0o600)
        temporary_path.write_text(secret + "\n", encoding="utf-8")
        if replace and path.exists():  # The service may run as another user than the one who changes the key.
            shutil.copymode(path, temporary_path)
            with suppress(OSError, AttributeError):
                os.chown(temporary_path, path.stat().st_uid, path.stat().st_gid)
