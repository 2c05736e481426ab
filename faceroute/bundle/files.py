"""Read and write a bundle's directory, which holds JSON and plain arrays, and never a pickle."""

import io
import json
import os
import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from faceroute import parts
from faceroute.arrays import Array
from faceroute.bundle.earlier_formats import upgrade_bundle
from faceroute.bundle.model import BUNDLE_FORMAT, Bundle, compute_fingerprint
from faceroute.calibration.model import Calibration, PiecewiseLinearBasis
from faceroute.errors import InvalidBundle
from faceroute.quality.gate import Gate
from faceroute.quality.plugins import get_measure_names
from faceroute.recognizers.contracts import get_descriptor_keys
from faceroute.recognizers.gallery_projection import GalleryProjection
from faceroute.recognizers.route import Route
from faceroute.recognizers.scorer import Scorer
from faceroute.selector.cascade import RouteThresholds
from faceroute.selector.model import Forest
from faceroute.selector.policy import Costs
from faceroute.selector.treatments import ExpectedGainPolicy

MANIFEST_FILE_NAME = "bundle.json"
ARRAYS_FILE_NAME = "arrays.npz"
COSTS_FILE_NAME = "costs.json"
SHIPPED_BUNDLES_DIRECTORY = Path(__file__).parents[1] / "data" / "bundles"
SHIPPED_BUNDLE_NAMES = ("default", "offline")

Record = TypeVar("Record", PiecewiseLinearBasis, Calibration, Forest, GalleryProjection)


def resolve_bundle_directory(name_or_path: str | os.PathLike[str]) -> Path:
    """Return a bundle's directory. A string that names a shipped bundle selects it; `./default` is a path."""
    if name_or_path in SHIPPED_BUNDLE_NAMES:
        return SHIPPED_BUNDLES_DIRECTORY / str(name_or_path)
    return Path(name_or_path).expanduser()


def read_bundle(name_or_path: str | os.PathLike[str]) -> Bundle:
    """Read a shipped bundle by name, or the bundle in a directory. Raises `InvalidBundle`."""
    return read_bundle_directory(resolve_bundle_directory(name_or_path))


def read_bundle_directory(directory: Path | zipfile.Path) -> Bundle:
    """Read the bundle in `directory`, upgrading an earlier format. Raises `InvalidBundle`."""
    if not (directory / MANIFEST_FILE_NAME).is_file():
        raise InvalidBundle(
            f"{directory} is not a bundle; give a directory from `faceroute train`, 'default' or 'offline'"
        )
    try:
        manifest = json.loads((directory / MANIFEST_FILE_NAME).read_bytes())
        if manifest["format"] > BUNDLE_FORMAT:
            raise InvalidBundle(f"{directory} has bundle format {manifest['format']}; upgrade faceroute to read it")
        array_bytes = (directory / ARRAYS_FILE_NAME).read_bytes()
        fingerprint = manifest.pop("fingerprint")
        if fingerprint != compute_fingerprint(manifest, array_bytes):
            raise InvalidBundle(f"{directory} is damaged or was edited: its files do not match its fingerprint")
        arrays = dict(np.load(io.BytesIO(array_bytes)))
        if manifest["format"] < BUNDLE_FORMAT:
            manifest, arrays = upgrade_bundle(manifest, arrays)
        bundle = _assemble_bundle(manifest, arrays, read_costs(directory))
        object.__setattr__(bundle, "stored_fingerprint", fingerprint)
        return bundle
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InvalidBundle(f"{directory} is damaged: {error!r}") from error


def read_shipped_fingerprint(name: str) -> str:
    """Return the fingerprint of the shipped bundle `name`, without reading its arrays."""
    return json.loads((SHIPPED_BUNDLES_DIRECTORY / name / MANIFEST_FILE_NAME).read_bytes())["fingerprint"]


@cache
def read_shipped_treatment_forests() -> dict[str, Forest]:
    """Return the shipped bundles' treatment forests, by digest."""
    forests = []
    for name in SHIPPED_BUNDLE_NAMES:
        with np.load(SHIPPED_BUNDLES_DIRECTORY / name / ARRAYS_FILE_NAME) as arrays:
            forests.append(Forest(*(arrays[f"treatments/{field.name}"] for field in fields(Forest))))
    return {forest.digest: forest for forest in forests}


