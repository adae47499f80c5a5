"""The commands that numbers, lines and rows give."""

import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monarch_hpc.errors import UsageError
from monarch_hpc.pool.commands.request import Request
from monarch_hpc.pool.commands.template import Template

pytestmark = pytest.mark.quick


def commands(source, text, *command):
    inputs = Request(list(command), source, str(text), {}, {}, "map").read()
    template = Template(command, inputs.columns)
    return [template.fill(row, number) for number, row in enumerate(inputs.rows, 1)]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1-3", "1 2 3"),
        (" 1 .. 3 ", "1 2 3"),
        ("{1..3}", "1 2 3"),
        ("1\u20133", "1 2 3"),
        ("0-20:10", "0 10 20"),
        ("1,5, 7-8", "1 5 7 8"),
        ("008-10", "008 009 010"),
        ("-1-1", "-1 0 1"),
    ],
)
def test_a_range_includes_both_ends(text, values):
    assert commands("range", text, "x") == [("x", value) for value in values.split()]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1:10", "not a range"),
        ("9-1", "Write 1-9"),
        ("1-9%2", "--jobs"),
        ("1-1,000", "comma"),
        ("1-999999999", "limit"),
    ],
)
def test_an_unclear_range_is_refused(text, message):
    with pytest.raises(UsageError, match=message):
        commands("range", text, "x")


def test_lines_are_read_as_editors_save_them(tmp_path):
    (spaced := tmp_path / "ends in a space ").touch()
    (file := tmp_path / "in").write_bytes(b"\xef\xbb\xbfa b\r\n\r\n  \n 'c' \t\r\xff.txt\n" + bytes(spaced))
    assert [os.fsencode(words[1]) for words in commands("inputs", file, "x")] == [
        b"a b",
        b" 'c'",
        b"\xff.txt",
        bytes(spaced),
    ]


@pytest.mark.parametrize(
    "text",
    [
        'learning rate,model\n0.1,small\n1e-3,"big, wide"\n',
        "\ufeffLearning_Rate;MODEL\r\n0.1;small\r\n;\r\n\r\n1e-3;big, wide",
        "model\tnote\tlearning-rate\t\t\nsmall\t\t0.1\nbig, wide\tx\t1e-3\t\t\n",
        'Runs of May, by model\n\n,learning rate , model\n0, 0.1, small\n,learning rate,model\n1, 1e-3, "big, wide"\n',
        "sep=;\nlearning rate;model\n0.1;small\n1e-3;big, wide\n",
        '```csv\nlearning rate,model\n0.1,small\n1e-3,"big, wide"\n```\n',
        "| learning rate | model |\n|---|:--|\n| 0.1 | small |\n| 1e-3 | big, wide |\n",
    ],
)
def test_a_table_is_read_as_people_save_it(tmp_path, text):
    (file := tmp_path / "runs.csv").write_text(text, newline="")
    expected = [("--lr=0.1", "small"), ("--lr=1e-3", "big, wide")]
    assert commands("table", file, "--lr={learning_rate}", "{Model}") == expected


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"rate,model\n1,a\n", r"no column \{lr\}.*It has: rate, model"),
        (b"lr,model\n0,1,a\n", "Line 2 .* more cells"),
        (b"lr,model\n1,a\nTotal\n", "Line 3 .* has no model"),
        (b'lr,model\n1,"a\n2,b\n', "quotes"),
        (b"lr,LR,model\n1,2,a\n", "two columns"),
        (b"lr;model\n0,1;a\n", r"Line 2 .*0,1.*0\.1"),
        (b"lr,model\n[s],-\n1,a\n", "Line 2 .* units"),
        (b"PK\x03\x04\xff", "CSV UTF-8"),
        (b"lr,model\n1," + b"x" * 110_000, "100,000 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unclear_table_is_refused_with_its_line(tmp_path, data, message):
    (file := tmp_path / "runs.csv").write_bytes(data)
    with pytest.raises(UsageError, match=message):
        commands("table", file, "{lr}", "{model}")


def test_braces_that_name_nothing_stay():
    words = ["{#}", "{/.}", "{//}", "{/}", "{.}", "{{}}", "${HOME}", '{"a": {"b": "{}"}}', "{print $1}", "{x}"]
    filled = ("7", "b", "a", "b.c", "a/b", "{}", "${HOME}", '{"a": {"b": "a/b.c"}}', "{print $1}", "{x}")
    assert Template(words, ()).fill(("a/b.c",), 7) == filled


@settings(max_examples=40)
@given(st.text("a '\"$`();&|<>*\\\n{}#~=!", min_size=1))
def test_a_value_stays_text_in_a_line_for_the_shell(value):
    line = """printf '%s\\0' {} "<{}>" '<{}>' "it's {}" "$(printf '%s.' "{}")" \\'{}"""
    for shell in (["sh", "-c"], ["env", "bash", "-o", "pipefail", "-Ec", "--"]):
        printed = subprocess.run(Template([*shell, line], ()).fill((value,), 1), capture_output=True, text=True).stdout
        assert printed.split("\0") == [value, f"<{value}>", f"<{value}>", f"it's {value}", f"{value}.", f"'{value}", ""]


@pytest.mark.parametrize(
    "line", ["sh -c 'echo {}'", "cat <<E\n{}\nE", "# it's\necho {}", 'echo "`echo {}`"', "echo \\{}"]
)
def test_a_value_that_a_shell_might_still_read_as_code_is_refused(line):
    template = Template(["sh", "-c", line], ())
    assert template.fill(("plain.txt",), 1)[2] == line.replace("{}", "plain.txt")
    with pytest.raises(UsageError, match="pass the value after it"):
        template.fill(("a; b",), 1)


def test_no_row_of_values_is_taken_for_a_rule_or_a_header(tmp_path):
    (file := tmp_path / "runs.csv").write_text("a,b\n--,--\n")
    assert commands("table", file, "{a}", "{b}") == [("--", "--")]
    file.write_text("word\nword\n")
    assert commands("table", file, "echo") == [("echo", "word")]


def test_numbers_are_passed_as_programs_read_them(tmp_path):
    (file := tmp_path / "runs.csv").write_text("lr;note\n0,01;2\u00b2\n2\u00a0000,5;a,b\n\uff10\uff0e\uff11;\n")
    assert commands("table", file, "{lr}", "{note}") == [("0.01", "2\u00b2"), ("2000.5", "a,b"), ("0.1", "")]
