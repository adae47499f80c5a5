"""Run tests/compat/programs on torchmonarch, and keep what they print for the tests."""

import argparse
import subprocess
import tempfile
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, help="the Python that has torchmonarch")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for program in sorted((Path(__file__).parents[2] / "tests/compat/programs").glob("*.py")):
            printed = subprocess.check_output([args.peer, program.absolute()], cwd=folder, timeout=300)
            program.with_suffix(".txt").write_bytes(printed)


if __name__ == "__main__":
    main()
