"""A program that cannot run is refused before anything starts, and any other runs."""

import zipfile

import pytest
from torchrun_here import command


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("missing.py", "Cannot read the script missing.py"),
        ("--batch -s slurm --dryrun uses_it.py", "broken.py, line 2"),
        ("-m package.main", "broken.py, line 2"),
        ("-m package.missing", "no module package.missing"),
        ("-m uses_it.py", "drop the .py"),
        ("--no-python missing", "Cannot run the program missing"),
        ("job.sh", "Add --no-python"),
    ],
)
def test_a_program_that_cannot_run_is_refused(sh, words, cause):
    sh.write("package/__init__.py", "")
    sh.write("package/broken.py", "x = 1\ndef f(:\n")
    sh.write("package/main.py", "from . import broken")
    sh.write("uses_it.py", "from package.main import *")
    sh.write("job.sh", "#!/bin/sh")
    assert cause in sh.refused("torchrun", *words.split())


def test_line_ends_encodings_and_an_optional_broken_import_are_fine(sh):
    sh.write("optional.py", "def f(:")
    (sh.folder / "old.py").write_bytes(b"# coding: latin-1\r\nword = '\xe9'\r\n")
    (sh.folder / "train.py").write_bytes(
        b"\xef\xbb\xbfimport csv, old\r\ntry:\r\n  import optional\r\nexcept SyntaxError:\r\n  print(ord(old.word))\r\n"
    )
    assert sh.monarch("torchrun", "train.py") == "233"


@pytest.mark.parametrize(
    "words", ["-m tool", "tool", "tool.zip", "--run-path --no-python tool/__main__.py", "--no-python python tool"]
)
def test_each_kind_of_python_program_runs_as_main(sh, words):
    main = sh.write("tool/__main__.py", "import sys; print(__name__, sys.argv[1:])")
    with zipfile.ZipFile(sh.folder / "tool.zip", "w") as archive:
        archive.write(main, "__main__.py")
    assert sh.run(*command(words, "-m")).stdout == "__main__ ['-m']\n"


def test_other_programs_and_other_pythons_run(sh):
    program = sh.write("say", '#!/bin/sh\necho "$RANK $@"')
    sh.write("newer.py", "a syntax of the future")
    assert sh.monarch("torchrun", "--no-python", "./say", "a") == "0 a"
    assert sh.monarch("torchrun", "newer.py", "a", PYTHON_EXEC=program) == "0 -u newer.py a"
    assert "Cannot run /no/python" in sh.refused("torchrun", "newer.py", PYTHON_EXEC="/no/python")
