"""A real server with two workers for each module, and its keys."""

import pytest
from servers import run_server
from support import run_cli


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with run_server(tmp_path_factory.mktemp("service"), "--workers", "2", "--subject-attempts", "3") as server:
        yield server


@pytest.fixture(scope="module")
def run_keys_command(server):
    """A function that runs `faceroute keys` on the server's database."""

    def run_command(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FACEROUTE_HOME", str(server.home))
            return run_cli("keys", *arguments)

    return run_command


@pytest.fixture(scope="module")
def verify_key(run_keys_command):
    """A verify key without scores."""
    return run_keys_command("create", "application").stdout.strip()
