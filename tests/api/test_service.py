"""The HTTP API of a real server with two workers. Each test enrols separate subjects."""

import base64
import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from types import SimpleNamespace
from urllib.parse import quote, urlencode

import numpy as np
import pytest
from flask import Flask
from prometheus_client.parser import text_string_to_metric_families
from servers import API_KEY, encode_base64
from support import BLANK_IMAGE, ROOT, compose_scene, encode_image, get_photo_path, load_pixels
from urllib3 import encode_multipart_formdata

import faceroute
from faceroute.api import blueprint
from faceroute.api.limits import MAX_BATCH_SIZE
from faceroute.client import Client

PAIR = {"probe": encode_base64(get_photo_path(5, 2)), "reference": encode_base64(get_photo_path(5))}
IMPOSTOR_PAIR = PAIR | {"probe": encode_base64(get_photo_path(9))}
DEEPFACE_PAIR = {"img1": PAIR["probe"], "img2": PAIR["reference"]}


def enrol_subject(server, subject_id, orl_subject):
    photos = [get_photo_path(orl_subject, number) for number in (1, 2, 3)]
    response = server.send_form(f"/v1/subjects/{quote(subject_id, safe='')}/photos", photo=photos)
    assert response.status == 200, response.body
    return response


def list_operations(server):
    return [(path, method.upper()) for path, methods in server.document["paths"].items() for method in methods]


def format_test_id(value):
    return value[:30] if isinstance(value, str) else ""


def test_every_request_encoding_gives_the_same_result_as_the_library(server, offline):
    expected = offline.verify(get_photo_path(5, 2), get_photo_path(5))
    content = get_photo_path(5, 2).read_bytes()
    for response in (
        server.send_form("/v1/verify", probe=content, reference=get_photo_path(5)),
        server.send_request("/v1/verify", PAIR),
        server.send_request("/v1/verify", PAIR | {"probe": "data:image/png;base64," + PAIR["probe"], "fmr": None}),
        server.send_request("/v1/verify", PAIR | {"probe": base64.urlsafe_b64encode(content).decode().rstrip("=")}),
        server.send_request("/v1/verify", json.dumps(PAIR).encode("utf-8-sig")),
        server.send_request("/v1/verify", iter([json.dumps(PAIR).encode()])),
        server.send_request("/v1/verify", urlencode(PAIR), content_type="application/x-www-form-urlencoded"),
    ):
        assert (response.status, response["decision"], response["route"]) == (200, "match", expected.route)
        assert response["llr"] == pytest.approx(expected.llr, abs=1e-3)
        assert response["milliseconds"] > 0 and set(response.body) == set(expected.as_dict())


def test_a_large_base64_form_field_is_accepted_with_options(server):
    large_photo = base64.encodebytes(
        encode_image(compose_scene((900, 1100), (load_pixels(5), 8, 80, 100)), "BMP")
    ).decode()
    response = server.send_form(
        "/v1/verify", probe=large_photo, reference=get_photo_path(5, 2), fmr="1e-4", route="tiny"
    )
    assert (response["decision"], response["fmr"], response["route"]) == ("match", 1e-4, "tiny")


def test_quality_returns_the_measures(server):
    assert server.send_form("/v1/quality", photo=get_photo_path(5))["quality"]["entropy"] > 5


def test_a_retake_has_status_200_and_names_the_photo(server):
    response = server.send_form("/v1/verify", probe=get_photo_path(5), reference=encode_image(BLANK_IMAGE))
    assert (response.status, response["decision"]) == (200, "retake")
    assert response["reasons"][0].startswith("reference:")


