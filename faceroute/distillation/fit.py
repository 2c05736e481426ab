"""The training loop of distillation."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from joblib import cpu_count

from faceroute.arrays import Array
from faceroute.distillation.network import Student, export_student, load_weights
from faceroute.distillation.teacher import Teacher
from faceroute.distillation.views import ViewSampler
from faceroute.errors import InvalidConfig
from faceroute.training.progress import Progress

CHECKPOINT_COUNT = 10
#: The number of views on which the batch normalization statistics of loaded weights are estimated.
STATISTICS_BATCH_SIZE = 256
WARMUP_FRACTION = 0.02
DECAY_FRACTION = 0.75


@dataclass(frozen=True)
class TrainingSettings:
    """The hyperparameters of one run."""

    #: The total number of augmented views to train on.
    view_count: int
    batch_size: int
    learning_rate: float
    seed: int
    #: The ONNX file of the initial weights, or None for random weights.
    initial_weights: Path | None
    #: Whether to load the last layer too. That is valid only if it may have been trained with the same teacher.
    keep_head: bool


@dataclass(frozen=True)
class Checkpoint:
    """The state of the student during a run."""

    #: The number of views that it has been trained on.
    view_count: int
    #: The mean cosine distance to the teacher since the previous checkpoint.
    loss: float
    #: The student in ONNX format.
    model: bytes


def train_student(
    crops: Array, teacher: Teacher, settings: TrainingSettings, progress: Progress
) -> Iterator[Checkpoint]:
    """Train a student to imitate `teacher` on augmented views of `crops`, and yield a checkpoint after each tenth.

    `crops` comes from `extract_aligned_crops`. Raise `ModelUnavailable` if the initial weights in `settings` cannot be
    loaded, and `InvalidConfig` if the loss diverges.
    """
    torch.manual_seed(settings.seed)
    torch.set_num_threads(min(torch.get_num_threads(), cpu_count()))
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    progress.print_message(f"Training on {len(crops)} faces, on {device}")
    sampler = ViewSampler(torch.from_numpy(crops).to(device))
    student = Student(embedding_size=teacher(crops[:1]).shape[1]).to(device)
    if settings.initial_weights:
        _, statistics_batch = sampler.sample_batch(STATISTICS_BATCH_SIZE)
        load_weights(student, settings.initial_weights, statistics_batch, settings.keep_head)
    student.train()
    optimizers = _build_optimizers(student, settings.learning_rate, device)
    step_count = math.ceil(settings.view_count / settings.batch_size)
    losses = []
    for step in progress.track_items(range(step_count), step_count, "Distilling"):
        teacher_inputs, student_inputs = sampler.sample_batch(settings.batch_size)
        targets = torch.from_numpy(teacher(teacher_inputs.cpu().contiguous().numpy())).to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            embeddings = student(student_inputs.contiguous(memory_format=torch.channels_last))
        loss = 1 - torch.cosine_similarity(embeddings.float(), targets).mean()
        if not loss.isfinite():
            raise InvalidConfig(
                f"the loss is not finite at step {step}; use a learning rate below {settings.learning_rate:g}, "
                "or check the teacher"
            )
        student.zero_grad()
        loss.backward()
        learning_rate = settings.learning_rate * _compute_schedule_factor((step + 0.5) / step_count)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = learning_rate
            optimizer.step()
        losses.append(loss.item())
        if (step + 1) * CHECKPOINT_COUNT // step_count > step * CHECKPOINT_COUNT // step_count:
            yield Checkpoint((step + 1) * settings.batch_size, sum(losses) / len(losses), export_student(student))
            losses = []


def _build_optimizers(student: Student, learning_rate: float, device: torch.device) -> list[torch.optim.Optimizer]:
    if device.type != "cuda":
        # Muon computes in bfloat16, which on most CPUs takes longer than the rest of a step.
        return [torch.optim.AdamW(student.parameters(), learning_rate, weight_decay=0)]
    matrices = [parameter for parameter in student.parameters() if parameter.ndim == 2]
    other_parameters = [parameter for parameter in student.parameters() if parameter.ndim != 2]
    return [
        torch.optim.Muon(matrices, learning_rate, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(other_parameters, learning_rate, weight_decay=0),
    ]


def _compute_schedule_factor(completed_fraction: float) -> float:
    """Return the learning rate multiplier: a linear warm-up, a plateau at 1, and a linear decay to zero."""
    return min(completed_fraction / WARMUP_FRACTION, 1, (1 - completed_fraction) / DECAY_FRACTION)
