"""A real PostgreSQL on loopback, and a relay that can cut a connection to it."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import threading

import needs

PASSWORD = "hunter2-Secret"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Postgres:
    def __enter__(self):
        self.folder, self.port = tempfile.mkdtemp(), free_port()
        self.user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        with open(f"{self.folder}/password", "w") as file:  # noqa: PTH123
            file.write(PASSWORD)
        if self.user:
            shutil.chown(self.folder, self.user)
        self.run("initdb", "-U", "crm", "-A", "scram-sha-256", "--pwfile=password", "-E", "UTF8", "--no-sync")
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def run(self, program, *words):
        call = [needs.postgres_programs() / program, "-D", "data", *words]
        subprocess.run(call, cwd=self.folder, user=self.user, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        self.run("pg_ctl", "start", "-l", "log", "-o", f"-p {self.port} -h 127.0.0.1 -k ''")

    def stop(self):
        """As a crash would."""
        self.run("pg_ctl", "stop", "-m", "immediate")

    def url(self, port=None, password=PASSWORD):
        return f"postgresql://crm:{password}@127.0.0.1:{port or self.port}/postgres"


@contextlib.contextmanager
def cutting_relay(port, after_bytes):
    """Yields a port that leads to another. A connection that sends more than so many bytes is cut."""

    def carry(source, target, room):
        with contextlib.suppress(OSError):
            while (data := source.recv(65_536)) and (room := room - len(data)) > 0:
                target.sendall(data)
        for end in (source, target):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for way in (client, server, after_bytes), (server, client, float("inf")):
                    threading.Thread(target=carry, args=way, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield listener.getsockname()[1]
