"""Keep control characters in ids, names, paths and error messages from reaching standard output and standard error."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

# C0 and C1 controls except tab and line feed, line separators, bidirectional overrides and isolates, and the
# surrogates that represent undecodable bytes in file names.
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def replace_control_characters(text: str) -> str:
    """Return `text` with `?` in place of each control character other than tab and line feed."""
    return CONTROL_CHARACTER.sub("?", text)


class FilteredStream:
    """A text stream that applies `replace_control_characters` before it writes to `unfiltered_stream`."""

    # click bypasses a stream whose encoding is ASCII. `write` converts to the encoding of `unfiltered_stream`.
    encoding = "utf-8"
    errors = "strict"

    def __init__(self, unfiltered_stream: TextIO) -> None:
        self.unfiltered_stream = unfiltered_stream

    def write(self, text: str) -> int:
        """Write `text` without its control characters, and return its length in characters."""
        encoding = self.unfiltered_stream.encoding or self.encoding
        self.unfiltered_stream.write(replace_control_characters(text).encode(encoding, "replace").decode(encoding))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        """Call `write` for each of `lines`."""
        for line in lines:
            self.write(line)

    def isatty(self) -> bool:
        """Return False, so that libraries emit no escape sequences of their own for `write` to replace."""
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unfiltered_stream, name)


def get_unfiltered_stream(stream: TextIO) -> TextIO:
    """Return the stream behind `stream`, for the program's own escape sequences. The caller filters all other text."""
    return stream.unfiltered_stream if isinstance(stream, FilteredStream) else stream


@contextmanager
def filter_standard_streams() -> Iterator[None]:
    """Replace `sys.stdout` and `sys.stderr` with a `FilteredStream` each for the duration of the context."""
    filtered_streams = {}
    for name in ("stdout", "stderr"):
        if stream := getattr(sys, name):
            filtered_streams[name] = FilteredStream(stream)
            setattr(sys, name, filtered_streams[name])
    try:
        yield
    finally:
        for name, filtered_stream in filtered_streams.items():
            # After a broken pipe, click installs a wrapper that must remain until the process exits.
            if getattr(sys, name) is filtered_stream:
                setattr(sys, name, filtered_stream.unfiltered_stream)


@contextmanager
def show_progress_bar(description: str, transient: bool = True) -> Iterator[Callable[[int, int], None]]:
    """Show a progress bar on standard error, if that is a terminal. With `transient`, remove it afterwards.

    Yields a function that takes the completed count and the total count. `description` is never parsed as markup.
    """
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    stream = get_unfiltered_stream(sys.stderr)
    console = Console(file=stream, quiet=not stream.isatty(), emoji=False)
    # rich redirects the standard streams to its console while the bar is shown, so they are filtered again.
    with Progress(console=console, transient=transient) as progress, filter_standard_streams():
        task_id = progress.add_task(escape(replace_control_characters(description)), total=None)
        yield lambda completed, total: progress.update(task_id, completed=completed, total=total)
