"""Errors that reach a caller, while the actor lives."""

import socket
import sys
import threading
import traceback
import types

import pytest
from kit import AsyncProbe, Probe, fail, probes, procs

from monarch_hpc.actor import ActorError, current_rank

pytestmark = [pytest.mark.leak_check, pytest.mark.quick]


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


class PickyError(Exception):
    def __init__(self, a, b):
        super().__init__(f"{a} and {b}")


@pytest.fixture(params=[Probe, AsyncProbe])
def probe(request):
    mesh = probes(request.param)
    yield mesh
    assert mesh.run.call_one(int, "1").get() == 1


def test_an_exception_arrives_with_its_chain(probe):
    def chained():
        try:
            {}["inner"]
        except KeyError as error:
            raise ValueError("outer") from error

    error = probe.run.call_one(chained).exception()
    assert type(error) is ActorError
    assert (type(error.exception), error.exception.args) == (ValueError, ("outer",))
    for part in ("Actor call probe.run failed", "KeyError: 'inner'", '{}["inner"]', "in chained"):
        assert part in str(error)
    assert "monarch_hpc/" not in str(error)


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (threading.Lock, "cannot pickle"),
        (lambda: fail(ValueError("held", threading.Lock())), "held"),
        (lambda: fail(ValueError("odd", Unloadable())), "odd"),
        (lambda: fail(PickyError("this", "that")), "this and that"),
        (lambda: fail(StopIteration("early")), "StopIteration"),
    ],
)
def test_a_result_or_exception_that_cannot_travel(probe, function, text):
    with pytest.raises(ActorError, match=text):
        probe.run.call_one(function).get()


def test_an_argument_or_result_that_cannot_be_loaded(probe):
    with pytest.raises(ActorError, match="not a number"):
        probe.run.call_one(id, Unloadable()).get()
    with pytest.raises((ActorError, ValueError), match="not a number"):
        probe.run.call_one(Unloadable).get()


def test_a_module_that_the_worker_lacks_is_named(probe, tmp_path, monkeypatch):
    probe.get()
    (tmp_path / "only_here.py").write_text("def function(): ...")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ActorError) as caught:
        probe.run.call_one(__import__("only_here").function).get()
    del sys.modules["only_here"]
    for part in ("only_here", socket.gethostname(), "site-packages"):
        assert part in str(caught.value)


def test_an_error_leads_with_cause_actor_rank_and_host():
    mesh = probes(gpus=4).slice(gpus=slice(1, 4))
    error = mesh.run.call(lambda: 1 / (current_rank().rank - 2)).exception()
    assert (error.rank, dict(error.point), error.hostname) == (2, {"gpus": 2}, socket.gethostname())
    head = "\n".join(str(error).splitlines()[:2])
    for part in ("ZeroDivisionError", "probe.run", "rank 2", socket.gethostname()):
        assert part in head


def test_equal_errors_print_once():
    mesh = probes(gpus=4)
    mesh.run.call(int).get()
    error = mesh.run.call(lambda: 1 / 0).exception()
    assert str(error).count("Traceback") == 1


def test_source_shows_for_code_that_has_no_file_on_the_worker(sh):
    script = sh.script("""
        from monarch_hpc.actor import this_host
        import linecache
        linecache.cache["<cell>"] = (0, None, [code := "def broken(): return 1 / 0  # from a cell\\n"], "<cell>")
        exec(compile(code, "<cell>", "exec"))
        ask(this_host(), broken)
    """)
    assert "# from a cell" in sh.run(sys.executable, script, status=1).stderr


class Formatting(OSError):
    __slots__ = ("shard",)

    def __init__(self, shard):
        super().__init__(5, f"shard {shard} is bad")
        self.shard, self.lock = shard, threading.Lock()


@pytest.mark.quick
def test_an_exception_arrives_whole(probe):
    def chained():
        try:
            try:
                raise ValueError("odd", Unloadable())
            except ValueError:
                raise PickyError("this", "that")  # noqa: B904
        except PickyError as error:
            raise Formatting(7) from error

    error = probe.run.call_one(chained).exception().exception
    assert (type(error), str(error), error.errno, error.shard) == (Formatting, "[Errno 5] shard 7 is bad", 5, 7)
    assert "lock" in error.lock
    cause = error.__cause__
    assert (type(cause), cause.args, error.__context__, error.__suppress_context__) == (
        PickyError,
        ("this and that",),
        cause,
        True,
    )
    assert (cause.__cause__, "odd" in str(cause.__context__)) == (None, True)


@pytest.mark.quick
def test_what_cannot_be_pickled_is_named_by_its_place():
    class Holder(Probe):
        def __init__(self, settings): ...

    probe, guard = probes(), threading.Lock()
    settings = {"runs": [1, types.SimpleNamespace(writer=guard)]}
    with pytest.raises(
        TypeError, match=r"probe.run\(\): the argument args\[0\]\['runs'\]\[1\].writer cannot be pickled"
    ):
        probe.run.call_one(id, settings)
    with pytest.raises(TypeError, match=r"the argument function, in the variable guard of <lambda>\(\)"):
        probe.run.call_one(lambda: guard)
    with pytest.raises(TypeError, match=r"Holder\(\): the argument settings\['runs'\]"):
        procs().spawn("holder", Holder, settings)
    with pytest.raises(ActorError, match=r"The result\[1\]\['rows'\] cannot be pickled"):
        probe.run.call_one(lambda: (1, {"rows": (row for row in ())})).get()


def test_errors_from_one_place_each_have_their_own_text_and_line():
    def refuse(error, is_first):
        if is_first:
            raise error  # The first.
        raise error  # The second.

    probe = probes()
    for error, is_first in [
        (ValueError("a"), True),
        (KeyError("b"), True),
        (OSError(2, "c"), False),
        (ValueError(), False),
    ]:
        text = str(probe.run.call_one(refuse, error, is_first).exception())
        assert text.endswith("".join(traceback.format_exception_only(error)).rstrip())
        assert ("# The first." in text, "# The second." in text) == (is_first, not is_first)
