"""Run tests/compat/programs on torchmonarch, with only the imports renamed, and keep what they print for the tests."""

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
            renamed = Path(folder, program.name)
            renamed.write_text(program.read_text().replace("from monarch_hpc", "from monarch"))
            printed = subprocess.check_output([args.peer, renamed], cwd=folder, timeout=300)
            program.with_suffix(".txt").write_bytes(printed)


if __name__ == "__main__":
    main()
