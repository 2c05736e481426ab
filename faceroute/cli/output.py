"""Tables, JSON and CSV on standard output.

While a command runs, both standard streams replace control characters (`faceroute.terminal`). Within this package,
only this module bypasses that filter.
"""

import json
import sys
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

import click

from faceroute.terminal import get_unfiltered_stream, replace_control_characters


def print_json(value: object) -> None:
    """Print `value` as indented JSON."""
    click.echo(json.dumps(value, indent=2))


def print_json_array(values: Iterable[object]) -> None:
    """Stream `values` as a JSON array with one element per line, in constant memory."""
    click.echo("[", nl=False)
    separator = ""
    for value in values:
        click.echo(f"{separator}\n{json.dumps(value)}", nl=False)
        separator = ","
    click.echo("\n]")


def print_table(rows: Sequence[Sequence[str]], title: str = "") -> None:
    """Print `rows` in aligned columns under an optional `title`. The first row contains the headings.

    Unlike in a rich table, cells are never wrapped, so the output can be searched by line.
    """
    if not rows:
        return
    sanitized_rows = [list(map(printable, row)) for row in rows]
    column_widths = [max(map(len, column)) for column in zip(*sanitized_rows, strict=True)]
    heading_line, *body_lines = ["  ".join(map(str.ljust, row, column_widths)).rstrip() for row in sanitized_rows]
    if title:
        click.echo(printable(title))
    print_styled(heading_line, bold=True)
    click.echo("\n".join([*body_lines, ""]))


def print_styled(text: str, color: str | None = None, bold: bool = False) -> None:
    """Print `text` on standard output; on a terminal, in the click color `color` and optionally in bold."""
    stream = get_unfiltered_stream(sys.stdout)
    if stream and stream.isatty():
        click.secho(replace_control_characters(text), stream, fg=color, bold=bold)
    else:
        click.echo(text)


def print_csv(lines: Iterable[bytes]) -> None:
    """Write the UTF-8 `lines` to standard output: unchanged to a file or pipe, and filtered to a terminal."""
    if get_unfiltered_stream(sys.stdout).isatty():
        for line in lines:
            click.echo(printable(line.decode("utf-8-sig").removesuffix("\r\n")))
    else:
        sys.stdout.buffer.writelines(lines)


def printable(text: str) -> str:
    """Return `text` as one line without control characters, so that it cannot imitate another row or column."""
    return replace_control_characters(text).replace("\n", "?").replace("\t", "?")


def format_count(count: int, noun: str) -> str:
    """Return `count` and the singular or regular plural of `noun`, such as "1,200 photos"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_utc(timestamp: float) -> str:
    """Return `timestamp`, in Unix seconds, as an ISO 8601 time in UTC."""
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%dT%H:%M:%SZ}"