@pytest.mark.parametrize(
    ("path", "body", "status", "code", "expected_text"),
    [
        ("/v1/verify", {"probe": PAIR["probe"]}, 400, "bad_request", "reference is missing"),
        ("/v1/verify", PAIR | {"subject": "ada"}, 400, "bad_request", "not both"),
        ("/v1/verify", PAIR | {"probe": str(get_photo_path(5))}, 400, "bad_request", "base64"),
        ("/v1/verify", PAIR | {"probe": "https://example.invalid/a.jpg"}, 400, "bad_request", "base64"),
        ("/v1/verify", PAIR | {"probe": 7}, 400, "bad_request", "base64"),
        ("/v1/verify", PAIR | {"reference": "aGVsbG8="}, 400, "unreadable_photo", "the reference"),
        ("/v1/verify", PAIR | {"FMR": 1e-4}, 400, "bad_request", "no field 'FMR'"),
        ("/v1/verify", PAIR | {"fmr": "low"}, 400, "bad_request", "number"),
        ("/v1/verify", PAIR | {"fmr": float("nan")}, 400, "unsupported_rate", "between 0 and 1"),
        ("/v1/verify", PAIR | {"fmr": 1e-9}, 400, "unsupported_rate", "calibration subjects"),
        ("/v1/verify", PAIR | {"route": "best"}, 400, "unknown_route", "tiny"),
        ("/v1/verify", PAIR | {"route": ["tiny"]}, 400, "bad_request", "string"),
        ("/v1/verify", {"probe": PAIR["probe"], "subject": "nobody"}, 404, "unknown_subject", "no subject"),
        ("/v1/verify", {"probe": PAIR["probe"], "subject": "\ud800"}, 400, "invalid_subject", "id"),
        ("/v1/verify?fmr=0.01", PAIR | {"fmr": 1e-4}, 400, "bad_request", "only once"),
        ("/v1/verify", '{"fmr": 0.001, "fmr": 0.1}', 400, "bad_request", "only once"),
        ("/v1/verify", "[1", 400, "bad_request", "JSON object"),
        ("/v1/verify", "[" * 100_000, 400, "bad_request", "JSON object"),
        ("/v1/verify", {"probe": [[]] * 100_000}, 400, "bad_request", "too many values"),
        ("/v1/verify", None, 405, "method_not_allowed", "method"),
        ("/v1/verify/batch", {"items": [PAIR, {}]}, 400, "bad_request", "items.1: the field probe is missing"),
        ("/v1/verify/batch", {"items": [PAIR] * (MAX_BATCH_SIZE + 1)}, 400, "bad_request", f"at most {MAX_BATCH_SIZE}"),
        ("/v1/feedback", {"id": "abc", "same_person": True}, 404, "unknown_decision", "abc"),
        ("/v1/feedback", {"id": "abc", "same_person": "maybe"}, 400, "bad_request", "true or false"),
        (
            "/v1/subjects/a/photos",
            {"photo": encode_base64(encode_image(BLANK_IMAGE))},
            400,
            "no_usable_face",
            "photo 1",
        ),
        ("/v1/subjects/Jos%E9/photos", {"photo": PAIR["probe"]}, 400, "invalid_subject", "UTF-8"),
        ("/v1/subjects/%2E%2E/photos", {"photo": PAIR["probe"]}, 400, "invalid_subject", "id"),
        ("/v1/audit?since=2026-01-01T10:00", None, 400, "bad_request", "time zone"),
        ("/v2", None, 404, "not_found", "not found"),
    ],
    ids=format_test_id,
)
def test_a_bad_request_gets_a_code_and_its_cause(server, path, body, status, code, expected_text):
    response = server.send_request(path, body)
    assert response.status_and_code == (status, code)
    assert expected_text in response["error"]["message"] and response.headers["X-Request-ID"]


def test_a_truncated_multipart_body_is_rejected(server):
    body, content_type = encode_multipart_formdata(PAIR)
    assert "multipart" in server.send_request("/v1/verify", body[:-200], content_type=content_type)["error"]["message"]


def test_an_unsupported_content_type_is_rejected(server):
    assert "Content-Type" in server.send_request("/v1/verify", PAIR, content_type="text/plain")["error"]["message"]


@pytest.fixture(scope="module")
def concurrent_responses(server):
    """The response for each probe's path, from 32 verifications on 16 threads."""

    def verify_probe(probe):
        return server.send_request("/v1/verify", PAIR | {"probe": encode_base64(probe)})

    probes = [get_photo_path(orl_subject, 3) for orl_subject in range(1, 33)]
    with ThreadPoolExecutor(16) as pool:
        return dict(zip(probes, pool.map(verify_probe, probes), strict=True))


