"""Videos and frame sequences as probes, and identification of every subject in them."""

import json
from itertools import repeat

import numpy as np
import pytest
from support import get_photo_path, list_decisions, run_cli
from videos import (
    EMPTY_FRAME,
    add_rotation_tag,
    encode_video,
    render_approach,
    render_head_turns,
    render_standing_subjects,
    write_video,
)

import faceroute
from faceroute import errors
from faceroute.faces import clips

QUEUE_SUBJECTS = (22, 24, 30, 38)
QUEUE_FRAMES = [render_standing_subjects((subject, 2, 320)) for subject in QUEUE_SUBJECTS for _ in range(8)]
SIDE_BY_SIDE_FRAMES = [render_standing_subjects((22, 2, 180), (30, 2, 460))] * 8
STAND_AND_LEAVE_FRAMES = [render_standing_subjects((22, 2, 320))] * 40 + [EMPTY_FRAME] * 8
#: The frames, and the expected `others` count by identified subject. None is the subject who is not enrolled.
SCENES = {
    "approach": ([*render_approach(22), *render_approach(30)], {"22": 0, "30": 0}),
    "queue": (QUEUE_FRAMES, {"22": 0, "24": 0, "30": 0, None: 0}),
    "side by side": (SIDE_BY_SIDE_FRAMES, {"22": 1, "30": 1}),
    "tailgating": ([render_standing_subjects((38, 1.3, 520), (24, 2, 280))] * 8, {"24": 1, None: 1}),
    "repeated reappearance": (STAND_AND_LEAVE_FRAMES * 3, {"22": 0}),
}


@pytest.fixture
def gallery(local_gallery):
    for subject in (22, 24, 30):
        local_gallery.enrol(str(subject), get_photo_path(subject))
    return local_gallery


@pytest.fixture(scope="module")
def approach_avi():
    return encode_video(render_approach(22), "avi", "mjpeg")


@pytest.mark.parametrize("scene", SCENES)
def test_each_subject_in_a_clip_is_identified_once(gallery, scene):
    frames, expected_others = SCENES[scene]
    passages = list(gallery.identify_each(faceroute.Clip(frames)))
    assert len(passages) == len(expected_others)
    assert {passage.subject: passage.others for passage in passages} == expected_others
    assert len(list_decisions(gallery)) == len(expected_others)


def test_the_identify_command_prints_a_line_for_each_subject(gallery, tmp_path):
    result = run_cli("identify", write_video(tmp_path / "fichier 100%d.mp4", QUEUE_FRAMES), "--json")
    records = [json.loads(line) for line in result.stdout.splitlines()]
    assert result.exit_code == 0
    assert [record["decision"] for record in records] == ["identified", "identified", "identified", "unknown"]
    assert (records[1]["first_seen"], records[1]["last_seen"]) == (0.8, 1.5)
    assert 200 < records[1]["box"][0] < 300


def test_the_identify_command_exits_with_3_for_a_video_without_faces(gallery, tmp_path):
    assert run_cli("identify", write_video(tmp_path / "empty.mp4", [EMPTY_FRAME] * 3)).exit_code == 3


@pytest.mark.parametrize(
    ("file_name", "codec"), [("a.mp4", "mpeg4"), ("a.mov", "mpeg4"), ("a.avi", "mjpeg"), ("a.mkv", "mpeg4")]
)
def test_a_video_is_one_attempt_on_its_best_frame(gallery, tmp_path, file_name, codec):
    video_path = write_video(tmp_path / file_name, render_approach(22), codec)
    result = gallery.verify(video_path, "22")
    assert result
    assert result.quality.face_size > 150
    assert not gallery.verify(video_path.read_bytes(), "30")
    assert len(list_decisions(gallery)) == 2


def test_two_simultaneous_subjects_in_a_clip_cause_a_retake(offline):
    result = offline.verify(faceroute.Clip(SIDE_BY_SIDE_FRAMES), get_photo_path(22))
    assert result.decision == "retake"
    assert "several faces" in result.reasons[0]


