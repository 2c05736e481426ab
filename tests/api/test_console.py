"""The console in Chromium, with a camera that shows an ORL subject."""

import json
import re
from urllib.parse import quote

import pytest
from browsers import launch_chromium
from playwright.sync_api import expect
from servers import API_KEY, encode_base64, run_server
from support import BLANK_IMAGE, compose_scene, encode_image, get_photo_path, load_pixels, run_cli

CAMERA_SUBJECT = 5
HTML_SUBJECT_ID = "<img src=x onerror=\"document.title='ran'\">/é?#%&</td>"

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with run_server(tmp_path_factory.mktemp("console"), "--subject-attempts", "2") as server:
        yield server


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    pixels = compose_scene((480, 360), (load_pixels(CAMERA_SUBJECT), 2.5, 125, 40))
    with launch_chromium(tmp_path_factory.mktemp("camera") / "face.y4m", pixels) as browser:
        yield browser


@pytest.fixture
def page(browser, server):
    """A signed-out page on an empty gallery. It fails on a CSP violation, an exception or a request to another host."""
    for subject in server.send_request("/v1/subjects?limit=1000")["subjects"]:
        server.send_request(build_subject_path(subject["id"]), method="DELETE")
    errors = []

    def record_policy_violation(message):
        if re.search("Policy|Trusted", message.text):
            errors.append(message.text)

    def record_external_request(request):
        if server.url not in request.url:
            errors.append(request.url)

    with browser.new_context(permissions=["camera"]) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", record_policy_violation)
        page.on("request", record_external_request)
        page.goto(server.url)
        yield page
        assert page.title() == "faceroute console"
    assert errors == []


def build_subject_path(subject):
    return "/v1/subjects/" + quote(subject, safe="")


def enrol_subject(server, subject, orl_subject):
    photos = [get_photo_path(orl_subject, 1), get_photo_path(orl_subject, 2)]
    assert server.send_form(build_subject_path(subject) + "/photos", photo=photos).status == 200


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def sign_in(page, key=API_KEY):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")
    expect(get_button(page, "Sign out")).to_be_visible()


def select_task(page, task):
    page.locator(".task-selector").get_by_text(task).click()


def add_photos(page, photos, input_index=0):
    page.locator(".photo-input input").nth(input_index).set_input_files(photos)


def get_photo_input(page, label):
    return page.get_by_role("group", name=label, exact=True)


def submit_task(page, task, photos=(), subject=None):
    select_task(page, task)
    if photos:
        add_photos(page, photos)
    if subject:
        page.get_by_label("Subject id").fill(subject)
    get_button(page, task).click()
    expect(page.locator("#task")).to_have_attribute("aria-busy", "false")
    return page.locator("#outcome")


def focus_with_tab_key(page, control):
    for _ in range(30):
        if control.evaluate("control => control === document.activeElement"):
            return
        page.keyboard.press("Tab")
    pytest.fail(f"the keyboard does not reach {control}")


def test_the_page_is_public_and_has_a_strict_content_security_policy(server):
    response = server.send_request("/console/", key=None)
    policy = response.headers["Content-Security-Policy"]
    assert response.status == 200
    for directive in ("default-src 'none'", "frame-ancestors 'none'", "require-trusted-types-for"):
        assert directive in policy
    assert "unsafe" not in policy


def test_files_outside_the_static_directory_are_not_served(server):
    assert server.send_request("/console/../__init__.py", key=None).status in (401, 404)


def test_a_wrong_key_shows_an_error(page):
    page.get_by_label("API key").fill("열쇠 guess")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("key")
    sign_in(page)


def test_the_key_is_not_stored_in_the_browser(page):
    sign_in(page)
    assert page.evaluate("[localStorage.length, sessionStorage.length, document.cookie]") == [0, 0, ""]
    get_button(page, "Sign out").click()
    expect(page.get_by_label("API key")).to_be_empty()