def test_concurrent_requests_get_their_own_results(concurrent_responses, offline):
    expected = [offline.verify(probe, get_photo_path(5)).llr for probe in concurrent_responses]
    np.testing.assert_allclose([response["llr"] for response in concurrent_responses.values()], expected, atol=1e-3)


def test_concurrent_requests_are_all_in_the_ledger(server, concurrent_responses):
    def count_labelled_decisions():
        return sum(route["accuracy"]["total"] for route in server.send_request("/v1/routes")["routes"])

    initial_count = count_labelled_decisions()
    for probe, response in concurrent_responses.items():
        feedback = {"id": response["id"], "same_person": probe == get_photo_path(5, 3)}
        assert server.send_request("/v1/feedback", feedback).status == 200
    assert count_labelled_decisions() == initial_count + len(concurrent_responses)


def test_a_verification_batch_returns_results_and_errors_in_order(server, verify_key):
    items = [PAIR, IMPOSTOR_PAIR, PAIR | {"probe": "aGVsbG8="}, PAIR | {"fmr": 0.01}, PAIR]
    results = server.send_request("/v1/verify/batch", {"items": items}, key=verify_key)["results"]
    outcomes = [result.get("decision") or result["error"]["code"] for result in results]
    assert outcomes == ["match", "no_match", "unreadable_photo", "forbidden", "match"]


def test_a_quality_batch_returns_results_in_order(server):
    items = [{"photo": PAIR["probe"]}, {"photo": encode_base64(encode_image(BLANK_IMAGE))}]
    results = server.send_request("/v1/quality/batch", {"items": items})["results"]
    assert [result["usable"] for result in results] == [True, False]


@pytest.fixture
def grace(server):
    """The response to enrolling ORL subject 6 as "grace", who is erased after the test."""
    yield enrol_subject(server, "grace", 6)
    server.send_request("/v1/subjects/grace", method="DELETE")


def verify_grace(server, orl_subject=6):
    return server.send_form("/v1/verify", probe=get_photo_path(orl_subject, 4), subject="grace")


def test_an_enrolled_subject_matches_only_its_own_probe(server, grace):
    assert grace["added"] == 3
    assert verify_grace(server)["decision"] == "match"
    assert verify_grace(server, orl_subject=7)["decision"] == "no_match"


def test_an_enrolled_subject_is_identified(server, grace):
    assert server.send_form("/v1/identify", probe=get_photo_path(6, 4))["subject"] == "grace"


def test_a_photo_of_a_different_person_is_not_added(server, grace):
    response = server.send_form("/v1/subjects/grace/photos", photo=get_photo_path(7))
    assert response.status_and_code == (409, "different_person")


def test_post_adds_a_photo(server, grace):
    response = server.send_request("/v1/subjects/grace/photos", {"photo": encode_base64(get_photo_path(6, 5))})
    assert response["subject"]["photos"] == 4


def test_put_replaces_the_photos(server, grace):
    assert server.send_form("/v1/subjects/grace/photos", "PUT", photo=get_photo_path(6, 2))["subject"]["photos"] == 1
    assert verify_grace(server)["decision"] == "match"


def test_a_suspended_subject_is_excluded_until_it_is_resumed(server, grace):
    assert server.send_request("/v1/subjects/grace/suspend", method="POST")["suspended"]
    assert verify_grace(server).status_and_code == (409, "subject_suspended")
    assert server.send_form("/v1/identify", probe=get_photo_path(6, 4))["decision"] == "unknown"
    assert not server.send_request("/v1/subjects/grace/resume", method="POST")["suspended"]
    assert verify_grace(server)["decision"] == "match"


