"""Run one library in its own process, with the Python of that library's environment.

usage: worker.py LIBRARY OPTIONS [PROBE REFERENCE]

It constructs the class `Adapter` of the module `with_LIBRARY` with the JSON object OPTIONS. With two photos, it prints
one decision and exits. Otherwise it reads requests from standard input, one JSON line each: a method name and a list of
(probe path, reference paths). It responds to each with a JSON line of (matched, score, milliseconds) triples.

An adapter has `create_template(photos)`, which returns None if no photo has a usable face, and these methods, each of
which returns whether it succeeded and an optional score: `verify(probe, template)`, and optionally
`compare(probe, reference)`, `enrol(photo, subject_id)` and `identify(probe, subject_id)`. Photos are file contents.
"""

import json
import math
import os
import sys
import time
from importlib import import_module
from pathlib import Path


class AttemptRunner:
    """Times the methods of `library`'s adapter, and caches its templates."""

    def __init__(self, library: str, options: dict[str, object]) -> None:
        self._adapter = import_module(f"with_{library}").Adapter(**options)
        self._templates: dict[tuple[str, ...], object] = {}

    def get_template(self, reference_paths: list[str]) -> object:
        key = tuple(reference_paths)
        if key not in self._templates:
            self._templates[key] = self._adapter.create_template([Path(path).read_bytes() for path in key])
        return self._templates[key]

    def run_attempt(self, method: str, probe_path: str, reference_paths: list[str]) -> tuple[bool, float | None, float]:
        """Return whether it matched, the score if both photos had a face, and the milliseconds from bytes to decision.

        For `enrol` and `identify`, the subject id is the name of the first reference's directory.
        """
        probe = Path(probe_path).read_bytes()
        if method == "verify":
            argument = self.get_template(reference_paths)
        elif method == "compare":
            argument = Path(reference_paths[0]).read_bytes()
        else:
            argument = Path(reference_paths[0]).parent.name
        if argument is None:
            return False, None, math.nan
        start_time = time.perf_counter()
        matched, score = getattr(self._adapter, method)(probe, argument)
        milliseconds = (time.perf_counter() - start_time) * 1000
        return bool(matched), None if score is None else float(score), milliseconds


def main() -> None:
    # Some libraries log to standard output, so responses use a duplicate of it, and all other output is redirected.
    responses = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    library, options, *photo_paths = sys.argv[1:]
    runner = AttemptRunner(library, json.loads(options))
    if photo_paths:
        matched, _, _ = runner.run_attempt("verify", photo_paths[0], photo_paths[1:])
        print(matched, file=responses, flush=True)
        return
    for line in sys.stdin:
        method, attempts = json.loads(line)
        if method == "verify":
            # Create all templates first, so that the timed calls run consecutively.
            for _, reference_paths in attempts:
                runner.get_template(reference_paths)
        outcomes = [runner.run_attempt(method, probe_path, reference_paths) for probe_path, reference_paths in attempts]
        print(json.dumps(outcomes), file=responses, flush=True)


if __name__ == "__main__":
    main()
