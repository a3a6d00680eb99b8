"""Temporary folders for processes that are killed, and so cannot remove them."""

import os
import subprocess
import tempfile
from pathlib import Path

# In the background and in a session of its own, so that whoever ends this process and its children spares it.
_SWEEPER = 'exec 3<&0; (read -r _ <&3; rm -rf -- "$0") &'


def scratch_folder() -> Path:
    """A private folder. It goes when a pipe closes that only this process holds."""
    folder, (watched, _kept_open) = tempfile.mkdtemp(prefix="text-gen-"), os.pipe()
    quiet = subprocess.DEVNULL
    subprocess.run(
        ["sh", "-c", _SWEEPER, folder], stdin=watched, stdout=quiet, stderr=quiet, start_new_session=True, check=True
    )
    os.close(watched)
    return Path(folder)