def test_only_one_of_several_consecutive_subjects_in_a_clip_is_scored(offline):
    results = [offline.verify(faceroute.Clip(QUEUE_FRAMES), get_photo_path(subject)) for subject in QUEUE_SUBJECTS]
    assert sum(map(bool, results)) == 1


def test_a_rotation_tag_is_applied(offline):
    rotated_frame = np.rot90(render_standing_subjects((22, 2, 200)))
    probe = offline.probe(add_rotation_tag(encode_video([rotated_frame] * 3)))
    assert offline.verify(probe, get_photo_path(22))
    assert "turn" not in probe.treatments
    assert 100 < probe.box[0] < 200


def test_a_truncated_video_is_rejected(offline, approach_avi):
    mp4 = encode_video(render_approach(22))
    for truncated in (approach_avi[: len(approach_avi) // 3], approach_avi[:40], mp4[:3000]):
        with pytest.raises(errors.UnreadablePhoto, match="corrupt"):
            offline.probe(truncated)


def test_an_empty_clip_is_rejected(offline):
    with pytest.raises(errors.UnreadablePhoto, match="no frames"):
        offline.probe(faceroute.Clip([]))


@pytest.mark.parametrize(
    ("frames", "rate", "expected_message"),
    [("a.mp4", 10, "frames must be .* got str"), ([], 0, "rate must be .* got 0"), ([], np.nan, "got nan")],
)
def test_an_invalid_clip_argument_is_named(frames, rate, expected_message):
    with pytest.raises(errors.UnreadablePhoto, match=expected_message):
        faceroute.Clip(frames, rate)


def test_a_clip_past_the_frame_count_limit_is_rejected(offline, approach_avi, monkeypatch):
    monkeypatch.setattr(clips, "MAX_CLIP_FRAMES", 20)
    for source in (approach_avi, faceroute.Clip(repeat(EMPTY_FRAME))):
        with pytest.raises(errors.PhotoTooLarge, match="too long"):
            offline.probe(source)


def test_a_frame_past_the_pixel_limit_is_rejected(offline):
    with pytest.raises(errors.PhotoTooLarge, match="16 megapixels"):
        offline.probe(faceroute.Clip([np.zeros((4000, 4100), np.uint8)]))


def test_a_playlist_is_rejected(offline, tmp_path):
    write_video(tmp_path / "other.mp4", render_approach(22))
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    for read_video in (offline.probe, clips.open_video):
        with pytest.raises(errors.UnreadablePhoto):
            read_video(tmp_path / "list.mp4")


@pytest.mark.parametrize(("rate", "expected_stride"), [(5, 1), (10, 1), (15, 2), (30, 3), (60, 6)])
def test_a_clip_in_memory_is_subsampled_like_a_file(rate, expected_stride):
    frames = [np.full((48, 64), 128, np.uint8)] * 30
    expected_timestamps = [index / rate for index in range(0, 30, expected_stride)]
    for clip in (faceroute.Clip(frames, rate), clips.VideoClip(encode_video(frames, rate=rate))):
        assert [timestamp for timestamp, _ in clip.iterate_frames("the clip")] == pytest.approx(expected_timestamps)


def test_a_challenge_response_with_one_frame_for_each_pose_passes_at_any_rate(local_gallery):
    local_gallery.enrol("ada", get_photo_path(26))
    challenge = local_gallery.challenge("ada")
    clip = faceroute.Clip(render_head_turns(challenge.turns, 26), rate=30)
    assert local_gallery.verify(clip, "ada", challenge=challenge.id)


def test_a_challenge_response_in_a_variable_rate_file_passes(local_gallery):
    local_gallery.enrol("ada", get_photo_path(26))
    challenge = local_gallery.challenge("ada")
    frames = render_head_turns(challenge.turns, 26)
    video = encode_video(frames, "webm", "libvpx", 60, frame_indices=[20 * index for index in range(len(frames))])
    assert local_gallery.verify(video, "ada", challenge=challenge.id)