def test_enrol_from_the_camera_and_verify_by_keyboard_alone(page, server):
    sign_in(page)
    focus_with_tab_key(page, page.get_by_role("radio", name="Verify"))
    page.keyboard.press("ArrowLeft")
    focus_with_tab_key(page, get_button(page, "Start camera"))
    page.keyboard.press("Enter")
    expect(get_button(page, "Take photo")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#photo-inputs")).to_contain_text("Usable")
    expect(page.locator("#quality")).to_contain_text("Entropy")
    focus_with_tab_key(page, page.get_by_label("Subject id"))
    page.keyboard.type("ada\n")
    expect(page.locator("#outcome")).to_contain_text("ada now has 1 photo")
    expect(page.locator("#photo-inputs li")).to_have_count(0)
    assert server.send_form("/v1/verify", probe=get_photo_path(CAMERA_SUBJECT, 2), subject="ada")["decision"] == "match"

    focus_with_tab_key(page, page.get_by_role("radio", name="Enrol"))
    page.keyboard.press("ArrowRight")
    focus_with_tab_key(page, get_button(page, "Take photo"))
    page.keyboard.press("Enter")
    expect(page.locator("#photo-inputs")).to_contain_text("Usable")
    focus_with_tab_key(page, page.get_by_label("Subject id"))
    page.keyboard.type("ada")
    focus_with_tab_key(page, get_button(page, "Verify"))
    page.keyboard.press("Enter")
    expect(page.locator(".decision h2")).to_have_text("Match")
    audit_row = json.loads(server.send_request("/v1/audit?subject=ada&latest=1").body)
    expect(page.locator(".steps strong")).to_have_text([step["route"] for step in audit_row["steps"]])

    track = page.evaluate_handle("document.querySelector('video').srcObject.getTracks()[0]")
    page.get_by_role("link", name="Subjects").press("Enter")
    expect(page.get_by_role("rowheader")).to_have_text("ada")
    assert track.evaluate("track => track.readyState") == "ended"


def test_each_result_replaces_the_previous_one(page, server):
    enrol_subject(server, "ada", 5)
    sign_in(page)
    expect(submit_task(page, "Identify", [get_photo_path(5, 3)])).to_contain_text("This is ada")
    expect(submit_task(page, "Verify", subject="ada").locator("h2")).to_have_text("Match")
    expect(submit_task(page, "Verify", subject="nobody").locator(".decision")).to_have_count(0)
    expect(page.get_by_role("alert")).to_contain_text("subject")
    expect(submit_task(page, "Verify", [get_photo_path(6)], "ada").locator("h2")).to_have_text("No match")
    expect(submit_task(page, "Identify").locator("h2")).to_have_text("Unknown")


def test_a_dropped_photo_clears_the_result_and_is_measured(page, server):
    enrol_subject(server, "ada", 5)
    sign_in(page)
    expect(submit_task(page, "Identify", [get_photo_path(6)]).locator("h2")).to_have_text("Unknown")
    page.locator("#task").dispatch_event(
        "drop", {"dataTransfer": create_data_transfer(page, encode_image(BLANK_IMAGE))}
    )
    expect(page.locator(".decision")).to_have_count(0)
    expect(page.locator("#photo-inputs li")).to_contain_text(["no face"])
    expect(submit_task(page, "Identify")).to_contain_text(re.compile("Retake.*no face"))


def test_changing_the_subject_id_or_the_task_clears_the_result(page, server):
    enrol_subject(server, "ada", 5)
    sign_in(page)
    for change_form in (lambda: page.get_by_label("Subject id").fill("bo"), lambda: select_task(page, "Enrol")):
        expect(submit_task(page, "Verify", [get_photo_path(5, 3)], "ada").locator("h2")).to_have_text("Match")
        change_form()
        expect(page.locator(".decision")).to_have_count(0)
    expect(page.locator("#photo-inputs li")).to_have_count(0)
    expect(page.get_by_label("Subject id")).to_be_empty()


def test_a_second_capture_replaces_the_probe_and_never_the_reference(page):
    sign_in(page)
    select_task(page, "Compare")
    add_photos(page, [get_photo_path(8)])
    get_button(page, "Start camera").click()
    expect(get_photo_input(page, "Probe").get_by_text("Take photo")).to_be_visible()
    for _ in range(2):
        get_photo_input(page, "Probe").get_by_text("Take photo").press("Enter")
        expect(get_photo_input(page, "Probe").locator("li")).to_contain_text(["Usable"])
    expect(get_photo_input(page, "Reference").locator("li")).to_contain_text(["1.png"])
    expect(submit_task(page, "Compare").locator("h2")).to_have_text("No match")
    add_photos(page, [get_photo_path(CAMERA_SUBJECT, 2)])
    expect(submit_task(page, "Compare").locator("h2")).to_have_text("Match")


def test_a_double_click_counts_once(page, server):
    enrol_subject(server, "ada", 5)
    sign_in(page)
    add_photos(page, [get_photo_path(8)])
    page.get_by_label("Subject id").fill("ada")
    get_button(page, "Verify").dblclick(delay=60)
    expect(page.locator(".decision h2")).to_have_text("No match")
    page.get_by_role("link", name="Subjects").click()
    expect(page.locator("#subjects-view .badge")).to_have_text("active, 1 failure")
    get_button(page, "Suspend ada").dblclick(delay=60)
    expect(get_button(page, "Resume ada")).to_be_enabled()
    assert server.send_request(build_subject_path("ada"))["suspended"]


def test_a_click_during_a_pending_request_sends_nothing_and_shows_an_error(page, server):
    enrol_subject(server, "ada", 5)
    sign_in(page)
    pending_routes = []
    page.route("**/v1/verify", lambda route: pending_routes.append(route))
    add_photos(page, [get_photo_path(5, 3)])
    page.get_by_label("Subject id").fill("ada")
    for _ in range(2):
        get_button(page, "Verify").click()
    expect(page.get_by_role("alert")).to_contain_text("still under way")
    add_photos(page, [get_photo_path(8)])
    (request,) = pending_routes
    request.abort()
    expect(page.get_by_role("alert")).to_have_text("The service cannot be reached.")


def test_a_result_that_arrives_after_the_form_changed_is_not_shown(page, server):
    def change_subject_and_respond(route):
        page.get_by_label("Subject id").fill("bo")
        route.fulfill(json=match)

    enrol_subject(server, "ada", 5)
    match = server.send_form("/v1/verify", probe=get_photo_path(5, 3), subject="ada").body
    sign_in(page)
    page.route("**/v1/verify", change_subject_and_respond)
    add_photos(page, [get_photo_path(5, 3)])
    page.get_by_label("Subject id").fill("ada")
    get_button(page, "Verify").click()
    expect(page.get_by_role("alert")).to_contain_text("changed meanwhile")
    expect(page.locator(".decision")).to_have_count(0)


def test_an_edge_key_cannot_sign_in(page, server, monkeypatch):
    monkeypatch.setenv("FACEROUTE_HOME", str(server.home))
    page.get_by_label("API key").fill(run_cli("keys", "create", "gate", "--role", "edge").stdout)
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("a door's key")


def test_identification_reports_an_empty_gallery(page):
    sign_in(page)
    expect(submit_task(page, "Identify", [get_photo_path(5)])).to_contain_text("Nobody is enrolled yet")


def test_a_dot_is_rejected_as_a_subject_id(page):
    sign_in(page)
    submit_task(page, "Verify", [get_photo_path(5)], subject=".")
    expect(page.get_by_role("alert")).to_contain_text("An id cannot be")


def test_too_many_enrolment_photos_are_rejected(page):
    sign_in(page)
    select_task(page, "Enrol")
    add_photos(page, [get_photo_path(orl_subject, number) for orl_subject in range(1, 12) for number in range(1, 7)])
    expect(page.get_by_role("alert")).to_contain_text("room for 30 photos")


def test_a_revoked_key_is_signed_out(page, server, monkeypatch):
    monkeypatch.setenv("FACEROUTE_HOME", str(server.home))
    suggested_command = page.locator("#sign-in code").inner_text()
    sign_in(page, run_cli(*suggested_command.split()[1:]).stdout)
    run_cli("keys", "revoke", "console")
    page.get_by_role("link", name="Subjects").click()
    expect(page.get_by_role("alert")).to_contain_text("signed out")


@pytest.fixture
def subjects_page(page, server):
    """The Subjects view with the subjects E1, which is locked after four attempts, and E2."""
    enrol_subject(server, "E1", 5)
    enrol_subject(server, "E2", 8)
    for orl_subject in (5, 8, 8, 5):
        server.send_form("/v1/verify", probe=get_photo_path(orl_subject, 3), subject="E1")
    sign_in(page)
    page.get_by_role("link", name="Subjects").click()
    return page


def test_a_subject_is_found_by_its_edited_name(page, subjects_page):
    get_button(page, "Edit E2").click()
    page.get_by_role("dialog").get_by_label("Name").fill("Zoë Müller")
    page.get_by_label("Fields").fill("department: Sales")
    get_button(page, "Save").click()
    expect(page.locator(".details").last).to_contain_text("department: Sales")
    expect(page.locator("#subjects-status")).to_have_text("2 subjects")
    page.get_by_label("Name or id").fill("MULL zoe")
    expect(page.get_by_role("rowheader")).to_have_text(["E2"])


def test_subjects_are_filtered_by_state(page, subjects_page):
    page.get_by_label("State").select_option("Locked")
    expect(page.get_by_role("rowheader")).to_have_text(["E1"])


def test_the_attempts_of_a_subject_are_filtered_and_exported(page, subjects_page):
    get_button(page, "Attempts E1").click()
    outcomes = page.locator("#attempts-view .badge")
    expect(outcomes).to_have_text(["Refused", "No match", "No match", "Match", "Enrolled"])
    page.get_by_role("combobox", name="Outcome").select_option("No match")
    expect(outcomes).to_have_count(2)
    with page.expect_download() as export:
        get_button(page, "Export CSV").click()
    assert export.value.path().read_text("utf-8-sig").count(",no_match,") == 2


def test_a_still_image_fails_the_liveness_challenge(page, server):
    enrol_subject(server, "ada", CAMERA_SUBJECT)
    sign_in(page)
    page.get_by_label("Subject id").fill("ada")
    get_button(page, "Start camera").click()
    get_button(page, "Verify with head turns").click()
    expect(page.locator("#prompt")).to_contain_text("Turn to your")
    expect(page.locator("#outcome")).to_contain_text("liveness check failed", timeout=60_000)


def create_data_transfer(page, content):
    script = """text => {
        const transfer = new DataTransfer();
        transfer.items.add(new File([Uint8Array.from(atob(text), byte => byte.charCodeAt())], "dropped.png"));
        return transfer;
    }"""
    return page.evaluate_handle(script, encode_base64(content))


def test_an_id_with_html_stays_text_from_enrolment_to_erasure(page, server):
    enrol_subject(server, "ada", 5)
    sign_in(page)
    outcome = submit_task(page, "Enrol", [get_photo_path(5, 3), get_photo_path(5, 4)], HTML_SUBJECT_ID)
    expect(outcome).to_contain_text(f"{HTML_SUBJECT_ID} now has 2 photos")
    expect(outcome).to_contain_text("enrolled as ada too")
    for _ in range(2):
        server.send_form("/v1/verify", probe=get_photo_path(6), subject=HTML_SUBJECT_ID)

    page.get_by_role("link", name="Subjects").click()
    expect(page.get_by_role("rowheader")).to_have_text([HTML_SUBJECT_ID, "ada"])
    expect(page.locator("#subjects-view .badge")).to_have_text([re.compile(r"locked until \d"), "active"])
    for action, state in (("Unlock", "active"), ("Suspend", "suspended"), ("Resume", "active")):
        get_button(page, f"{action} {HTML_SUBJECT_ID}").click()
        expect(page.locator("#subjects-view .badge")).to_have_text([state, "active"])
        assert server.send_request(build_subject_path(HTML_SUBJECT_ID))["suspended"] == (state == "suspended")

    get_button(page, f"Erase {HTML_SUBJECT_ID}").click()
    expect(page.get_by_role("dialog")).to_contain_text(HTML_SUBJECT_ID)
    get_button(page, "Erase for good").click()
    expect(page.get_by_role("rowheader")).to_have_text(["ada"])
    expect(page.locator("#subjects-view tbody")).not_to_contain_text(HTML_SUBJECT_ID)
    expect(page.locator("#subjects-status")).to_contain_text("still enrolled as ada.")
    assert server.send_request(build_subject_path(HTML_SUBJECT_ID)).status == 404


def test_escape_and_enter_cancel_an_erasure_even_after_a_confirmed_one(page, subjects_page, server):
    get_button(page, "Erase E2").click()
    get_button(page, "Erase for good").click()
    expect(page.get_by_role("rowheader")).to_have_text(["E1"])
    for keyboard_key in ("Escape", "Enter"):
        get_button(page, "Erase E1").click()
        page.keyboard.press(keyboard_key)
        expect(page.locator("#subjects-view")).to_have_attribute("aria-busy", "false")
    assert server.send_request(build_subject_path("E1")).status == 200


def test_the_charts_follow_the_ledger_and_compute_accuracy_from_feedback_only(page, server):
    page.clock.install()
    enrol_subject(server, "ada", 5)
    sign_in(page)
    submit_task(page, "Verify", [get_photo_path(5, 3)], "ada")
    route = page.locator(".steps strong").last.inner_text()
    get_button(page, "Different people").click()
    expect(page.locator("#outcome")).to_contain_text("Recorded")

    page.get_by_role("link", name="Routes").click()
    expect(page.locator("#accuracy tr", has=page.get_by_text(route, exact=True))).to_contain_text("0% (0 of 1)")
    expect(page.locator("#agreement")).not_to_contain_text("0 of 1")
    for _ in range(3):
        server.send_form("/v1/verify", probe=get_photo_path(5, 4), subject="ada", route="pca")
    page.clock.fast_forward("01:00")
    expect(page.locator("#traffic [title^='pca']").last).to_be_visible()
    summary = server.send_request("/v1/routes")
    expect(page.locator("#totals dd").first).to_have_text(str(summary["decisions"]))
    expect(page.locator("#false-matches")).to_contain_text("100% (1 of 1)")
    expect(page.locator("#gallery-fmr")).to_contain_text("once 20 people")
    expect(page.locator("#cost strong")).to_have_text([f"{row['milliseconds']:.1f} ms" for row in summary["routes"]])


def test_a_verify_key_sees_decisions_but_no_scores_or_subjects(page, server, monkeypatch):
    monkeypatch.setenv("FACEROUTE_HOME", str(server.home))
    enrol_subject(server, "ada", 5)
    sign_in(page, run_cli("keys", "create", "application").stdout)
    expect(page.get_by_role("link")).to_have_text(["Check"])
    expect(page.get_by_role("radio", name="Enrol")).to_have_count(0)
    outcome = submit_task(page, "Verify", [get_photo_path(5, 3)], "ada")
    expect(outcome.locator("h2")).to_have_text("Match")
    expect(outcome).not_to_contain_text(re.compile("LLR|undefined|NaN"))
    expect(submit_task(page, "Identify")).to_contain_text("This is ada")
    expect(outcome).not_to_contain_text(re.compile("LLR|undefined|NaN"))
