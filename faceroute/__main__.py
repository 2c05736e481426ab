"""The entry point of the `faceroute` command."""

import atexit
import gc
import os


def run() -> None:
    """Configure the process for a fast start, then run the command in `sys.argv`."""
    # Parallelism is across photos. BLAS threads on our small matrices are many times slower on a loaded machine.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports allocate many long-lived objects and little garbage, and process exit frees all memory, so garbage
    # collection during either only costs time. `main` enables it again once the subcommand has been imported.
    gc.disable()
    from faceroute.cli import main

    atexit.register(gc.freeze)
    main(prog_name="faceroute")


if __name__ == "__main__":
    run()
