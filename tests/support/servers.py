"""A real nats-server on loopback, for one test or many."""

import json
import subprocess
import time

from planbus_bus.embedded.binary import find_server


def until(condition, seconds=30, what="the condition"):
    """Poll until `condition()` is truthy, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return value


class Server:
    def __init__(self, folder, *flags):
        self.folder = folder
        self.flags = flags or ("-js", "-sd", str(folder / "store"))
        self.port = -1
        self.start()

    def start(self):
        command = [find_server(), "-a", "127.0.0.1", "-p", str(self.port), "--ports_file_dir", self.folder]
        self.process = subprocess.Popen([*command, *self.flags], stderr=subprocess.DEVNULL)

        def announced():
            texts = [path.read_text() for path in self.folder.glob(f"*_{self.process.pid}.ports")]
            return texts and texts[0].endswith("}") and json.loads(texts[0])["nats"][0]

        self.url = until(announced, what="nats-server")
        self.port = int(self.url.rpartition(":")[2])

    def kill(self):
        self.process.kill()
        self.process.wait()
