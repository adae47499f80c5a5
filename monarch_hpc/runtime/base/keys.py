"""The user's private folder, and the secret keys that let peers in."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from monarch_hpc.errors import UsageError

KEY_BYTES = 32


def home() -> Path:
    """Return the user's private folder, made on first use."""
    folder = Path(os.environ.get("MONARCH_HOME") or "~/.monarch").expanduser().absolute()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        facts = folder.stat()
    except OSError as error:
        raise UsageError(f"Cannot use {folder}: {error.strerror}. Set MONARCH_HOME to a folder of yours.") from None
    if facts.st_uid != os.getuid():
        raise UsageError(f"{folder} belongs to another user. Set MONARCH_HOME to a folder of yours.")
    if facts.st_mode & 0o077:
        folder.chmod(0o700)
    return folder


def make_key(path: str | Path) -> None:
    """Write a new key at `path`, unless one is there. Of several racing callers, one wins."""
    if os.path.exists(path):
        return
    draft = f"{path}.{os.urandom(8).hex()}"
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(os.urandom(KEY_BYTES).hex() + "\n")
    with contextlib.suppress(FileExistsError):
        os.link(draft, path)
    os.unlink(draft)


def read_key(path: str | Path) -> bytes:
    """Return the key in a file that only this user can read."""
    with open(path, "rb") as file:
        facts = os.fstat(file.fileno())
        text = file.read(1024)
    if facts.st_uid != os.getuid() or facts.st_mode & 0o077:
        raise UsageError(f"The key {path} must be yours alone. Make a new one, with mode 600.")
    with contextlib.suppress(ValueError):
        if len(key := bytes.fromhex(text.decode())) == KEY_BYTES:
            return key
    raise UsageError(f"{path} is not a key: it must hold {2 * KEY_BYTES} random hexadecimal digits.")


def user_key() -> Path:
    """Return the file of the key that workers started by hand share with the user's controllers."""
    path = home() / "key"
    make_key(path)
    return path
