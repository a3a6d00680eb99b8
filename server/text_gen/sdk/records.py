"""Where `serve` writes down a deployment, for `client` to find from any process.

A record is a stored format: later releases must read this one's. Readers ignore fields that they do not know.
"""

import fcntl
import hashlib
import json
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from logging.handlers import RotatingFileHandler
from pathlib import Path
from urllib.parse import quote

from text_gen.sdk.errors import refusal
from text_gen.sdk.processes import Process

VERSION = 1
# A file's name may have 255 bytes.
_LONGEST_STEM = 200
# More than one, since the starts after a crash may fail too.
_OLD_LOGS = 5


@dataclass(frozen=True)
class Record:
    name: str
    model: str
    url: str
    log: str
    process: Process


def path_of(name: str, suffix: str) -> Path:
    stem = quote(name, safe="", errors="surrogateescape")
    if len(stem) > _LONGEST_STEM:
        stem = f"{stem[:100]}%-{hashlib.sha256(stem.encode()).hexdigest()}"
    return _folder() / f"{stem}{suffix}"


def read(name: str) -> Record | None:
    """None if there is none, or if its server has gone."""
    path = path_of(name, ".json")
    try:
        fields = json.loads(path.read_bytes())
        if fields["version"] > VERSION:
            why = f"{path} has version {fields['version']}, and this release reads up to {VERSION}"
            raise refusal(f"The deployment {name!r} is of a later release", why, "Upgrade text-gen")
        process = Process(int(fields["pid"]), str(fields["start_time"]))
        record = Record(fields["name"], fields["model"], fields["url"], fields["log"], process)
    except FileNotFoundError:
        return None
    except (ValueError, TypeError, KeyError) as error:
        remedy = "Stop its server if that is running, and remove the file"
        raise refusal(f"The record of {name!r} cannot be read", f"{path}: {error!r}", remedy) from None
    return record if record.process.is_running() else None


def write(record: Record) -> None:
    fields = {"version": VERSION, "name": record.name, "model": record.model, "url": record.url, "log": record.log}
    fields |= {"pid": record.process.pid, "start_time": record.process.start_time}
    # The claim keeps others from this draft.
    draft = path_of(record.name, ".draft")
    with draft.open("w") as file:
        json.dump(fields, file, indent=2)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path_of(record.name, ".json"))


def rotate_log(name: str) -> None:
    """Moves the last log to `NAME.log.1`, and each older one a number up, since one may hold the cause of a crash."""
    RotatingFileHandler(path_of(name, ".log"), backupCount=_OLD_LOGS, delay=True).doRollover()


@contextmanager
def claim(name: str) -> Iterator[None]:
    """Keeps other processes from starting a server of this name, and refuses if one has."""
    remedy = "Use text_gen.client to reach or stop it, or pass another deployment_name"
    with path_of(name, ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise refusal(f"The name {name!r} is in use", "another process is starting it", remedy) from None
        if record := read(name):
            raise refusal(f"The name {name!r} is in use", f"it serves {record.model} at {record.url}", remedy)
        yield


def _folder() -> Path:
    if shared := os.environ.get("MII_CACHE_PATH"):
        top = Path(shared, f"text-gen-{os.getuid()}")
    else:
        top = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "text-gen")
    # Hosts may share a home folder, and a process id means something on only one.
    folder = top.absolute() / quote(socket.gethostname(), safe="")
    remedy = "Set MII_CACHE_PATH to a folder that you can write"
    for path in (top, folder):
        try:
            path.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise refusal("There is no place for the records of deployments", str(error), remedy) from None
        found = path.lstat()
        if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o077:
            why = f"{path} is not a folder that is private to you"
            raise refusal("The records of deployments cannot be trusted", why, f"Run chmod 700 on it. Or: {remedy}")
    return folder
