"""Runs the commands of a Markdown page as a reader would type them."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

from harness import CHECKOUT
from markdown_it import MarkdownIt


def blocks_of(page):
    """A page's fenced blocks, each with its language as `info` and its text as `content`."""
    return [token for token in MarkdownIt().parse((CHECKOUT / page).read_text()) if token.type == "fence"]


def run_page(page, folder, *, skip=(), replace=None, before="", after="", python=False, seconds=280):
    """Runs the `sh` blocks of `page` in order, in one shell in `folder`, and returns all that they print.

    A command that fails, or a curl that gets an error status, fails the test. Port 3000 becomes a free one.
    `text-gen-launcher` returns once its server is ready, and that server runs until the next one starts.

    `skip` leaves out each block that contains one of its texts, and `replace` maps a text to what stands in for it.
    Each of these texts must occur. `before` and `after` are further commands. With `python`, `python` blocks run too,
    each in an interpreter of its own.
    """
    blocks = []
    for token in blocks_of(page):
        if token.info == "sh":
            blocks.append(token.content)
        elif token.info == "python" and python:
            blocks.append(f"python - <<'END_OF_BLOCK'\n{token.content}END_OF_BLOCK\n")
    for text in skip:
        assert any(text in block for block in blocks), f"no block of {page} has {text!r}"
    script = "\n".join(block for block in blocks if not any(text in block for text in skip))
    assert script, f"{page} has no block to run"
    for text, stand_in in (replace or {}).items():
        assert text in script, f"no block of {page} that runs has {text!r}"
        script = script.replace(text, str(stand_in))
    return _run(f"{before}\n{script}\n{after}\n", Path(folder), seconds)


def _run(script, folder, seconds):
    ports = re.compile(r"(localhost:|127\.0\.0\.1:|--port[ =])(\d+)")
    others = {number for _, number in ports.findall(script)} - {"3000"}
    assert not others, f"replace the ports {others} with 3000, so that only the test's own server is called"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    files = folder / ".page"
    files.mkdir(exist_ok=True)
    (files / ".curlrc").write_text("fail-with-body\nno-progress-meter\nnoproxy = localhost,127.0.0.1\n")
    (files / "script").write_text(
        Path(__file__).with_name("prelude.sh").read_text() + ports.sub(rf"\g<1>{port}", script)
    )
    env = {name: value for name, value in os.environ.items() if name not in {"HOSTNAME", "LOG_LEVEL", "API_KEY"}}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
    env |= {"PORT": str(port), "CURL_HOME": str(files), "SERVER_LOG": str(files / "server.log")}

    with (files / "output").open("w") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        # If pytest is killed, the signal makes the shell stop its server.
        command = ["setpriv", "--pdeathsig", "TERM", "bash", files / "script"]
        shell = subprocess.Popen(command, cwd=folder, env=env, process_group=0, **streams)
    try:
        status = shell.wait(seconds)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGTERM)
        shell.wait()
        printed = (files / "output").read_text(errors="replace")
        print(printed)
    assert status == 0, f"a command failed:\n{printed[-3000:]}"
    return printed
