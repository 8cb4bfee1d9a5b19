"""Where an application's quotas are kept on disk, and which application this is."""

import os
import time
from contextlib import suppress
from hashlib import blake2s
from pathlib import Path

from throttlewatch.events.delivery.sink import spool_root

_UNUSED_SECONDS = 400 * 86_400  # Longer than any period.


def quota_directory(application: str) -> Path:
    """Makes it, and removes every application's files that have long been unused. Raises `OSError`."""
    root = spool_root()
    path = root / f"quotas-{blake2s(application.encode('utf-8', 'surrogatepass'), digest_size=8).hexdigest()}"
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.mkdir(mode=0o700, exist_ok=True)
    if not os.access(path, os.W_OK):
        raise PermissionError(f"{path} is read-only")
    for file in root.glob("quotas-*/*-[0-9]"):
        with suppress(OSError):
            if time.time() - file.stat().st_mtime > _UNUSED_SECONDS:
                file.chmod(0)
                file.unlink()
    return path
