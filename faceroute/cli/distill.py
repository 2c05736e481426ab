"""The `distill` command."""

import json
import os
from importlib.util import find_spec
from pathlib import Path

import click

from faceroute.cli import options
from faceroute.cli.output import print_table
from faceroute.faces.tiny_network import TINY_WEIGHTS_PATH
from faceroute.parts import Spec
from faceroute.runtime.files import write_atomically
from faceroute.runtime.models import resolve_model_path

NEW_HEAD_LEARNING_RATE = 2e-3
# For a network whose output is already in the teacher's embedding space.
FINE_TUNING_LEARNING_RATE = 1e-4


@click.command("distill")
@click.argument("data_path", metavar="DATA", type=options.PATH)
@click.option(
    "--out",
    "output_path",
    type=options.FILE,
    required=True,
    help="The ONNX file to write. It is rewritten after each tenth of the run.",
)
@click.option(
    "--teacher", "teacher_file", metavar="FILE", help="The ArcFace-style ONNX model to imitate.  [default: SFace]"
)
@click.option(
    "--channels",
    "channel_order",
    type=click.Choice(["rgb", "bgr"]),
    default="rgb",
    show_default=True,
    help="The channel order of the teacher's input.",
)
@click.option(
    "--values",
    "value_range",
    type=(float, float),
    metavar="BLACK WHITE",
    help="The teacher's input values for black and white.  [default: inferred from its graph]",
)
@click.option(
    "--start",
    "initial_weights",
    metavar="WEIGHTS",
    default="shipped",
    show_default=True,
    help="The initial weights: `shipped`, `scratch`, or the output file of an earlier run.",
)
@click.option(
    "--judge-on",
    "validation_path",
    type=options.PATH,
    help="Validate on this dataset of other subjects. DATA then needs no labels.  "
    "[default: a fifth of DATA's subjects]",
)
@click.option(
    "--views",
    "view_count",
    type=click.IntRange(1),
    metavar="N",
    default=200_000,
    show_default=True,
    help="The total number of augmented images to train on. A new teacher or `scratch` needs millions.",
)
@click.option(
    "--batch",
    "batch_size",
    type=click.IntRange(8),
    metavar="N",
    default=128,
    show_default=True,
    help="The number of images in each training step.",
)
@click.option(
    "--learning-rate",
    type=click.FloatRange(0, 1, min_open=True),
    metavar="RATE",
    help=f"The learning rate.  [default: {FINE_TUNING_LEARNING_RATE}, or {NEW_HEAD_LEARNING_RATE} from `scratch`, and "
    "from `shipped` with a new teacher]",
)
@click.option(
    "--detector",
    metavar="NAME",
    default="yunet",
    show_default=True,
    help="The face detector that the bundle will use. `mtcnn` needs no download.",
)
@click.option(
    "--seed",
    type=click.IntRange(0),
    metavar="N",
    default=0,
    show_default=True,
    help="The random seed for the validation subjects, the initial weights and the augmentation.",
)
@click.option("--replace", is_flag=True, help="Overwrite an existing output file.")
def distill_network(
    data_path: Path,
    output_path: Path,
    teacher_file: str | None,
    channel_order: str,
    value_range: tuple[float, float] | None,
    initial_weights: str,
    validation_path: Path | None,
    view_count: int,
    batch_size: int,
    learning_rate: float | None,
    detector: str,
    seed: int,
    replace: bool,
) -> None:
    """Train the small network to imitate a large one on your own photos.

    DATA is a directory with one subdirectory per subject, or a CSV file with the columns `path` and `person`. This
    command needs PyTorch, which the extra `faceroute[distill]` installs.
    """
    if not find_spec("torch"):
        raise click.UsageError("distill needs PyTorch; install faceroute with the extra [distill]")
    _prepare_output_path(output_path, teacher_file, replace)
    # PyTorch reads this on import. Its threads would otherwise busy-wait, and be many times slower on a loaded machine.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    from faceroute.distillation import validation
    from faceroute.distillation.crops import extract_aligned_crops, split_training_and_validation
    from faceroute.distillation.fit import TrainingSettings, train_student
    from faceroute.distillation.teacher import Teacher
    from faceroute.training.progress import Progress

    progress = Progress(visible=True)
    training_photos, validation_samples = split_training_and_validation(data_path, validation_path, seed)
    teacher_spec: Spec = {"part": "sface"}
    if teacher_file:
        teacher_spec = {"part": "arcface", "file": teacher_file, "channels": channel_order, "values": value_range}
    # The baselines are evaluated first, so that an invalid teacher or validation set fails before training starts.
    evaluations = {
        name: validation.evaluate_descriptor(validation_samples, spec, detector, progress)
        for name, spec in {"teacher": teacher_spec, **validation.SHIPPED_DESCRIPTORS}.items()
    }

    weights_path, keep_head = _resolve_initial_weights(initial_weights, teacher_file)
    if learning_rate is None:
        learning_rate = FINE_TUNING_LEARNING_RATE if keep_head else NEW_HEAD_LEARNING_RATE
    settings = TrainingSettings(view_count, batch_size, learning_rate, seed, weights_path, keep_head)
    crops = extract_aligned_crops(training_photos, detector, progress)
    for checkpoint in train_student(crops, Teacher(teacher_spec), settings, progress):
        write_atomically(output_path, checkpoint.model)
        progress.print_message(f"{checkpoint.view_count} views: loss {checkpoint.loss:.4f}")
    click.echo(f"Wrote {output_path}\n")

    model_file = str(output_path.resolve())
    student_spec: Spec = {"part": "arcface", "file": model_file}
    evaluations["new"] = validation.evaluate_descriptor(validation_samples, student_spec, detector, progress)
    rows = [["Network", f"True accepts at FMR {validation.FMR:g}", "Separation"]]
    for name, evaluation in evaluations.items():
        rows.append([name, f"{evaluation.true_accept_rates.mean():.1%}", f"{evaluation.separation:.2f}"])
    print_table(rows, "On held-out subjects")
    shipped_evaluations = [evaluations[name] for name in validation.SHIPPED_DESCRIPTORS]
    click.echo(validation.summarize_comparison(evaluations["new"], shipped_evaluations))
    click.echo(f'In a config: descriptor = {{ part = "arcface", file = {json.dumps(model_file, ensure_ascii=False)} }}')


def _prepare_output_path(output_path: Path, teacher_file: str | None, replace: bool) -> None:
    """Raise `UsageError` if `output_path` must not be overwritten. Otherwise create its directory."""
    if output_path.exists():
        if not replace:
            raise click.UsageError(f"{output_path} exists; choose another path, or pass --replace")
        if output_path.samefile(TINY_WEIGHTS_PATH):
            raise click.UsageError(f"--out {output_path} is the shipped network; choose another path")
        if teacher_file and output_path.samefile(resolve_model_path(teacher_file)):
            raise click.UsageError(f"--out {output_path} is the teacher; choose another path")
    output_path.parent.mkdir(parents=True, exist_ok=True)


def _resolve_initial_weights(initial_weights: str, teacher_file: str | None) -> tuple[Path | None, bool]:
    """Return the weights file for the value of `--start`, and whether its output layer is kept."""
    if initial_weights == "scratch":
        return None, False
    if initial_weights == "shipped":
        # The shipped output layer maps to SFace's embedding space, and is useless for another teacher.
        return TINY_WEIGHTS_PATH, not teacher_file
    return Path(initial_weights), True
