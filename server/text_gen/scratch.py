"""Temporary folders for processes that are killed, and so cannot remove them."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

# In the background and in a session of its own, so that whoever ends this process and its children spares it.
# A service manager signals it all the same.
_SWEEPER = 'trap "" TERM INT HUP; exec 3<&0; (read -r _ <&3; command -p rm -rf -- "$0") &'


class Scratch:
    """A private folder. It goes when a pipe closes that only this process holds, or at `remove`."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="text-gen-"))
        watched, self._kept_open = os.pipe()
        command, quiet = ["/bin/sh", "-c", _SWEEPER, str(self.path)], subprocess.DEVNULL
        subprocess.run(command, stdin=watched, stdout=quiet, stderr=quiet, start_new_session=True, check=True)
        os.close(watched)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._kept_open)


def scratch_folder() -> Path:
    """One that lasts as long as this process."""
    return Scratch().path
