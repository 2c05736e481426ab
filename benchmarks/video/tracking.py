"""Identification in synthetic videos of MUCT's subjects: accuracy, time per frame against OpenCV, and memory."""

import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import cycle, islice, repeat
from pathlib import Path

import cv2
import numpy as np
import psutil

import faceroute
from benchmarks.common.arguments import add_bundles_argument, add_data_argument
from benchmarks.common.datasets import group_paths_by_subject, read_held_out_half
from benchmarks.common.isolation import open_temporary_gallery
from benchmarks.common.peers import prepare_peer_models
from benchmarks.common.tables import Rows, print_table
from benchmarks.video.synthesis import (
    FRAME_HEIGHT,
    FRAME_WIDTH,
    FRAMES_PER_SECOND,
    Placement,
    render_approaches,
    render_frame,
    render_queue,
    write_video,
)
from faceroute.arrays import Array
from faceroute.edge.frames import open_source
from faceroute.faces.photo import Photo
from faceroute.pipeline.tracking import track_subjects

ENROLLED_SUBJECT_COUNT = 20
#: The first photo of a MUCT subject whose lighting differs from that of the enrolled photo.
PROBE_PHOTO_INDEX = 5
APPROACH_VIDEO = "Walking up"
QUEUE_VIDEO = "A queue"
OPENCV_FRAME_STRIDE = 20
#: The memory test repeats the first `LOOP_FRAME_COUNT` frames of a video up to `STREAM_FRAME_COUNT` frames.
LOOP_FRAME_COUNT = 130
STREAM_FRAME_COUNT = 10_000


def add_arguments(parser: ArgumentParser) -> None:
    add_data_argument(parser)
    add_bundles_argument(parser)


def run_benchmark(arguments: Namespace) -> None:
    paths_by_subject = group_paths_by_subject(read_held_out_half(arguments.data_directory, "muct"))
    enrolled_ids = list(paths_by_subject)[:ENROLLED_SUBJECT_COUNT]
    photos = [Photo(paths[PROBE_PHOTO_INDEX]).get_pixels() for paths in paths_by_subject.values()]
    with tempfile.TemporaryDirectory() as directory:
        videos = {}
        expected_ids = {}
        for title, subject_count, frames in render_videos(photos[: len(enrolled_ids)], photos[len(enrolled_ids) :]):
            videos[title] = write_video(Path(directory, f"{title}.mp4"), frames)
            expected_ids[title] = enrolled_ids[:subject_count]
        for bundle_name in arguments.bundles:
            with open_temporary_gallery(bundle_name) as gallery:
                for subject_id in enrolled_ids:
                    gallery.enrol(subject_id, paths_by_subject[subject_id][0])
                print_table(f"{bundle_name}: identifications", build_accuracy_table(gallery, videos, expected_ids))
                print_table(f"{bundle_name}: time per frame", build_latency_table(gallery, videos))
                print_table(f"{bundle_name}: resident MB", build_memory_table(gallery, videos[APPROACH_VIDEO]))


def render_videos(enrolled: list[Array], impostors: list[Array]) -> list[tuple[str, int, Iterable[Array]]]:
    """Return each video's title, how many of the first `enrolled` photos it shows, and its frames."""
    side_by_side = render_frame(Placement(enrolled[0], 650, 380), Placement(enrolled[1], 650, 900))
    one_behind = render_frame(Placement(enrolled[1], 480, 1000), Placement(enrolled[0], 700, 560))
    return [
        (APPROACH_VIDEO, len(enrolled), render_approaches(enrolled)),
        (QUEUE_VIDEO, len(enrolled), render_queue(enrolled, 22)),
        ("Side by side", 2, repeat(side_by_side, 30)),
        ("One behind the other", 2, repeat(one_behind, 20)),
        ("Standing for 16 s", 1, render_queue(enrolled[:1], 16 * FRAMES_PER_SECOND)),
        ("Impostors in a queue", 0, render_queue(impostors, 8)),
    ]


def build_accuracy_table(
    gallery: faceroute.Gallery, videos: dict[str, Path], expected_ids: dict[str, list[str]]
) -> Rows:
    yield ["Video", "Enrolled subjects in it", "Identified exactly once", "Misidentified", "Unknown or retake"]
    for title, video in videos.items():
        expected = expected_ids[title]
        identified = [result.subject for result in gallery.identify_each(video)]
        once_count = sum(identified.count(subject_id) == 1 for subject_id in expected)
        wrong_count = sum(subject_id is not None and subject_id not in expected for subject_id in identified)
        yield [title, str(len(expected)), str(once_count), str(wrong_count), str(identified.count(None))]


def measure_opencv_milliseconds(video: Path) -> float:
    """Return OpenCV's mean time to decode a frame and embed its faces, over every `OPENCV_FRAME_STRIDE`th frame."""
    models_directory = prepare_peer_models()
    capture = cv2.VideoCapture(str(video))
    detector = cv2.FaceDetectorYN.create(
        f"{models_directory}/face_detection_yunet_2023mar.onnx", "", (FRAME_WIDTH, FRAME_HEIGHT), 0.6
    )
    recognizer = cv2.FaceRecognizerSF.create(f"{models_directory}/face_recognition_sface_2021dec.onnx", "")
    durations = []
    while all(capture.grab() for _ in range(OPENCV_FRAME_STRIDE - 1)):
        start_time = time.perf_counter()
        has_frame, frame = capture.read()
        if not has_frame:
            break
        _, faces = detector.detect(frame)
        if faces is not None:
            for face in faces:
                recognizer.feature(recognizer.alignCrop(frame, face))
        durations.append(time.perf_counter() - start_time)
    return 1000 * float(np.mean(durations[1:]))  # The first frame is a warm-up.


def build_latency_table(gallery: faceroute.Gallery, videos: dict[str, Path]) -> Rows:
    yield ["Video", "faceroute's ms per frame", "OpenCV's", "Times OpenCV"]
    for title in (APPROACH_VIDEO, QUEUE_VIDEO):
        frame_count = cv2.VideoCapture(str(videos[title])).get(cv2.CAP_PROP_FRAME_COUNT)
        start_time = time.perf_counter()
        list(gallery.identify_each(videos[title]))
        faceroute_ms = 1000 * (time.perf_counter() - start_time) / frame_count
        opencv_ms = measure_opencv_milliseconds(videos[title])
        yield [title, f"{faceroute_ms:.1f}", f"{opencv_ms:.1f}", f"{opencv_ms / faceroute_ms:.1f}"]


def build_memory_table(gallery: faceroute.Gallery, video: Path) -> Rows:
    """Identify the subjects of a long stream, and sample the resident set size after a tenth of it and at its end."""
    with closing(open_source(str(video))) as source:
        frames = [np.asarray(source.read()) for _ in range(LOOP_FRAME_COUNT)]
    megabytes = {}

    def iterate_frames() -> Iterator[tuple[float, Photo]]:
        for frame_count, frame in enumerate(islice(cycle(frames), STREAM_FRAME_COUNT), 1):
            if frame_count in (STREAM_FRAME_COUNT // 10, STREAM_FRAME_COUNT):
                megabytes[frame_count] = psutil.Process().memory_info().rss / 1e6
            yield frame_count / FRAMES_PER_SECOND, Photo(frame.copy())

    extractor = gallery.verifier.extractor
    for track in track_subjects(extractor, iterate_frames()):
        gallery.identify(track.extract_probe(extractor))
    yield [f"{frame_count:,} frames" for frame_count in megabytes]
    yield [f"{value:.0f}" for value in megabytes.values()]
