"""Does with a compose file what `docker compose up` would, where there is no Docker engine."""

import os
import re
import subprocess
import time
from contextlib import ExitStack

import yaml

from support.commands import TABIR, free_port


class Project:
    """Each service's own command runs as a process, with its paths led through that service's own mounts."""

    def __init__(self, file, volumes):
        self.folder, self.volumes, self.port = file.parent, volumes, free_port()
        self.services = {
            name: service
            for name, service in yaml.safe_load(_interpolated(file.read_text()))["services"].items()
            if "" in service.get("profiles", [""])
        }

    def mounts(self, name):
        """(on the host, in the container, whether read-only)"""
        for mount in self.services[name]["volumes"]:
            if isinstance(mount, dict):
                yield self.folder / mount["source"], mount["target"], mount["read_only"]
            else:
                source, target, *mode = mount.split(":")
                path = (self.folder if source.startswith(".") else self.volumes) / source
                path.mkdir(parents=True, exist_ok=True)
                yield path, target, mode == ["ro"]

    def command(self, name, arguments):
        root = self.volumes / "roots" / name
        for source, target, _ in self.mounts(name):
            if not (link := root / target.lstrip("/")).is_symlink():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(source)
        return [*TABIR, *(f"{root}{word}" if word.startswith("/") else word for word in self.on_loopback(arguments))]

    def on_loopback(self, arguments):
        address = f"127.0.0.1:{self.port}"
        names = {"coordinator": "127.0.0.1", "coordinator:8443": address, "0.0.0.0:8443": address}
        return [names.get(word, word) for word in arguments]

    def is_healthy(self, name):
        form, program, *arguments = self.services[name]["healthcheck"]["test"]
        assert (form, program) == ("CMD", "tabir")
        return subprocess.run(self.command(name, arguments), capture_output=True).returncode == 0

    def up(self):
        """The last site starts only once the others have been found healthy, and itself unhealthy."""
        provision, *parties, last = self.services
        assert all(list(self.services[party]["depends_on"]) == [provision] for party in [*parties, last])
        subprocess.run(self.command(provision, self.services[provision]["command"]), check=True)
        with ExitStack() as started:

            def start(name):
                process = started.enter_context(subprocess.Popen(self.command(name, self.services[name]["command"])))
                started.callback(process.kill)
                return process

            running = list(map(start, parties))
            for party in parties:
                while not self.is_healthy(party):
                    assert all(process.poll() is None for process in running)
                    time.sleep(1)
            assert not self.is_healthy(last)
            assert [process.wait() for process in [*running, start(last)]] == [0] * (len(parties) + 1)


def _interpolated(text):
    return re.sub(r"\$\$|\$\{(\w+):-([^}]*)\}", lambda m: os.environ.get(m[1], m[2]) if m[1] else "$", text)
