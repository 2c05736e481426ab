"""Fit each detector's pose model on all of Pointing'04, and overwrite faceroute/quality/pose.json."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

import faceroute.quality
from benchmarks.common.arguments import add_data_argument
from benchmarks.quality.pose import fit_pose_model, load_detector_data

POSE_MODELS_PATH = Path(faceroute.quality.__file__).with_name("pose.json")


def add_arguments(parser: ArgumentParser) -> None:
    add_data_argument(parser)


def run_benchmark(arguments: Namespace) -> None:
    models = {}
    for data in load_detector_data(arguments.data_directory):
        model = fit_pose_model(data.training_set.features, data.training_set.angles, data.zero_pitch_features)
        models[data.detector_name] = model.tolist()
    POSE_MODELS_PATH.write_text(json.dumps(models) + "\n")
    print(f"Wrote {POSE_MODELS_PATH}")
