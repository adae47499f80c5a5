"""Copies of the files in tests/stored, which an earlier release wrote."""

import sys

from shell import REPO

STORED = REPO / "tests" / "stored"


def text_of(name, store):
    """Return a file's text as it would be had this Python written it, with its store at `store`."""
    text = (STORED / name).read_text()
    return text.replace("/srv/lab/home/user1/.monarch", str(store)).replace("/srv/venv/bin/python", sys.executable)


def copy_store(folder, store):
    """Write the stored store into `folder`, for use at `store`. Git keeps no modes, so anyone can read the copy."""
    for path in (STORED / "store").rglob("*"):
        if path.is_file():
            copy = folder / path.relative_to(STORED / "store")
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(text_of(path, store))