def test_an_erased_subject_is_unknown(server, grace):
    assert server.send_request("/v1/subjects/grace", method="DELETE").status == 204
    for response in (
        verify_grace(server),
        server.send_request("/v1/subjects/grace"),
        server.send_request("/v1/subjects/grace", method="DELETE"),
    ):
        assert response.status_and_code == (404, "unknown_subject")


IDS_WITH_URL_SYNTAX = [
    "a/b",
    "/a",
    "a/",
    "a//b",
    "../a",
    "a/../b",
    "...",
    "a/photos",
    "a/suspend",
    "a%2Fb",
    "a?b#c",
    "a+b c",
    "김 é\ufffd",
]


def test_ids_with_url_syntax_survive_from_enrolment_to_erasure(server):
    with Client(server.url, API_KEY) as client:
        for subject_id in IDS_WITH_URL_SYNTAX:
            assert client.enrol(subject_id, get_photo_path(8)).subject.id == subject_id
        listed_ids = []
        cursor = ""
        while cursor is not None:
            page = server.send_request("/v1/subjects?" + urlencode({"limit": 5, "after": cursor}))
            listed_ids += [subject["id"] for subject in page["subjects"]]
            cursor = page["next"]
        assert set(IDS_WITH_URL_SYNTAX) <= set(listed_ids)
        assert listed_ids == [subject.id for subject in client.subjects()]
        assert server.send_request("/v1/subjects/a/b")["id"] == "a/b"
        # Without percent-encoding, this is a sub-resource of "a" and not the subject "a/photos".
        response = server.send_request("/v1/subjects/a/photos", method="DELETE")
        assert response.status_and_code == (405, "method_not_allowed")
        for subject_id in IDS_WITH_URL_SYNTAX:
            assert client.subject(subject_id).id == client.suspend(subject_id).id == subject_id
            client.erase(subject_id)
        assert not set(IDS_WITH_URL_SYNTAX) & {subject.id for subject in client.subjects()}


@pytest.fixture(scope="module")
def lockout(server, verify_key):
    """The responses to three impostor attempts, and to a genuine attempt before and after an admin clears them."""

    def verify_alan(orl_subject):
        return server.send_form("/v1/verify", key=verify_key, probe=get_photo_path(orl_subject, 4), subject="alan")

    enrol_subject(server, "alan", 13)
    return SimpleNamespace(
        start_time=time.time(),
        impostor_responses=[verify_alan(11) for _ in range(3)],
        locked_response=verify_alan(13),
        clear_response=server.send_request("/v1/attempts?subject=alan", method="DELETE"),
        unlocked_response=verify_alan(13),
    )


def test_failed_attempts_lock_a_subject(lockout):
    assert lockout.locked_response.status_and_code == (429, "too_many_attempts")
    assert 800 < int(lockout.locked_response.headers["Retry-After"]) <= 900


def test_clearing_attempts_unlocks_a_subject(lockout):
    assert lockout.clear_response.status == 204
    assert lockout.unlocked_response["decision"] == "match"


def test_the_audit_trail_is_filtered_by_decision_key_and_time(server, lockout):
    def list_row_ids(**filters):
        lines = server.send_request("/v1/audit?" + urlencode({"subject": "alan", **filters})).body.splitlines()
        return [json.loads(line)["id"] for line in lines]

    (refused_id,) = list_row_ids(decision="refused")
    (enrolled_id,) = list_row_ids(decision="enrolled")
    impostor_ids = [response["id"] for response in lockout.impostor_responses]
    expected_ids = [*impostor_ids, refused_id, lockout.unlocked_response["id"]]
    assert list_row_ids(key="application", since=lockout.start_time) == expected_ids
    assert list_row_ids(until=datetime.fromtimestamp(lockout.start_time, UTC).isoformat()) == [enrolled_id]


@pytest.mark.parametrize("invalid_key", [None, "wrong", "kéy"])
def test_every_endpoint_except_health_requires_a_valid_key(server, invalid_key):
    assert len(list_operations(server)) > 20
    for path, method in list_operations(server):
        response = server.send_request(path.replace("{id}", "ada"), method=method, key=invalid_key)
        assert response.status == (200 if path == "/healthz" else 401), path


