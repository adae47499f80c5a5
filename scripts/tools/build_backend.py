"""Setuptools' build backend, with `monarch_hpc.pth` added to the wheel. Setuptools has no setting for such a file."""

from __future__ import annotations

import base64
import hashlib
import zipfile
from pathlib import Path
from typing import Any

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403

_SITE = Path("monarch_hpc/compat/site")
_PTH = "monarch_hpc.pth"


def _add_pth(folder: str, name: str, site: Path) -> str:
    data = (_SITE / _PTH).read_text().replace("\nSITE\n", f"\n{site}\n").encode()
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=")
    with zipfile.ZipFile(Path(folder, name)) as wheel:
        entries = [(entry, wheel.read(entry)) for entry in wheel.infolist()]
    with zipfile.ZipFile(Path(folder, name), "w") as wheel:
        added = zipfile.ZipInfo(_PTH)
        added.external_attr = 0o100644 << 16
        wheel.writestr(added, data)
        for entry, content in entries:
            line = b"%s,sha256=%s,%d\n" % (_PTH.encode(), digest, len(data))
            wheel.writestr(entry, line + content if entry.filename.endswith(".dist-info/RECORD") else content)
    return name


def build_wheel(wheel_directory: str, *args: Any, **kwargs: Any) -> str:
    return _add_pth(wheel_directory, build_meta.build_wheel(wheel_directory, *args, **kwargs), _SITE)


def build_editable(wheel_directory: str, *args: Any, **kwargs: Any) -> str:
    return _add_pth(wheel_directory, build_meta.build_editable(wheel_directory, *args, **kwargs), _SITE.absolute())
