"""Options in SLURM's and TorchX's own words, as the sbatch script that they give."""

import re

import pytest
from fuzzing import seeded
from hypothesis import given
from hypothesis import strategies as st

from monarch_hpc import cli
from monarch_hpc.components import options
from monarch_hpc.errors import UsageError

pytestmark = pytest.mark.quick


@pytest.fixture
def create(tmp_path, monkeypatch, capsys):
    """Return the flags of a dry run, or its one message."""
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("MONARCH_HOME", str(tmp_path / "store"))
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("TORCHXCONFIG", raising=False)

    def run(words, config=""):
        (tmp_path / ".torchxconfig").write_text(config)
        failed = cli.main(["create", "--dryrun", *([] if "--mesh" in words else ["--mesh", "m:2"]), *words.split()])
        output, run.said = capsys.readouterr()
        return run.said if failed else set(re.findall(r"^#SBATCH --(.*)", output, re.MULTILINE))

    return run


def resources(flags):
    assert isinstance(flags, set), flags
    return " ".join(sorted(flag for flag in flags if re.match("gpus|gres|mem|cpus", flag)))


@pytest.mark.parametrize(
    ("asked", "spellings"),
    [
        (
            "gpus-per-node=4",
            "-cfg gres=gpu:4 | -cfg gres=gres/gpu=4 | -cfg gres/gpu:4 | -cfg GRES=GPU:4 | -cfg gpus_per_node=gpu:4 | "
            "-cfg gpus-per-node=4 | -cfg gpus=8 | -cfg gpus=8 --spares 1 | -cfg gpus=8,gpus_per_node=4 | "
            "-cfg gpus_per_task=4 | -cfg gpus-per-task=2,ntasks-per-node=2,ntasks=4 | --sbatch=--gpus_per_node=gpu:4 | "
            "--mesh m:2:gpu:4 | --mesh m:2:gres=gpu:4 | --mesh m:2:gpus-per-node=gpu:4 | --mesh m:2:gres/gpu=4 | "
            "--mesh m:2:gpu=4 -cfg gres=gpu:8",
        ),
        ("gpus-per-node=1", "-cfg gres=gpu | --mesh m:2:gres=gpu"),
        ("gpus-per-node=A100:4", "-cfg gres=gpu:A100:4 | -cfg gpus=A100:8 | --mesh m:2:gpu=A100:4"),
        ("gpus-per-node=1g.5gb:1", "-cfg gres=gpu:1g.5gb | -cfg gpus_per_node=gres:gpu:1g.5gb:1"),
        ("gpus-per-node=a:1,b:2", "-cfg gres=gpu:a:1,gpu:b:2"),
        ("gpus-per-node=2 gres=lscratch:100", "-cfg gres=gpu:2,lscratch:100,time=5"),
        ("gres=gpu:2,lscratch:100", "--sbatch=--gres=gpu:2,lscratch:100 --mesh m:2:gpu=4"),
        ("cpus-per-task=4 mem-per-cpu=2048M", "-cfg mem-per-cpu=2GB --mesh m:2:cpus-per-task=4"),
    ],
)
def test_resources_in_slurms_spellings(create, asked, spellings):
    found = {words: resources(create(words)) for words in spellings.split(" | ")}
    assert found == dict.fromkeys(found, asked)


def test_any_flag_of_sbatch_is_a_key(create):
    flags = create("-cfg mail-type=BEGIN,END,exclude=n1,hold=yes,exclusive=user,requeue=no --sbatch=--reserv=night")
    assert {
        "mail-type=BEGIN,END",
        "exclude=n1",
        "hold",
        "exclusive=user",
        "no-requeue",
        "reservation=night",
    } < flags