def test_a_verify_key_is_forbidden_outside_the_decision_endpoints(server, verify_key):
    for path, method in list_operations(server):
        response = server.send_request(path.replace("{id}", "ada"), method=method, key=verify_key)
        is_allowed = re.match(r"/healthz|/verify|/v1/(verify|identify|challenges|quality|feedback|key)", path)
        assert (response.status == 403) == (not is_allowed), path


@pytest.mark.parametrize(
    ("path", "methods"),
    [("ada", {"GET", "DELETE"}), ("ada/photos", {"POST", "PUT"}), ("ada%2Fphotos", {"GET", "DELETE"})],
)
def test_options_distinguishes_a_subject_from_its_subresource(server, path, methods):
    response = server.send_request(f"/v1/subjects/{path}", method="OPTIONS")
    assert set(response.headers["Allow"].split(", ")) == {*methods, "OPTIONS"}


def test_a_verify_key_may_lower_the_rate(server, verify_key):
    assert server.send_request("/v1/verify", PAIR | {"fmr": 1e-4}, key=verify_key)["fmr"] == 1e-4


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/verify", PAIR | {"fmr": 0.0011}),
        ("/v1/verify?fmr=0.01", PAIR),
        ("/v1/verify", PAIR | {"route": "tiny"}),
        ("/v1/identify", {"probe": PAIR["probe"], "rate": 0.01}),
    ],
)
def test_only_an_admin_key_may_raise_the_rate_or_force_a_route(server, verify_key, path, body):
    assert server.send_request(path, body, key=verify_key).status_and_code == (403, "forbidden")
    assert server.send_request(path, body).status == 200


def test_non_matches_are_indistinguishable_to_a_key_without_scores(server, verify_key):
    def serialize_responses(orl_subject, key):
        reference = encode_base64(get_photo_path(orl_subject))
        fields = PAIR | {"reference": reference}
        single_result = server.send_request("/v1/verify", fields, key=key).body
        (batch_result,) = server.send_request("/v1/verify/batch", {"items": [fields]}, key=key)["results"]
        deepface_result = server.send_request("/verify", DEEPFACE_PAIR | {"img2": reference}, key=key).body
        # These fields differ between requests, but do not depend on the score.
        masked = {"id": "", "treatments": []}
        return json.dumps([single_result | masked, batch_result | masked, deepface_result | {"facial_areas": ""}])

    assert len({serialize_responses(orl_subject, verify_key) for orl_subject in range(12, 20)}) == 1
    assert len({serialize_responses(orl_subject, API_KEY) for orl_subject in range(12, 20)}) == 8


def test_an_identification_omits_scores_for_a_key_without_scores(server, verify_key):
    enrol_subject(server, "edsger", 20)
    items = [{"probe": encode_base64(get_photo_path(20, 2))}]
    (result,) = server.send_request("/v1/identify/batch", {"items": items}, key=verify_key)["results"]
    assert result["subject"] == "edsger"
    assert not {"llr", "route", "milliseconds"} & set(result)


def test_a_new_key_with_scores_is_effective_immediately(server, run_keys_command):
    secret = run_keys_command("create", "analyst", "--scores").stdout.strip()
    assert server.send_request("/v1/key", key=secret)["name"] == "analyst"
    assert server.send_request("/v1/verify", PAIR, key=secret)["llr"] > 0
    assert [server.send_request(path, key=secret).status for path in ("/v1/routes", "/v1/subjects")] == [200, 403]


def test_the_key_list_shows_permissions_but_no_secret(run_keys_command):
    secret = run_keys_command("create", "dashboard", "--scores").stdout.strip()
    output = run_keys_command("list").stdout
    assert re.search(r"dashboard +verify +yes", output)
    assert secret not in output


def test_creating_a_duplicate_key_fails(run_keys_command, verify_key):
    assert run_keys_command("create", "application").exit_code == 2


def test_revoking_an_unknown_key_fails(run_keys_command):
    assert run_keys_command("revoke", "nobody").exit_code == 2


