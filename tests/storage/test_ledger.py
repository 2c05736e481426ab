"""The ledger's rows, their summary, rechecks, and the queue of a long-running process."""

import json
import subprocess
import sys
import threading
import time
from contextlib import closing
from dataclasses import replace

import pytest
from databases import execute_sql
from support import BLANK_IMAGE, get_photo_path, run_cli

import faceroute
from faceroute import errors
from faceroute.monitor import Monitor
from faceroute.storage.ledger import ServiceLedger
from faceroute.storage.route_summary import summarize_ledger


@pytest.fixture
def ledger(fresh_home):
    with closing(faceroute.Ledger()) as opened:
        yield opened


@pytest.fixture
def any_ledger(database):
    """A ledger in each kind of database."""
    with closing(faceroute.Ledger(database)) as opened:
        yield opened


@pytest.fixture(scope="module")
def result(offline):
    return offline.verify(get_photo_path(5), get_photo_path(5))


@pytest.fixture
def rechecked_results(ledger):
    """Three rechecked matches. The ledger also has one retake."""
    verifier = faceroute.load("offline", ledger=ledger, recheck_share=1)
    results = [verifier.verify(get_photo_path(5, number), get_photo_path(5, number)) for number in (1, 2, 3)]
    verifier.verify(BLANK_IMAGE, get_photo_path(5))
    verifier.monitor.wait_for_rechecks()
    return results


def test_every_decision_is_a_row_without_an_image(ledger):
    verifier = faceroute.load("offline", ledger=ledger)
    probes = (get_photo_path(5, 2), get_photo_path(6), BLANK_IMAGE)
    results = [verifier.verify(probe, get_photo_path(5)) for probe in probes]
    rows = execute_sql(ledger.database, "SELECT id, decision, route, llr, steps, quality, * FROM faceroute_decisions")
    assert [row[:4] for row in rows] == [(result.id, result.decision, result.route, result.llr) for result in results]
    assert json.loads(rows[0][4]) == results[0].as_dict()["steps"]
    assert json.loads(rows[0][5])["pose"] == results[0].quality.pose
    assert all(len(repr(row)) < 5000 for row in rows)


def test_the_summary_counts_decisions_and_retakes(ledger, rechecked_results):
    summary = summarize_ledger(ledger)
    assert (summary.decisions, summary.retakes) == (4, 1)
    assert sum(route.share for route in summary.routes) == pytest.approx(1)


def test_rechecks_give_agreement_but_no_accuracy(ledger, rechecked_results):
    routes = summarize_ledger(ledger).routes
    assert sum(route.agreement.count for route in routes) == 3
    assert all(route.accuracy.rate is None for route in routes)


def test_ground_truth_gives_accuracy_and_leaves_agreement_unchanged(ledger, rechecked_results):
    ledger.record_truth(rechecked_results[0].id, same_person=True)
    ledger.record_truth(rechecked_results[1].id, same_person=False)
    routes = summarize_ledger(ledger).routes
    assert sum(route.accuracy.count for route in routes) == 1
    assert sum(route.accuracy.total for route in routes) == 2
    assert sum(route.fmr.count for route in routes) == 1
    assert sum(route.agreement.count for route in routes) == 3


def test_traffic_is_counted_in_the_interval_of_its_time(any_ledger, result, monkeypatch):
    for timestamp in (1009, 1010, 1399):
        monkeypatch.setattr(time, "time", lambda timestamp=timestamp: timestamp)
        any_ledger.record_decision(replace(result, id=str(timestamp)))
    monkeypatch.setattr(time, "time", lambda: 1400)
    traffic = summarize_ledger(any_ledger, since=1000).traffic
    assert [index for index, counts in enumerate(traffic) if counts == {result.route: 1}] == [0, 1, 39]


@pytest.mark.parametrize("decision_id", ["' OR 1=1 --", "a\0"])
def test_ground_truth_for_an_unknown_decision_is_refused(any_ledger, decision_id):
    with pytest.raises(errors.UnknownDecision):
        any_ledger.record_truth(decision_id, True)


def test_labels_and_rechecks_are_stored_in_either_database(any_ledger, result):
    any_ledger.record_decision(result)
    any_ledger.record_truth(result.id, False)
    any_ledger.record_recheck(result.id, True)
    assert any_ledger.get_latest_rechecks(result.bundle, result.route, 10) == [True]
    (route,) = summarize_ledger(any_ledger, result.bundle).routes
    assert (route.fmr.count, route.agreement.count) == (1, 1)


def test_a_second_suspension_replaces_the_reason(any_ledger):
    for reason in ("first", "second"):
        any_ledger.suspend_route("fingerprint", "tiny", reason)
    (route,) = summarize_ledger(any_ledger, "fingerprint").routes
    assert route.suspended == "second"


def test_a_route_is_resumed_once(any_ledger):
    any_ledger.suspend_route("fingerprint", "tiny", "reason")
    assert any_ledger.resume_route("tiny")
    assert not any_ledger.resume_route("tiny")