@pytest.mark.parametrize(
    ("default", "words", "asked"),
    [
        ("gpus_per_node = 8", "-cfg gres=gpu:2", "gpus-per-node=2"),
        ("gpus_per_node = 8", "--sbatch=--gres=gpu:2", "gres=gpu:2"),
        ("gres = gpu:8,lscratch:5", "-cfg gpus=4", "gpus-per-node=2 gres=lscratch:5"),
        ("sbatch = --gres=gpu:8,lscratch:5", "-cfg gpus_per_node=2", "gpus-per-node=2 gres=lscratch:5"),
        ("gres = gpu:8,lscratch:5", "-cfg gres=,mem=5", "mem=5M"),
        ("mem-per-cpu = 1G", "-cfg mem=5", "mem=5M"),
        ("sbatch = --mem=1G", "-cfg mem=5", "mem=5M"),
    ],
)
def test_the_command_line_beats_a_default_in_another_spelling(create, default, words, asked):
    assert resources(create(words, f"[monarch_slurm]\n{default}")) == asked


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--sbatch=--array=0-3", "`sbatch --array` on a script that runs `python train.py`"),
        ("--sbatch=-a0-3", "Drop --array"),
        ("--sbatch=--arr=0-3", "Drop --array"),
        ("-cfg array=0-3", "Drop --array"),
        ("--sbatch=-W", "--batch --wait"),
        ("--sbatch=--wrap=ls", "setup"),
        ("--sbatch=--test-only", "--dryrun"),
        ("--sbatch=--ntasks=1", "Drop --ntasks"),
        ("-cfg ntasks=8", "Drop --ntasks"),
        ("-cfg gpus=3", "2 hosts cannot share 3"),
        ("-cfg gres=gpu:2,gpus_per_node=4", "both 2 and 4"),
        ("-cfg gres=4", "write gpu:4"),
        ("-cfg gres=gpu:", "number of GPUs"),
        ("-cfg mail_usr=me", "Did you mean 'mail_user'"),
        ("--mesh m:2:gres=lscratch:5", "go in -cfg"),
    ],
)
def test_what_cannot_work_is_refused_with_the_next_step(create, words, cause):
    assert cause in create(words)


def test_torchxs_own_section_lies_beneath_ours(create, tmp_path):
    (tmp_path / "home/.torchxconfig").write_text(
        "[slurm]\npartition = theirs\ntime = 45\nconstraint = old\ncomment = 100%% size=big\nmail-user = a@b.c\n"
        "mail-type = None\nnomem = True\njob_dir = None\nimage_repo = x\n[local_cwd]\nlog_dir = /logs"
    )
    flags = create("--mesh m:1:cpu.small", "[monarch_slurm]\npartition = ours\nconstraint = None")
    assert {"partition=ours", "time=00:45:00", 'comment="100% size=big"', "mail-user=a@b.c"} < flags
    assert not [flag for flag in flags if re.match("mem|constraint|mail-type|chdir", flag)]
    assert re.fullmatch(r"monarch: in \S+, image_repo under \[slurm\] has no effect.\n", create.said)
    assert "comment=monarch:m:2" in create("-cfg comment=")


@seeded
@given(st.data())
def test_torchxconfig_reads_the_same_however_it_was_typed_and_saved(create, tmp_path, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    case, indent = pick(str.lower, str.upper, str.title), pick("", "  ", "\t")
    lines = [pick("", "# Zoë's", "; ours"), f"[{case(pick('slurm', 'monarch_slurm'))}]{pick('', ' ', ' # GPUs')}"]
    for key, value in {"partition": "gpu", "mail_user": "a@b.c", "gres": "gpu:A100:2", "qos": "None"}.items():
        key, quote = case(key.replace("_", pick("_", "-"))), pick("", '"', "'", "“")
        value = quote + value + quote.replace("“", "”")
        lines += [f"{indent}{key}{pick('=', ' = ', ': ', chr(9) + '= ')}{value}{pick('', ' ', ' # why', ' ; why')}"]
        lines += pick([], [""], ["# time = 5"])
    lines += [f"{indent}setup = {quote}module load cuda{quote.replace('“', '”')}".replace(" ", pick(" ", "\xa0"))]
    text = pick("\n", "\r\n", "\r").join(lines) + pick("", "\n")
    encoding = pick("utf-8", "utf-8-sig", "utf-16", "utf-16-be", *([] if {"“", "\xa0"} & set(text) else ["cp1252"]))
    (tmp_path / ".torchxconfig").write_bytes((("\ufeff" if encoding == "utf-16-be" else "") + text).encode(encoding))
    assert options.resolve({}) == {
        "partition": "gpu",
        "gres_gpus": "A100:2",
        "setup": "module load cuda",
        "sbatch": "--mail-user=a@b.c",
    }


def test_colours_padding_and_wide_letters_in_torchxconfig_do_no_harm(create):
    flags = create("", "[monarch_slurm]\n\x1b[32mpartition\x1b[0m = \uff47\uff50\uff55\nqos = high\0")
    assert {"partition=gpu", "qos=high"} < flags


def test_a_value_in_an_unknown_encoding_is_not_guessed(create, tmp_path):
    (tmp_path / ".torchxconfig").write_bytes("[slurm]\ncomment = Zoë".encode("cp1252"))
    with pytest.raises(UsageError, match="comment is not UTF-8"):
        options.resolve({})
