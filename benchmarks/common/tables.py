"""Print results as Markdown tables."""

from collections.abc import Iterable, Iterator, Sequence

#: The header row, followed by the data rows.
Rows = Iterator[list[str]]


def print_table(title: str, rows: Iterable[Sequence[str]]) -> None:
    """Print `title`, then each of `rows` as soon as it is available. The first row is the header."""
    print(f"\n{title}\n")
    for index, row in enumerate(rows):
        print("| " + " | ".join(row) + " |", flush=True)
        if index == 0:
            print("|---" * len(row) + "|", flush=True)
