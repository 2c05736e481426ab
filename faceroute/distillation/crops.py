"""Select the training photos for distillation, and align their faces."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from joblib import Parallel, cpu_count, delayed

from faceroute.arrays import Array
from faceroute.datasets.photos import Sample, list_photos, read_dataset
from faceroute.datasets.split import split_subjects
from faceroute.errors import InvalidDataset, PhotoTooLarge, UnreadablePhoto
from faceroute.faces.face import CROP_SIZE
from faceroute.faces.photo import Photo
from faceroute.pipeline.extractor import Extractor, ExtractorConfig
from faceroute.training.progress import Progress

MIN_TRAINING_FACES = 16
SPLIT_FRACTIONS = {"fit": 0.8, "held_out": 0.2}


def split_training_and_validation(
    dataset_path: Path, validation_path: Path | None, seed: int
) -> tuple[list[Path], list[Sample]]:
    """Return the training photos in `dataset_path` and the validation samples. No photo is in both.

    The validation set is `validation_path`, and the training photos then need no labels. If that is None, it is a
    fifth of the dataset's subjects, drawn with `seed`. Raise `InvalidDataset` if a dataset cannot be read or split.
    """
    if validation_path:
        validation_samples = read_dataset(validation_path)
    else:
        validation_samples = split_subjects(read_dataset(dataset_path), SPLIT_FRACTIONS, seed)["held_out"]
    if validation_path and dataset_path.is_dir():
        paths = list_photos(dataset_path)
    else:
        paths = [sample.path for sample in read_dataset(dataset_path)]
    excluded_paths = {sample.path.resolve() for sample in validation_samples}
    return [path for path in paths if path.resolve() not in excluded_paths], validation_samples


def extract_aligned_crops(paths: Sequence[Path], detector: str, progress: Progress) -> Array:
    """Return the faces that `detector` finds in the photos `paths`, as N x 112 x 112 x 3 uint8 RGB.

    Photos that give no face are reported to `progress`. Raise `InvalidDataset` if there are too few faces.
    """
    extractor = Extractor(ExtractorConfig(detector))

    def extract_crop(index: int, path: Path) -> Array | str:
        try:
            face = extractor.extract_probe(Photo(path)).face
        except (UnreadablePhoto, PhotoTooLarge) as error:
            return str(error)
        if face is None:
            return f"no face was found in {path}"
        # Outside the photo, the descriptor `tiny` replicates the border and `arcface` pads with black. The student is
        # trained on both.
        return face.crop if index % 2 else face.crop_with_black_border()

    jobs = (delayed(extract_crop)(index, path) for index, path in enumerate(paths))
    results = Parallel(cpu_count(), backend="threading", return_as="generator")(jobs)
    crops = np.empty((len(paths), CROP_SIZE, CROP_SIZE, 3), np.uint8)
    face_count = 0
    for result in progress.track_items(results, len(paths), "Aligning faces"):
        if isinstance(result, str):
            progress.print_skipped([result])
        else:
            crops[face_count] = result
            face_count += 1
    if face_count < MIN_TRAINING_FACES:
        raise InvalidDataset(f"distillation needs at least {MIN_TRAINING_FACES} faces for training, got {face_count}")
    return crops[:face_count]