def test_a_revoked_key_is_rejected_immediately_by_every_worker(server, run_keys_command):
    secret = run_keys_command("create", "temporary").stdout.strip()
    assert {server.send_request("/v1/key", key=secret).status for _ in range(8)} == {200}
    assert run_keys_command("revoke", "temporary").exit_code == 0
    assert {server.send_request("/v1/key", key=secret).status for _ in range(8)} == {401}
    assert "temporary" not in run_keys_command("list", "--json").stdout


def test_decision_metrics_are_summed_over_workers(server):
    def count_matches(route):
        families = text_string_to_metric_families(server.send_request("/metrics").body)
        samples = [sample for family in families for sample in family.samples]
        series = ("faceroute_decisions_total", {"route": route, "decision": "match"})
        return sum(sample.value for sample in samples if (sample.name, sample.labels) == series)

    route = server.send_request("/v1/verify", PAIR)["route"]
    initial_count = count_matches(route)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: server.send_request("/v1/verify", PAIR), range(16)))
    assert {count_matches(route) for _ in range(4)} == {initial_count + 16}


def test_a_request_is_logged_as_json_with_the_clients_request_id(server, verify_key):
    response = server.send_request("/v1/verify", PAIR, key=verify_key, **{"X-Request-ID": "request-7"})
    assert response.headers["X-Request-ID"] == "request-7"
    (record,) = [
        record for record in map(json.loads, server.log.splitlines()) if record.get("request_id") == "request-7"
    ]
    expected = {"endpoint": "verify", "status": 200, "key": "application", "decisions": [response["id"]]}
    assert {name: record[name] for name in expected} == expected


def test_an_unsafe_request_id_is_replaced(server):
    assert server.send_request("/v1/key", **{"X-Request-ID": '"><b>'}).headers["X-Request-ID"].isalnum()


def test_the_log_contains_no_photo_secret_or_subject_id(server, verify_key):
    enrol_subject(server, "barbara", 21)
    fields = {"probe": encode_base64(get_photo_path(21, 2)), "subject": "barbara"}
    server.send_request("/v1/verify", fields, key=verify_key)
    server.send_request("/v1/subjects/barbara-2")
    with server.connect() as connection:  # Gunicorn itself rejects and logs a path that contains a space.
        connection.connect()
        connection.sock.sendall(b"GET /v1/subjects/dr barbara HTTP/1.1\r\n\r\n")
        assert b" 400 " in connection.sock.recv(100)
    assert all(json.loads(line) for line in server.log.splitlines())
    for private_text in ("barbara", API_KEY, verify_key, fields["probe"][:40]):
        assert private_text not in server.log


def test_the_blueprint_authenticates_only_its_own_endpoints_in_a_host_application(fresh_home):
    host = Flask("host")
    host.add_url_rule("/", "home", lambda: "open to all")
    with faceroute.open_gallery(bundle="offline") as gallery:
        host.register_blueprint(blueprint(gallery), url_prefix="/faces")
        client = host.test_client()
        headers = {"Authorization": f"Bearer {gallery.keys.create('host', 'verify')}"}
        assert client.get("/").text == "open to all"
        assert client.get("/faces/openapi.json").json["servers"] == [{"url": "/faces/"}]
        assert client.post("/faces/v1/verify", json=PAIR).json["error"]["code"] == "unauthorized"
        assert client.post("/faces/v1/verify", json=PAIR, headers=headers).json["decision"] == "match"


def test_schemathesis_finds_no_violation_of_the_openapi_document(server, run_keys_command, tmp_path):
    secret = run_keys_command("create", "fuzzer", "--role", "admin").stdout.strip()
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
    options = ["--checks", "all", "--phases", "fuzzing", "--max-examples", "6", "--generation-deterministic"]
    process = subprocess.run(
        [*command, *options, "-H", f"Authorization: Bearer {secret}"],
        env=os.environ | {"SCHEMATHESIS_HOOKS": str(ROOT / "tests" / "fuzzing.py")},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert f"Tested: {len(list_operations(server))}" in process.stdout
