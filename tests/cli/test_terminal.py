"""Control characters in user text never reach the terminal."""

import io
import logging
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import get_photo_path, run_cli

from faceroute.cli.output import printable
from faceroute.terminal import filter_standard_streams, replace_control_characters

SET_WINDOW_TITLE = "\x1b]0;title\x07"
MISSING_PATH = f"missing{SET_WINDOW_TITLE}\x9b.png"
CONTROL_TEXTS = st.text(st.characters(categories=["Cc", "Cs", "Zl", "Zp"]))


def run_in_terminal(code):
    """Run `code` with the streams filtered, on a pseudo-terminal, and return all output."""
    controller, terminal = pty.openpty()
    script = (
        "import logging, click\nfrom faceroute.cli.output import *\n"
        "from faceroute.terminal import filter_standard_streams, show_progress_bar\n"
        f"text = {'a' + SET_WINDOW_TITLE + '[/b]'!r}\nwith filter_standard_streams():\n {code}"
    )
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    process = subprocess.Popen([sys.executable, "-c", script], stdout=terminal, stderr=terminal, env=environment)
    os.close(terminal)
    output = b""
    with suppress(OSError):  # Linux reports the end of a pseudo-terminal as EIO.
        while chunk := os.read(controller, 4096):
            output += chunk
    os.close(controller)
    assert process.wait() == 0, output
    return output.decode()


@pytest.mark.parametrize(
    "code",
    [
        "print_table([[text], [text]], text); print_csv([text.encode()]); print_styled(text, 'red')",
        "with show_progress_bar(text): click.echo(text); print(text); logging.getLogger('faceroute').warning(text)",
    ],
)
def test_a_terminal_receives_only_the_programs_own_escape_sequences(code):
    output = run_in_terminal(code)
    assert "\x1b]" not in output
    assert "\x07" not in output
    assert output.count("a?]0;title?[/b]") >= 4
    assert "\x1b[" in output


@pytest.mark.parametrize(
    "arguments",
    [
        ["evaluate", MISSING_PATH],
        ["quality", MISSING_PATH],
        ["verify", get_photo_path(1), MISSING_PATH],
        ["fuse", MISSING_PATH],
        ["verify", f"--x{SET_WINDOW_TITLE}"],
    ],
)
def test_an_error_message_has_no_control_characters(fresh_home, arguments):
    result = run_cli(*arguments)
    assert result.exit_code == 2
    assert "title" in result.stderr
    assert not {"\x1b", "\x07", "\x9b"} & set(result.output)


def test_a_log_line_has_no_control_characters(capsys):
    with filter_standard_streams():
        logging.lastResort.handle(logging.makeLogRecord({"msg": f"key {SET_WINDOW_TITLE}\r"}))
    assert capsys.readouterr().err == "key ?]0;title??\n"


def test_a_character_outside_the_streams_encoding_is_replaced(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), "latin-1")
    monkeypatch.setattr(sys, "stdout", stream)
    with filter_standard_streams():
        print("Zoë 李", flush=True)
    assert stream.buffer.getvalue() == b"Zo\xeb ?\n"


@pytest.mark.parametrize(
    "name", ["Zoë O\u2019Neil", "山田\u3000太郎", "\u0639\u0644\u06cc\u200c\u0631\u0636\u0627", "Ann\u00a0Lee"]
)
def test_names_in_any_script_are_unchanged(name):
    assert printable(name) == name


@given(CONTROL_TEXTS)
def test_only_tab_and_line_feed_pass_the_filter(text):
    assert set(replace_control_characters(text)) <= set("?\t\n")


@given(CONTROL_TEXTS)
def test_printable_replaces_every_control_character(text):
    assert printable(text) == "?" * len(text)
