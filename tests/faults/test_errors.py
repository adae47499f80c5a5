"""Errors that reach a caller, while the actor lives."""

import socket
import sys
import threading

import pytest
from kit import AsyncProbe, Probe, fail, probes

from monarch_hpc.actor import ActorError, current_rank

pytestmark = pytest.mark.quick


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