def read_costs(directory: Path | zipfile.Path) -> Costs:
    """Read the costs of the bundle in `directory`. Raises `InvalidBundle`."""
    try:
        return Costs(**json.loads((directory / COSTS_FILE_NAME).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InvalidBundle(f"{directory / COSTS_FILE_NAME} is missing or damaged: {error}") from error


def check_destination(directory: Path, replace: bool) -> None:
    """Raise `InvalidBundle` unless `directory` is absent or empty, or holds only a bundle and `replace` is set."""
    if directory.exists() and not directory.is_dir():
        raise InvalidBundle(f"{directory} is a file; name a new directory for the bundle")
    file_names = {entry.name for entry in directory.iterdir()} if directory.exists() else set()
    if file_names and (
        MANIFEST_FILE_NAME not in file_names or file_names - {MANIFEST_FILE_NAME, ARRAYS_FILE_NAME, COSTS_FILE_NAME}
    ):
        raise InvalidBundle(f"{directory} holds other files; name a new directory for the bundle")
    if file_names and not replace:
        raise InvalidBundle(f"{directory} already holds a bundle; name a new directory, or pass --replace")


def write_bundle(bundle: Bundle, directory: Path, replace: bool = False) -> None:
    """Write `bundle` to `directory` atomically. Raises `InvalidBundle` as `check_destination` does."""
    directory = directory.resolve()
    check_destination(directory, replace)
    manifest, array_bytes = bundle.serialize_contents()
    manifest["fingerprint"] = compute_fingerprint(manifest, array_bytes)
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
        new_directory = Path(temporary_directory, "new")
        new_directory.mkdir()
        (new_directory / ARRAYS_FILE_NAME).write_bytes(array_bytes)
        (new_directory / MANIFEST_FILE_NAME).write_text(json.dumps(manifest, indent=1) + "\n")
        (new_directory / COSTS_FILE_NAME).write_text(json.dumps(asdict(bundle.costs), indent=1) + "\n")
        if directory.exists():
            directory.rename(Path(temporary_directory, "old"))
        new_directory.rename(directory)


def _assemble_bundle(manifest: dict[str, Any], arrays: dict[str, Array], costs: Costs) -> Bundle:
    def read_record(record_class: type[Record], group: str) -> Record:
        return record_class(*(arrays[f"{group}/{field.name}"] for field in fields(record_class)))

    config = manifest["config"]
    scorers = {name: _read_scorer(name, spec, arrays) for name, spec in config["routes"].items() if not spec["fuses"]}
    routes = {}
    thresholds = {}
    for name in manifest["order"]:
        spec = config["routes"][name]
        group = f"route/{name}"
        routes[name] = Route(
            [scorers[member] for member in manifest["scorers"][name]],
            spec["mirrored"],
            read_record(PiecewiseLinearBasis, f"{group}/ramps"),
            arrays[f"{group}/fusion"],
            read_record(Calibration, f"{group}/calibration"),
        )
        if f"{group}/site/mean" in arrays:
            routes[name] = routes[name].adapt_to_gallery(read_record(GalleryProjection, f"{group}/site"))
        thresholds[name] = RouteThresholds(
            thresholds=arrays[f"{group}/thresholds"],
            reject_llr=float(arrays[f"{group}/reject"]),
            fmr_fraction=spec["fmr_share"],
            subject_count=manifest["people"][name],
            joint=arrays[f"{group}/joint"],
            easy_reject_llr=float(arrays.get(f"{group}/easy_reject", -np.inf)),
        )
    treatment_policy = None
    if config["treatments"]:
        treatment_policy = ExpectedGainPolicy(config["treatments"], read_record(Forest, "treatments"))
    current_measures = get_measure_names(config.get("measures", ()))
    return Bundle(
        config=config,
        pose_model=arrays["pose/model"],
        gate=Gate(**manifest["gate"]),
        models=manifest["models"],
        routes=routes,
        thresholds=thresholds,
        forest=_remap_forest_columns(read_record(Forest, "forest"), manifest["measures"], current_measures),
        treatment_policy=treatment_policy,
        costs=costs,
        provenance=manifest["provenance"],
    )


def _remap_forest_columns(forest: Forest, stored_measures: Sequence[str], current_measures: Sequence[str]) -> Forest:
    """Renumber the forest's input columns for `current_measures`, which may be more than `stored_measures`."""
    unknown = sorted(set(stored_measures) - set(current_measures))
    if unknown:
        raise InvalidBundle(f"the bundle reads {', '.join(unknown)}; upgrade faceroute, or the plugin that adds it")
    indices = np.array([current_measures.index(name) for name in stored_measures])
    width = len(current_measures)
    # The inputs are the probe's measures, the reference's, their differences, and the photo count.
    new_columns = np.r_[indices, indices + width, indices + 2 * width, 3 * width]
    return replace(forest, columns=new_columns[forest.columns].astype(forest.columns.dtype))


def _read_scorer(name: str, spec: dict[str, Any], arrays: dict[str, Array]) -> Scorer:
    group = f"scorer/{name}"
    reducers = [parts.build("reducers", reducer_spec) for reducer_spec in spec["reducers"]]
    for index, reducer in enumerate(reducers):
        prefix = f"{group}/{index}/"
        vars(reducer).update({key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)})
    matcher = parts.build("matchers", spec["matcher"])
    centre = arrays[f"{group}/centre"]
    return Scorer(name, *get_descriptor_keys(spec), reducers, matcher, centre, arrays[f"{group}/cohort"])
