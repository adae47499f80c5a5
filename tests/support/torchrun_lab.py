"""Runs of `monarch torchrun` in a lab, whose ranks use no torch and note what happens to them."""

import shlex

from shell import eventually

# The first attempts train until a signal comes, and then save for 2 s. A later one finishes at once.
RANK = """
    import os, signal, socket, sys, time

    name, endless = sys.argv[1], int(sys.argv[2])
    attempt, rank, heard = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), os.environ["RANK"], []

    def note(what):
        with open(f"{name}.notes", "a") as file:
            file.write(f"{attempt} {rank} {what}\\n")

    def handle(number, frame):
        note(signal.Signals(number).name + " in a worker" * (os.getpid() != pid))
        heard.append(number)

    pid = os.getpid()
    signal.signal(signal.SIGTERM, handle if "--handle-term" in sys.argv else signal.SIG_DFL)
    signal.signal(signal.SIGUSR1, handle)
    if not (worker := os.fork()):
        time.sleep(1000)
    note(f"on {socket.gethostname()} of {os.environ['WORLD_SIZE']}")
    while attempt < endless and not heard:
        if os.path.exists(f"{name}.fail-{attempt}-{rank}"):
            sys.exit(3)
        time.sleep(0.05)
    if heard:
        time.sleep(2)
        note("saved")
    os.kill(worker, signal.SIGKILL)
"""


class Run:
    """One job. `place` is "batch" or "sbatch", or else the word before the command in sbatch: "exec" or "srun"."""

    def __init__(self, user, place, nodes, *flags, endless=1, sbatch=(), args=("--handle-term",)):
        if not (user.folder / "rank.py").exists():
            user.write("rank.py", RANK)
        self._user, self.name = user, f"{place}-{len(list(user.folder.glob('*.notes')))}"
        self._notes = user.write(f"{self.name}.notes", "")
        self._notes.chmod(0o666)
        command = [*map(str, flags), "rank.py", self.name, str(endless), *args]
        if place == "batch":
            own = ["-s", "slurm", "--batch", "--nnodes", nodes, "-cfg", "cpus_per_task=1", "--sbatch=--output=%j.out"]
            printed = user.monarch("torchrun", *own, *(f"--sbatch={flag}" for flag in sbatch), *command)
        else:
            line = {"sbatch": "", "exec": "exec", "srun": "srun --no-kill"}[place] + " monarch torchrun "
            line += f"{shlex.join(command)}; echo next line after $?; false"
            own = ["--parsable", f"-N{nodes}", "--no-kill", "--open-mode=append", "--output=%j.out"]
            printed = user.run("sbatch", *own, *sbatch, "--wrap", line).stdout
        self.id = printed.strip().rpartition("/")[2]

    @property
    def output(self):
        return "".join(path.read_text() for path in self._user.folder.glob(f"{self.id}.out"))

    def notes(self, attempt):
        """Return what has happened to each rank, in order."""
        rows = [line.split(" ", 2) for line in self._notes.read_text().splitlines()]
        ranks = sorted({rank for number, rank, _ in rows if number == str(attempt)})
        return [[what for *who, what in rows if who == [str(attempt), rank]] for rank in ranks]

    def events(self, attempt):
        return [notes[1:] for notes in self.notes(attempt)]

    def hosts(self, attempt):
        """Wait until all ranks of an attempt have started, and return their hosts."""

        def started():
            firsts = [notes[0].split() for notes in self.notes(attempt)]
            return firsts and len(firsts) == int(firsts[0][3]) and [words[1] for words in firsts]

        try:
            return eventually(started)
        finally:
            print(self.name, self._notes.read_text(), self.output)  # pytest shows it if the test fails.

    def fail(self, attempt, rank):
        self._user.touch(f"{self.name}.fail-{attempt}-{rank}")
