"""Seeded sequences of administrative operations leave a gallery in the state that a simple model predicts."""

import shutil
import tempfile
from copy import deepcopy
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    rule,
    run_state_machine_as_test,
)
from support import get_photo_path, run_cli

import faceroute
from faceroute import errors
from faceroute.gallery.backup import backup, restore

#: The ORL subject and photo number for each id. Two ids show the same face.
PHOTO_BY_ID = {"ada": (5, 1), "ada-duplicate": (5, 3), "bo": (8, 1), "cy": (12, 1)}
IMPORTED_IDS = ("bo", "cy")
PROBE_PHOTO_NUMBER = 2
SECURITY_EVENTS = ("erased", "key_revoked", "master_key_changed")
subject_ids = st.sampled_from(sorted(PHOTO_BY_ID))


@dataclass
class SubjectModel:
    #: The position of the enrolment among all enrolments and erasures.
    sequence_number: int
    is_suspended: bool = False


class GalleryMachine(RuleBasedStateMachine):
    def __init__(self, create_database, import_directory, temporary_directory, monkeypatch):
        super().__init__()
        self.directory = Path(tempfile.mkdtemp(dir=temporary_directory))
        self.import_directory = import_directory
        (self.directory / "master.key").write_text("the first master key of this sequence")
        monkeypatch.setenv("FACEROUTE_MASTER_KEY_FILE", str(self.directory / "master.key"))
        monkeypatch.setenv("FACEROUTE_DATABASE_URL", create_database(self.directory))
        self.gallery = faceroute.open_gallery(bundle="offline", recheck_share=0)
        self.sequence = count()
        self.subjects = {}
        self.last_erasures = {}
        #: Ids that were suspended when a restore removed them, and that no restore has brought back.
        self.absent_suspensions = set()
        self.secrets = []
        self.valid_secret = None
        self.revoked_secrets = set()
        self.event_counts = dict.fromkeys(SECURITY_EVENTS, 0)
        self.backups = []

    def teardown(self):
        self.gallery.close()
        shutil.rmtree(self.directory)

    def draw_enrolled_id(self, data):
        return data.draw(st.sampled_from(sorted(self.subjects)))

    def record_enrolment(self, subject_id):
        self.subjects.setdefault(subject_id, SubjectModel(next(self.sequence)))

    def list_linked_ids(self, subject_id):
        same_face_ids = [other for other in self.subjects if PHOTO_BY_ID[other][0] == PHOTO_BY_ID[subject_id][0]]
        return sorted(set(same_face_ids) - {subject_id})

    def list_erased_ids(self):
        return self.last_erasures.keys() - self.subjects.keys()

    @initialize()
    def populate_gallery(self):
        self.create_backup()
        for subject_id in ("ada", "ada-duplicate", "bo"):
            self.enrol_subject(subject_id)
        self.create_or_revoke_key()
        self.create_backup()

    @rule(data=st.data())
    def apply_operations(self, data):
        """Apply every operation in a drawn order. As separate rules, Hypothesis would omit most from a short run."""
        operations = {
            "enrol": lambda: self.enrol_subject(data.draw(subject_ids)),
            "suspend or resume": lambda: self.toggle_suspension(data),
            "erase": lambda: self.erase_subject(data),
            "import": self.repeat_import,
            "create or revoke a key": self.create_or_revoke_key,
            "rotate": self.rotate_master_key,
            "back up": self.create_backup,
            "restore": lambda: self.restore_backup(data),
        }
        for name in data.draw(st.permutations(list(operations))):
            if self.subjects or name not in ("suspend or resume", "erase"):
                operations[name]()
            self.check_subjects()
            self.check_api_keys()
            self.check_audit_rows()

    def enrol_subject(self, subject_id):
        enrolment = self.gallery.enrol(subject_id, get_photo_path(*PHOTO_BY_ID[subject_id]))
        assert enrolment.added == (0 if subject_id in self.subjects else 1)
        self.record_enrolment(subject_id)

    def repeat_import(self):
        result = run_cli("enrol", "--from", self.import_directory)
        if self.list_erased_ids().intersection(IMPORTED_IDS):
            assert result.exit_code == 2 and "erased" in result.output
            return
        assert result.exit_code == 0
        for subject_id in IMPORTED_IDS:
            self.record_enrolment(subject_id)

    def toggle_suspension(self, data):
        subject_id = self.draw_enrolled_id(data)
        subject = self.subjects[subject_id]
        if subject.is_suspended:
            self.gallery.resume(subject_id)
            self.absent_suspensions.discard(subject_id)
        else:
            self.gallery.suspend(subject_id)
        subject.is_suspended = not subject.is_suspended

    def erase_subject(self, data):
        subject_id = self.draw_enrolled_id(data)
        assert self.gallery.erase(subject_id) == self.list_linked_ids(subject_id)
        del self.subjects[subject_id]
        self.last_erasures[subject_id] = next(self.sequence)
        self.event_counts["erased"] += 1

    def create_or_revoke_key(self):
        if self.valid_secret:
            self.gallery.keys.revoke("door")
            self.revoked_secrets.add(self.valid_secret)
            self.valid_secret = None
            self.event_counts["key_revoked"] += 1
        else:
            self.valid_secret = self.gallery.keys.create("door", "verify")
            self.secrets.append(self.valid_secret)

    def rotate_master_key(self):
        self.gallery.rotate_master_key()
        self.event_counts["master_key_changed"] += 1

    def create_backup(self):
        path = self.directory / f"backup-{len(self.backups)}"
        assert backup(path) == []
        self.backups.append((path, deepcopy(self.subjects), self.valid_secret, set(self.absent_suspensions)))

    def restore_backup(self, data):
        path, subjects, secret, absent_suspensions = self.backups[data.draw(st.integers(-len(self.backups), -1))]
        restore(path, replace=True)
        suspended_ids = {subject_id for subject_id, subject in self.subjects.items() if subject.is_suspended}
        suspended_ids |= self.absent_suspensions | absent_suspensions
        self.subjects = {
            subject_id: SubjectModel(subject.sequence_number, subject.is_suspended or subject_id in suspended_ids)
            for subject_id, subject in subjects.items()
            if subject.sequence_number > self.last_erasures.get(subject_id, -1)
        }
        self.absent_suspensions = suspended_ids - self.subjects.keys()
        self.valid_secret = None if secret in self.revoked_secrets else secret
        self.check_current_master_key_suffices()
        self.check_decisions()

    def check_decisions(self):
        for subject_id, subject in self.subjects.items():
            probe = get_photo_path(PHOTO_BY_ID[subject_id][0], PROBE_PHOTO_NUMBER)
            if subject.is_suspended:
                with pytest.raises(errors.SubjectSuspended):
                    self.gallery.verify(probe, subject_id)
            else:
                assert self.gallery.verify(probe, subject_id)
        same_face_ids = {"ada", "ada-duplicate"} & self.subjects.keys()
        identified_id = self.gallery.identify(get_photo_path(5, PROBE_PHOTO_NUMBER)).subject
        if same_face_ids and not any(self.subjects[subject_id].is_suspended for subject_id in same_face_ids):
            assert identified_id in same_face_ids
        else:
            assert identified_id is None

    def check_current_master_key_suffices(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FACEROUTE_MASTER_KEY", (self.directory / "master.key").read_text())
            with faceroute.open_gallery(create=False) as gallery:
                assert [subject.id for subject in gallery.subjects()] == sorted(self.subjects)
                assert gallery.subject_service.select_erased_ids(PHOTO_BY_ID) == self.list_erased_ids()

    def check_subjects(self):
        actual = {
            subject.id: (subject.photos, subject.suspended, subject.look_alikes) for subject in self.gallery.subjects()
        }
        assert actual == {
            subject_id: (1, subject.is_suspended, self.list_linked_ids(subject_id))
            for subject_id, subject in self.subjects.items()
        }
        assert self.gallery.subject_service.select_erased_ids(PHOTO_BY_ID) == self.list_erased_ids()

    def check_api_keys(self):
        for secret in self.secrets:
            assert bool(self.gallery.keys.authenticate(secret)) == (secret == self.valid_secret)

    def check_audit_rows(self):
        events = [row["decision"] for row in self.gallery.audit()]
        assert {event: events.count(event) for event in self.event_counts} == self.event_counts


@pytest.mark.parametrize("backend", ["sqlite", "postgresql"])
def test_a_gallery_follows_the_model(backend, request, fresh_home, tmp_path, monkeypatch):
    def create_database(directory):
        if backend == "sqlite":
            return str(directory / "gallery.sqlite")
        return request.getfixturevalue("postgres_server").create_database()

    import_directory = tmp_path / "import"
    for subject_id in IMPORTED_IDS:
        (import_directory / subject_id).mkdir(parents=True)
        shutil.copy(get_photo_path(*PHOTO_BY_ID[subject_id]), import_directory / subject_id)
    run_state_machine_as_test(
        lambda: GalleryMachine(create_database, import_directory, tmp_path, monkeypatch),
        settings=settings(
            max_examples=3,
            stateful_step_count=4,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
