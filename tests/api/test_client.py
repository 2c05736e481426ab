"""The Python client, against a real server."""

import subprocess
import sys
from datetime import datetime

import pytest
from servers import API_KEY
from support import BLANK_IMAGE, encode_image, get_photo_path

from faceroute.client import Client, ServiceError


@pytest.fixture(scope="module")
def admin_client(server):
    with Client(server.url, API_KEY) as client:
        yield client


@pytest.fixture(scope="module")
def client(server, verify_key):
    with Client(server.url + "/", verify_key) as client:
        yield client


@pytest.fixture(scope="module", autouse=True)
def enrolment(admin_client):
    photos = [get_photo_path(22), str(get_photo_path(22, 2)), get_photo_path(22, 3).read_bytes()]
    return admin_client.enrol("donald", photos)


def test_enrol_accepts_paths_strings_and_bytes(enrolment):
    assert enrolment.added == 3


def test_a_match_is_true_and_its_fields_are_attributes(client):
    result = client.verify(get_photo_path(22, 4), subject="donald", fmr=1e-3)
    assert result
    assert result.quality.entropy > 5


def test_a_non_match_is_false(client):
    assert not client.verify(get_photo_path(23), get_photo_path(22))


def test_identify_is_true_only_for_an_enrolled_subject(client):
    assert client.identify(get_photo_path(22, 2)).subject == "donald"
    assert not client.identify(get_photo_path(23))


def test_a_failed_batch_item_is_false(client):
    items = [{"probe": get_photo_path(22, 4), "subject": subject_id} for subject_id in ("donald", "nobody")]
    assert [bool(result) for result in client.verify_batch(items)] == [True, False]


def test_quality_is_true_only_for_a_usable_photo(client):
    assert client.quality(get_photo_path(22))
    assert not client.quality(encode_image(BLANK_IMAGE))


def test_audit_yields_the_latest_decision_last(client, admin_client):
    result = client.verify(get_photo_path(22, 4), subject="donald")
    rows = list(admin_client.audit(subject="donald", until=datetime.now()))
    assert (rows[0].decision, rows[-1].id) == ("enrolled", result.id)


def test_clear_attempts_accepts_the_name_of_an_existing_key_only(admin_client, verify_key):
    admin_client.clear_attempts(key="application")
    with pytest.raises(ServiceError) as error:
        admin_client.clear_attempts(key="nonexistent")
    assert error.value.code == "unknown_key"


def test_an_error_response_raises_with_its_status_code_and_request_id(client, server):
    with pytest.raises(ServiceError, match="admin") as error:
        client.erase("donald")
    assert (error.value.status, error.value.code) == (403, "forbidden")
    assert error.value.request_id in server.log


def test_erase_returns_the_linked_ids_and_keeps_status_204(server, admin_client):
    for subject_id in ("first", "Zoë, 2/b", "third"):
        admin_client.enrol(subject_id, get_photo_path(31))
    assert admin_client.erase("first") == ["Zoë, 2/b", "third"]
    response = server.send_request("/v1/subjects/third", method="DELETE")
    assert (response.status, response.headers["X-Linked-Subjects"]) == (204, "Zo%C3%AB%2C%202%2Fb")
    assert admin_client.erase("Zoë, 2/b") == []


def test_the_client_imports_no_numpy_flask_or_pydantic():
    program = "import sys, faceroute.client; sys.exit(bool({'numpy', 'flask', 'pydantic'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
