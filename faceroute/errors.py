"""The errors that faceroute raises."""


class Error(Exception):
    """Base of every faceroute error. `code` is stable and appears in HTTP responses."""

    code = "error"


class UnreadablePhoto(Error):
    """A photo or a video cannot be opened or decoded."""

    code = "unreadable_photo"


class PhotoTooLarge(Error):
    """A photo or a video exceeds a limit on bytes, pixels or frames."""

    code = "photo_too_large"


class NoUsableFace(Error):
    """The call needs a face that passes the quality gate, and no photo has one."""

    code = "no_usable_face"


class ModelUnavailable(Error):
    """A model file is missing, cannot be downloaded, or does not have the expected hash."""

    code = "model_unavailable"


class InvalidBundle(Error):
    """A bundle is missing, corrupt, of a newer format, or cannot be written to its destination."""

    code = "invalid_bundle"


class WrongBundle(Error):
    """A template or probe was passed to a verifier whose bundle did not make it."""

    code = "wrong_bundle"


class InvalidConfig(Error):
    """A config, an option or a component name is invalid."""

    code = "invalid_config"


class InvalidDataset(Error):
    """A dataset, a list or a score file cannot be read, or has too little data for the call."""

    code = "invalid_dataset"


class UnknownRoute(Error):
    """The bundle has no route of the requested name."""

    code = "unknown_route"


class UnsupportedRate(Error):
    """The bundle was calibrated on too few subjects to support the requested false-match rate."""

    code = "unsupported_rate"


class UnknownDecision(Error):
    """The ledger has no decision with the given id."""

    code = "unknown_decision"


class StorageUnavailable(Error):
    """The database or the home directory cannot be read or written."""

    code = "storage_unavailable"


class DamagedSubject(StorageUnavailable):
    """One subject's stored record cannot be decrypted. The other subjects are intact."""

    code = "damaged_subject"


class InvalidTemplate(Error):
    """The bytes are not a template, are corrupt, or have a newer format."""

    code = "invalid_template"


class MasterKeyError(Error):
    """The master key is missing, or is not the one that the gallery was made with."""

    code = "master_key"


class NoGallery(Error):
    """The database holds no gallery."""

    code = "no_gallery"


class InvalidSubject(Error):
    """A subject's id, name or fields are invalid."""

    code = "invalid_subject"


class UnknownSubject(Error):
    """No subject is enrolled under the given id."""

    code = "unknown_subject"


class SubjectSuspended(Error):
    """The subject is suspended."""

    code = "subject_suspended"


class DifferentPerson(Error):
    """An enrolment photo does not show the subject."""

    code = "different_person"


class TooManyPhotos(Error):
    """The subject already has the maximum number of photos."""

    code = "too_many_photos"


class TooManyAttempts(Error):
    """A subject or an API key is locked. `retry_after` is the number of seconds until the failures expire."""

    code = "too_many_attempts"

    def __init__(self, message: str, retry_after: int = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class InvalidKey(Error):
    """An API key cannot be made with this name or role."""

    code = "invalid_key"


class UnknownKey(Error):
    """There is no API key of the given name."""

    code = "unknown_key"


class MoveRefused(Error):
    """The gallery could not migrate to another bundle, and stays on its current one."""

    code = "move_refused"


class InvalidBackup(Error):
    """A backup cannot be read or written, is corrupt, or would overwrite data."""

    code = "invalid_backup"


class InvalidPolicy(Error):
    """A fusion policy cannot be read, or does not fit the modalities that it was given."""

    code = "invalid_policy"


class InvalidFeatures(Error):
    """An edge device sent values that the bundle's descriptors and measures could not have produced."""

    code = "invalid_features"


class FeaturesNeeded(Error):
    """An edge device has not sent the features that the next route needs.

    `feature_indices` are positions in the edge bundle's list of features. `inconclusive` is true if a route has
    already scored the probe, in which case the request leaks information about that score.
    """

    code = "features_needed"

    def __init__(self, feature_indices: list[int], inconclusive: bool = False) -> None:
        super().__init__(f"the decision needs the features {feature_indices}")
        self.feature_indices = feature_indices
        self.inconclusive = inconclusive


class LivenessRequired(Error):
    """The server or the key requires a liveness check that this request does not allow for."""

    code = "liveness_required"


class InvalidChallenge(Error):
    """The challenge is expired, used or unknown, or the response is not a clip."""

    code = "invalid_challenge"


class NoFrames(Error):
    """A camera or a video file cannot be read."""

    code = "no_frames"


class CameraDown(NoFrames):
    """The connection to a camera was lost, and may be restored."""

    code = "camera_down"
