"""Programs other than Python. A test skips without them, unless ACDC_NEEDS_HOSTS is set."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright


def require(is_there, reason):
    if not is_there:
        (pytest.fail if os.environ.get("ACDC_NEEDS_HOSTS") else pytest.skip)(reason)


def require_fetched(name):
    folder = Path(__file__).parents[2] / ".hosts" / name
    require(folder.exists(), "needs what `.ci/hosts` fetches")
    return folder


def require_packages(folder):
    require((folder / "node_modules").exists(), f"needs `npm install --prefix {folder}`")


def require_address_space(browser):
    limits = pytest.importorskip("resource")
    is_free = limits.getrlimit(limits.RLIMIT_AS)[0] == limits.RLIM_INFINITY
    require(is_free, f"{browser} needs more than `ulimit -v` allows")


@contextmanager
def chromium(*flags):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    require(program, "Chromium is not installed")
    require_address_space("Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic", *flags])
