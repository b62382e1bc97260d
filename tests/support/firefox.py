"""Drives a stock Firefox through Marionette, its built-in WebDriver server, with no driver program.

Each message is JSON, after its length and a colon.
"""

import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

import hosts

_KEYS = {"Enter": "\ue007", "ArrowUp": "\ue013", "ArrowDown": "\ue015"}
_PATIENCE = 60  # seconds
_PREFERENCES = {
    "marionette.port": 0,  # Firefox picks a free port, and writes it into the profile
    "dom.ipc.processPrelaunch.enabled": False,
    "fission.autostart": False,
}


class Window:
    def __init__(self, stream):
        self._stream = stream
        self._receive()  # the greeting
        self._call("NewSession")

    def open(self, url):
        self._call("Navigate", url=url)

    def back(self):
        self._call("Back")

    def forward(self):
        self._call("Forward")

    def reload(self):
        self._call("Refresh")

    def evaluate(self, expression):
        return self._call("ExecuteScript", script=f"return {expression}", args=[])["value"]

    def press(self, *keys):
        strokes = [
            {"type": motion, "value": _KEYS.get(key, key)}
            for key in keys
            for motion in ("keyDown", "keyUp")
        ]
        self._call("PerformActions", actions=[{"type": "key", "id": "keys", "actions": strokes}])

    def _call(self, command, **parameters):
        message = json.dumps([0, 1, f"WebDriver:{command}", parameters]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        _, _, error, result = self._receive()
        assert error is None, error
        return result

    def _receive(self):
        length = b""
        while (digit := self._stream.read(1)).isdigit():
            length += digit
        return json.loads(self._stream.read(int(length)))


@contextmanager
def window(profile):
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    hosts.require(program, "Firefox is not installed")
    hosts.require_address_space("Firefox")
    profile.mkdir()
    lines = (f'user_pref("{name}", {json.dumps(x)});' for name, x in _PREFERENCES.items())
    (profile / "user.js").write_text("\n".join(lines))
    command = [program, "--headless", "--marionette", "--no-remote", "--profile", profile]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            address = "127.0.0.1", _port(profile / "MarionetteActivePort", process)
            with socket.create_connection(address, _PATIENCE) as line, line.makefile("rwb") as io:
                yield Window(io)
        finally:
            process.terminate()


def _port(file, process):
    deadline = time.monotonic() + _PATIENCE
    while not (file.exists() and (text := file.read_text().strip())):
        assert process.poll() is None and time.monotonic() < deadline, "Firefox did not start"
        time.sleep(0.05)
    return int(text)
