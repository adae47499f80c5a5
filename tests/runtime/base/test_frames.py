"""Whose a frame is. The paths that tell must follow every move."""

import asyncio
import itertools
import sys
import threading
from pathlib import Path

import pytest

from monarch_hpc import errors
from monarch_hpc.runtime.base import frames


@pytest.mark.parametrize("path", list(itertools.chain(*frames.PATHS.values())))
def test_each_listed_path_is_in_the_tree(path):
    assert Path(frames.PACKAGE, f"{path}__init__.py" if path.endswith("/") else path).is_file()


def test_a_file_is_the_users_a_librarys_or_ours():
    files = [__file__, f"{frames.PACKAGE}_app/runtime/main.py", pytest.__file__, errors.__file__, frames.__file__]
    assert [frames.is_installed(file) for file in files] == [False, False, True, True, True]
    assert [frames.is_ours(file) for file in files] == [False, False, False, True, True]
    assert [frames.is_runtime(file) for file in files] == [False, False, False, False, True]


def test_a_package_has_its_folder_and_a_module_only_its_file():
    assert frames.belongs_to(asyncio.tasks.__file__, asyncio)
    assert frames.belongs_to(threading.__file__, threading)
    assert not frames.belongs_to(threading.__file__, asyncio)
    assert not frames.belongs_to(asyncio.__file__, threading)


def test_a_frame_is_known_by_its_modules_whole_name():
    assert frames.is_in_module(sys._getframe(), (__name__,))
    assert not frames.is_in_module(sys._getframe(), (__name__[:-1],))
    assert not frames.is_in_module(None, (__name__,))


def test_another_host_may_keep_the_package_elsewhere():
    runner = f"/elsewhere/monarch_hpc/{frames.PATHS['runners'][0]}"
    assert frames.is_reported_internal(runner) and frames.is_reported_main_loop(runner)
    assert frames.is_reported_carrier(f"/elsewhere{threading.__file__}")
    assert not frames.is_reported_internal("/home/user/runtime/train.py")
