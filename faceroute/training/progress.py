"""Progress reports and status messages on standard error."""

import math
import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

from faceroute.terminal import get_unfiltered_stream, replace_control_characters, show_progress_bar

Item = TypeVar("Item")
#: Without a terminal, a task with fewer items logs only its completion.
MIN_ITEMS_FOR_INTERIM_LINES = 400


class Progress:
    """A progress reporter. It prints nothing unless `visible` is true."""

    def __init__(self, visible: bool = False) -> None:
        self._visible = visible

    def print_message(self, message: str) -> None:
        """Print `message` with its control characters replaced."""
        if self._visible:
            print(replace_control_characters(message), file=sys.stderr, flush=True)

    def print_skipped(self, error_messages: Iterable[str]) -> None:
        """Report the photos that were skipped, with one line for each of `error_messages`."""
        for message in error_messages:
            self.print_message(f"Skipped: {message}")

    def track_items(self, items: Iterable[Item], total: int, task: str) -> Iterator[Item]:
        """Yield `items`, and report the completed count out of `total` under the label `task`.

        A terminal gets a progress bar. Any other stream gets a line after each quarter.
        """
        if self._visible and get_unfiltered_stream(sys.stderr).isatty():
            with show_progress_bar(task, transient=False) as update_progress:
                for completed_count, item in enumerate(items, 1):
                    yield item
                    update_progress(completed_count, total)
            return
        interval = math.ceil(total / 4) if total >= MIN_ITEMS_FOR_INTERIM_LINES else None
        for completed_count, item in enumerate(items, 1):
            yield item
            if completed_count == total or (interval and completed_count % interval == 0):
                self.print_message(f"{task}: {completed_count}/{total}")


SILENT_PROGRESS = Progress()