def test_a_recheck_does_not_delay_the_result(ledger, offline):
    monitor = Monitor(ledger, recheck_share=1)
    released = threading.Event()
    attempt = offline.run_attempt(get_photo_path(5), get_photo_path(5))

    class BlockingPolicy:
        def select_routes(self, inputs):
            released.wait()
            return attempt.recheck_cascade.policy.select_routes(inputs)

    monitor.record_attempt(replace(attempt, recheck_cascade=replace(attempt.recheck_cascade, policy=BlockingPolicy())))
    assert summarize_ledger(ledger).routes[0].agreement.total == 0
    released.set()
    monitor.wait_for_rechecks()
    assert summarize_ledger(ledger).routes[0].agreement.count == 1


def test_a_faulty_route_is_suspended_until_it_is_resumed(ledger, offline, caplog):
    """In this bundle `tiny` accepts everyone, and the strongest route overturns its decisions."""
    thresholds = {name: replace(route, reject_llr=-99) for name, route in offline.bundle.thresholds.items()}
    tiny_thresholds = offline.bundle.thresholds["tiny"]
    thresholds["tiny"] = replace(tiny_thresholds, joint=tiny_thresholds.joint - 100)
    faulty_bundle = replace(offline.bundle, thresholds=thresholds)
    verifier = faceroute.load(faulty_bundle, ledger=ledger, recheck_share=1)
    other_worker = faceroute.load(faulty_bundle, ledger=faceroute.Ledger(), recheck_share=0)
    for impostor in range(10, 22):
        verifier.verify(get_photo_path(impostor), get_photo_path(5))
        verifier.monitor.wait_for_rechecks()
    result = other_worker.verify(get_photo_path(6), get_photo_path(5))
    assert not result
    assert "tiny" not in [step.route for step in result.steps]
    assert "route tiny takes no more traffic" in caplog.text
    assert "SUSPENDED tiny" in run_cli("routes").stdout
    assert "SUSPENDED" not in run_cli("routes", "--resume", "tiny").stdout
    assert other_worker.verify(get_photo_path(6), get_photo_path(5)).route == "tiny"
    assert ledger.get_latest_rechecks(faulty_bundle.fingerprint, "tiny", 100) == []


def test_a_rare_disagreement_suspends_no_route(ledger, offline):
    monitor = Monitor(ledger, recheck_share=1)
    attempt = offline.run_attempt(get_photo_path(5), get_photo_path(5))
    impostor = offline.probe(get_photo_path(6))
    for index in range(600):
        probe = attempt.probe if index % 100 else impostor
        monitor.record_attempt(replace(attempt, result=replace(attempt.result, id=str(index)), probe=probe))
        monitor.wait_for_rechecks()
    assert summarize_ledger(ledger).routes[0].agreement.count == 594
    assert ledger.get_suspensions() == {}


def test_a_decision_that_cannot_be_recorded_is_an_error(ledger):
    verifier = faceroute.load("offline", ledger=ledger)
    execute_sql(ledger.database, "DROP TABLE faceroute_decisions")
    with pytest.raises(errors.StorageUnavailable):
        verifier.verify(get_photo_path(5), get_photo_path(5))


def test_another_worker_can_label_a_queued_decision(database, offline):
    with closing(ServiceLedger(database)) as other_worker, closing(ServiceLedger(database)) as worker:
        result = offline.verify(get_photo_path(5), get_photo_path(5))
        worker.record_decision(result)
        other_worker.record_truth(result.id, True)
        assert summarize_ledger(other_worker).routes[0].accuracy.total == 1


def test_a_queued_row_is_written_on_closing(any_ledger, database, result):
    with closing(ServiceLedger(database)) as worker:
        worker.record_decision(result)
    assert summarize_ledger(any_ledger).decisions == 1


def test_a_queued_row_is_written_when_the_program_exits(ledger):
    program = "import sys, faceroute; faceroute.open_gallery(bundle='offline').compare(*sys.argv[1:])"
    subprocess.run([sys.executable, "-c", program, get_photo_path(5), get_photo_path(5)], check=True)
    assert summarize_ledger(ledger).decisions == 1


@pytest.fixture
def bounded_ledger(database, result):
    """It has twelve rows, and keeps five for one day."""
    with closing(ServiceLedger(database, max_rows=5, max_days=1)) as opened:
        for index in range(12):
            opened.record_decision(replace(result, id=str(index)))
        opened.flush()
        yield opened


def test_pruning_keeps_the_newest_rows(bounded_ledger):
    bounded_ledger.prune_rows()
    rows = execute_sql(bounded_ledger.database, "SELECT id FROM faceroute_decisions ORDER BY time")
    assert [int(decision_id) for (decision_id,) in rows] == [7, 8, 9, 10, 11]


def test_pruning_deletes_expired_rows(bounded_ledger, monkeypatch):
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 86401)
    bounded_ledger.prune_rows()
    assert summarize_ledger(bounded_ledger).decisions == 0
