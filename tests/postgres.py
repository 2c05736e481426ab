"""A real PostgreSQL server in a temporary directory, reached through a Unix socket there."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg

PGBOUNCER = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


def find_postgres_binaries():
    """Return the directory of the server's programs, which Debian does not put on PATH, or None."""
    initdb_path = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return Path(initdb_path).resolve().parent if initdb_path else None


def signal_processes(pids, signal_number):
    """Send `signal_number` to each of `pids`. A backend whose client has just disconnected may have exited."""
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal_number)


class Postgres:
    def __init__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="faceroute-pg-"))
        # PostgreSQL refuses to run as root.
        self._user = "postgres" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(self.directory, self._user)
        self._run_program("initdb", "--no-sync", "--auth=trust", "--username=postgres", "--encoding=UTF8", "--locale=C")
        self.start()

    def start(self):
        self._run_program(
            "pg_ctl", "start", "--log=log", f"--options=-c fsync=off -c listen_addresses= -k {self.directory}"
        )

    def stop(self):
        self._run_program("pg_ctl", "stop", "--mode=immediate")

    def create_database(self):
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(host=str(self.directory), user="postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"postgresql://postgres@/{name}?host={self.directory}"

    @contextmanager
    def freeze_server(self):
        """Suspend every process of the server, while the kernel continues to accept packets for it."""
        parent_pid = int((self.directory / "data" / "postmaster.pid").read_text().split()[0])
        os.kill(parent_pid, signal.SIGSTOP)
        child_pids = [int(pid) for pid in Path(f"/proc/{parent_pid}/task/{parent_pid}/children").read_text().split()]
        signal_processes(child_pids, signal.SIGSTOP)
        try:
            yield
        finally:
            signal_processes([*child_pids, parent_pid], signal.SIGCONT)

    @contextmanager
    def start_pgbouncer(self, url):
        """Yield the URL of the database `url` through PgBouncer, in transaction mode with two server connections."""
        config_path = self.directory / "pgbouncer.ini"
        (self.directory / "users").write_text('"postgres" ""')
        config_path.write_text(
            f"[databases]\n* = host={self.directory}\n"
            f"[pgbouncer]\nunix_socket_dir = {self.directory}\nlisten_port = 6432\n"
            "auth_type = trust\nauth_file = users\npool_mode = transaction\ndefault_pool_size = 2\n"
        )
        with subprocess.Popen([PGBOUNCER, "--quiet", config_path], cwd=self.directory, user=self._user) as process:
            try:
                while not (self.directory / ".s.PGSQL.6432").exists():
                    assert process.poll() is None
                    time.sleep(0.02)
                yield f"{url}&port=6432"
            finally:
                process.kill()
                (self.directory / ".s.PGSQL.6432").unlink(missing_ok=True)

    def close(self):
        self.stop()
        shutil.rmtree(self.directory)

    def _run_program(self, program, *arguments):
        command = [find_postgres_binaries() / program, "--pgdata=data", *arguments]
        subprocess.run(command, cwd=self.directory, user=self._user, check=True, stdout=subprocess.DEVNULL)
