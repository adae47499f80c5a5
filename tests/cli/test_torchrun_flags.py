"""`monarch torchrun` reads its command line as torchrun does."""

import re
import shlex
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monarch_hpc import cli
from monarch_hpc.torchrun import options, placement


@pytest.fixture
def parsed(monkeypatch):
    """Give a command line, and get the options that would run."""
    seen = []
    monkeypatch.setattr(placement, "run", lambda run, *_: seen.append(run))

    def parse(line):
        assert cli.main(["torchrun", *(shlex.split(line) if isinstance(line, str) else line)]) == 0
        return seen.pop()

    return parse


@pytest.fixture(scope="module")
def theirs():
    from torch.distributed.run import get_args_parser

    return get_args_parser


def test_every_flag_and_variable_of_torchruns_is_taken(parsed, theirs, monkeypatch, capsys):
    values = {"numa_binding": "socket", "nnodes": "1:2", "start_method": "fork"}
    plain = parsed("--rdzv-id a x.py")
    for action in [one for one in theirs()._actions if one.option_strings and one.dest != "help"]:
        value = [] if action.nargs == 0 else [values.get(action.dest, "2")]
        lines = [[flag, *value] for flag in action.option_strings] + [["=".join([action.option_strings[-1], *value])]]
        first, *others = [vars(parsed(["--rdzv-id=a", *line, "x.py"])) for line in lines]
        assert first != vars(plain) or "no effect" in capsys.readouterr().err or action.dest == "run_path"
        with monkeypatch.context() as patch:
            patch.setenv(f"PET_{action.dest.upper()}", (value or ["1"])[0])
            inherited = vars(parsed("x.py" if action.dest == "rdzv_id" else "--rdzv-id a x.py"))
            has_variable = getattr(theirs().parse_args(["x.py"]), action.dest) != action.default
        assert has_variable or inherited == vars(plain), action.dest
        for other in others + [inherited] * has_variable:
            assert other | {"run_id": ""} == first | {"run_id": ""}, action.dest


def test_the_script_gets_the_words_that_torchrun_gives_it(parsed, theirs):
    parser = theirs()

    @given(
        st.sampled_from([[], ["--"], ["-m"], ["--tee", "3", "--"], ["-r3"], ["--role", "x.py"]]),
        st.lists(st.sampled_from(["--", "-m", "-h", "--nnodes", "--batch", "--name=a", "-s", "2", "", "a b", "-1"])),
    )
    def check(flags, words):
        expected, found = parser.parse_args([*flags, "x.py", *words]), parsed([*flags, "x.py", *words]).program
        assert (found.script, list(found.args)) == (expected.training_script, expected.training_script_args)

    check()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--nnode=2:4 --nproc 8 --max_restart 3", {"nodes": (2, 4), "nproc_per_node": 8, "max_restarts": 3}),
        ("--nproc_per_node=GPU --master_port=29500", {"nproc_per_node": "gpu", "master_port": 29500}),
        ("-r3 -t 0:1,1:2", {"redirects": options.Streams(3), "tee": options.Streams(0, ((0, 1), (1, 2)))}),
        ("--standalone --nnodes 1:4", {"nodes": (1, 1)}),
        ("--duplicate_stdout_filters 'a,,b,-- c'", {"duplicate_filters": (("a,b", "-- c"), ())}),
        ("--signals-to-handle 'SIGTERM, usr1'", {"signals_to_handle": (signal.SIGTERM, signal.SIGUSR1)}),
        ("--hang_timeout 10m --shutdown-timeout 5", {"hang_timeout": 600, "shutdown_timeout": 5}),
        ("--run-path --no-python -m", {"program": options.RankProgram("x.py", (), False, True)}),
        (
            "--rdzv_backend c10d --rdzv_endpoint=localhost:0 --local-ranks-filter 0,2 --role rank --tee 3",
            {"local_ranks_filter": {0, 2}, "role": "rank"},
        ),
    ],
)
def test_flags_as_people_type_them(parsed, line, expected):
    assert expected.items() <= vars(parsed(f"{line} x.py")).items()


@pytest.mark.quick
def test_the_command_line_wins_over_a_variable_and_a_bad_one_is_named(parsed, monkeypatch, capsys):
    monkeypatch.setenv("PET_NNODES", "many")
    monkeypatch.setenv("PET_MODULE", "0")
    assert (run := parsed("--nnodes 2 x.py")).nodes == (2, 2)
    assert not run.program.is_module
    with pytest.raises(SystemExit, match="2"):
        parsed("x.py")
    assert "PET_NNODES has set --nnodes" in capsys.readouterr().err


@pytest.mark.quick
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "Give the script"),
        ("--lr 3 x.py", "no flag --lr. The script's own flags go after"),
        ("--rdzv 3 x.py", "--rdzv-id or --rdzv-backend"),
        ("-nproc_per_node 2 x.py", "Write --nproc-per-node"),
        ("--nproc-per-node x.py", "--nproc-per-node: .*'x.py'"),
        ("--nnodes --tee 3 x.py", "--nnodes: expected one argument"),
        ("--nnodes 3:2 x.py", "--nnodes: .* from 3"),
        ("--standalone --nnodes 2 x.py", "for one node"),
        ("-m --no-python x", "Drop one"),
        ("-t 4 x.py", "--tee: '4' is not"),
        ("--master-port 65536 x.py", "65535"),
        ("--signals-to-handle SIGKILL x.py", "no signal that a script can handle"),
        ("--signal USR1@90 x.py", "notice=90s"),
        ("--hang-timeout soon x.py", "not a time"),
        ("--numa-binding near x.py", "core-complex"),
        ("--wait x.py", "goes with --batch"),
    ],
)
def test_a_bad_flag_gets_one_line_and_status_2(parsed, capsys, line, cause):
    with pytest.raises(SystemExit, match="2"):
        parsed(line)
    assert re.fullmatch(f"monarch torchrun: .*{cause}.*\n", capsys.readouterr().err)


@pytest.mark.quick
@given(
    st.dictionaries(
        st.sampled_from(["nnodes", "nproc-per-node", "tee", "local-ranks-filter", "shutdown-timeout", "signal"]),
        st.text("0123:,.-hms ²\n"),
        max_size=2,
    )
)
def test_any_value_is_taken_or_refused_by_its_flags_name(flags):
    try:
        options.parse(flags, ["x.py"])
    except options.UsageError as error:
        assert str(error).partition(":")[0].removeprefix("--") in flags


def test_other_commands_load_nothing_of_it(sh):
    assert "monarch_hpc.torchrun" not in sh.run("python", "-X", "importtime", "-m", "monarch_hpc", "list").stderr
