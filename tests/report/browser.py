"""Headless Chromium for reports. `python -m tests.report.browser PAGE PNG` saves a screenshot."""

import html
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

CHROMIUM = shutil.which("chromium")
PHONE_WIDTH = 375
FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--hide-scrollbars",
    *(["--no-sandbox"] if os.geteuid() == 0 else []),
)


def run_chromium(page, *options):
    with TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [
            CHROMIUM,
            *FLAGS,
            f"--user-data-dir={profile}",
            *options,
            page.absolute().as_uri(),
        ]
        return subprocess.run(command, check=True, capture_output=True, timeout=180).stdout.decode()


def inspect_at_phone_width(pages, directory):
    """Return inspect.js's results for each page, rendered in an iframe of a phone's width."""
    frames = "".join(
        f'<iframe name="{name}" width="{PHONE_WIDTH}" srcdoc="{html.escape(page)}"></iframe>'
        for name, page in pages.items()
    )
    script = Path(__file__).with_name("inspect.js").read_text()
    parent_page = directory / "frames.html"
    parent_page.write_text(f'<meta charset="utf-8">{frames}<script>{script}</script>', "utf-8")
    match = re.search("<pre>(.*)</pre>", run_chromium(parent_page, "--dump-dom"), re.S)
    return json.loads(html.unescape(match[1]))


if __name__ == "__main__":
    report, screenshot = map(Path, sys.argv[1:])
    run_chromium(report, f"--screenshot={screenshot.absolute()}", "--window-size=1120,790")
