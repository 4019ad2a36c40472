"""A real PostgreSQL server in a rig, on a socket of its own."""

import os
import pwd
import subprocess
from pathlib import Path
from typing import Any

import psycopg

from benchmarks.rig import Process, Rig
from scripts.install_programs import find_program
from tokenspool.commands.server.processes import die_with_parent


class Postgres(Process):
    def __init__(self, rig: Rig, *options: str):
        if not (program := find_program("postgres")):
            raise RuntimeError(
                "there is no postgres; run python -m scripts.install_programs --tests"
            )
        self.programs = Path(program).resolve().parent
        self.folder = rig.folder / f"postgres-{len(rig.processes)}"
        self.folder.mkdir()
        self.url = f"postgresql://postgres@/postgres?host={self.folder}"
        self._user: dict[str, Any] = {}
        if os.geteuid() == 0:  # It refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            self._user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            rig.folder.chmod(0o711)
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
        data = ["-D", str(self.folder / "data")]
        how = ["--no-sync", "--auth=trust", "--username=postgres", "--encoding=UTF8", "--locale=C"]
        initdb = [str(self.programs / "initdb"), *data, *how]
        subprocess.run(initdb, check=True, capture_output=True, cwd="/", **self._user)
        command = [str(self.programs / "postgres"), *data, "-h", "", "-k", str(self.folder)]
        super().__init__([*command, *options], self.folder / "log", launch=self._spawn)
        rig.processes.append(self)

    def start(self) -> None:
        super().start()
        self.says("ready to accept connections")

    def new_schema(self, name: str) -> str:
        """Return the URL of a new, empty schema, which is quicker to make than a database."""
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(f"CREATE SCHEMA {name}".encode())
        return f"{self.url}&options=-csearch_path%3D{name}"

    def _spawn(
        self, command: list[str], log: Path, env: dict[str, str], _: Path
    ) -> subprocess.Popen[bytes]:
        with log.open("ab") as output:
            how = {"stdout": output, "stderr": output, "env": env, "cwd": "/", **self._user}
            return subprocess.Popen(command, preexec_fn=die_with_parent, **how)
