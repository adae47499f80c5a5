"""The keywords, private attributes and helpers that Monarch's programs use."""

import inspect
import os
import pickle
import sys

import pytest
from kit import Probe, ask, procs
from shell import alive

from monarch._rust_bindings.monarch_hyperactor.shape import Shape, Slice
from monarch._src.actor.endpoint import EndpointProperty
from monarch.actor import Actor, Channel, ValueMesh, endpoint, get_or_spawn_controller, shutdown_context, this_host
from monarch.config import get_global_config, parametrize_config, parametrize_config_pointwise
from monarch.job import JobState, hosts_from_config

pytestmark = [pytest.mark.quick, pytest.mark.leak_check]


class Named(Actor):
    def __init__(self, name=None, Class=None):
        self.given = name, Class

    @endpoint
    def get_given(self):
        return self.given

    def plain(self): ...


def test_name_and_class_go_to_the_actor_once_they_have_come_by_position():
    place = procs()
    assert place.spawn(name="a", Class=Named).get_given.call_one().get() == (None, None)
    assert place.spawn("b", Class=Named, name="mine").get_given.call_one().get() == ("mine", None)
    assert place.spawn("c", Named, name=1, Class=2).get_given.call_one().get() == (1, 2)
    assert get_or_spawn_controller(name="one", Class=Named).get().get_given.call_one().get() == (None, None)
    assert inspect.signature(place.spawn).bind(name="d", Class=Named).args == ("d", Named)
    with pytest.raises(TypeError, match="missing the argument 'Class'"):
        place.spawn(name="e")
    shutdown_context(host_timeout=5).get()


def test_a_parameter_takes_monarchs_keyword_and_ours():
    port, receiver = Channel.open()
    port.send(obj=1)
    port.send(value=2)
    port.exception(e=KeyError("sent"))
    assert [receiver.recv().get(), receiver.recv().get()] == [1, 2]
    with pytest.raises(KeyError, match="sent"):
        receiver.recv().get()
    with pytest.raises(TypeError, match="obj= or value=, not both"):
        port.send(obj=1, value=2)
    for keyword in ("python_executable", "path"):
        hosts = this_host().with_python_executable(**{keyword: sys.executable})
        assert JobState(hosts={"a": hosts})._hosts == JobState(meshes={"a": hosts})._hosts == {"a": hosts}


def test_labels_and_the_procs_of_actors():
    place = hosts_from_config("any").spawn_procs({"gpus": 1})
    actors = place.spawn("probe", Probe)
    pids = actors.run.call(os.getpid).get()
    assert [mesh._labels for mesh in (place, actors, pids, actors.slice(hosts=1))] == [["hosts", "gpus"]] * 3 + [
        ["gpus"]
    ]
    assert actors.slice(hosts=1)._proc_mesh is actors._proc_mesh is place
    copy = pickle.loads(pickle.dumps(actors.slice(hosts=1)))
    assert ask(copy._proc_mesh, os.getpid) == pids.values()
    actors._proc_mesh.stop().get()
    assert not any(map(alive, pids.values()))


def test_a_library_finds_the_endpoints_of_a_class_and_their_functions():
    def endpoints():
        found = inspect.getmembers(Named, lambda one: isinstance(one, EndpointProperty))
        return [(name, one._method(Named("x"))) for name, one in found]

    assert [endpoints()] == ask(procs(), endpoints) == [[("get_given", ("x", None))]]


def test_shapes():
    shape = Shape(["a", "b"], Slice(offset=2, sizes=[2, 3], strides=[3, 1]))
    assert (shape.coordinates(4), shape.index(a=1).ranks(), len(Shape.unity())) == ({"a": 0, "b": 2}, [5, 6, 7], 1)
    assert (shape.ndslice.get(1), shape.ndslice.ndim, shape.ndslice.nditem([1, 1])) == (3, 2, 6)
    assert ValueMesh.from_indexed(shape.index(b=0), [(1, "x"), (0, "y")]).values() == ["y", "x"]


@parametrize_config(tail_log_lines={3, 4}, prefix_with_rank={True, False})
def test_under_each_combination_of_settings(request):
    settings = get_global_config()
    assert request.node.name.endswith(f"[{settings['tail_log_lines']}-{settings['prefix_with_rank']}]")


@parametrize_config_pointwise(tail_log_lines=[3, 4], split_max_buffer_size=[30, 40])
def test_under_each_row_of_settings():
    assert get_global_config()["split_max_buffer_size"] == 10 * get_global_config()["tail_log_lines"]


def test_a_forwarder_puts_records_into_the_trace_once(sh):
    script = sh.script("""
        import logging
        from monarch._src.actor.telemetry import TracingForwarder
        from monarch_hpc.actor import this_host

        def talk():
            from monarch_hpc.runtime.execution.wiring import runtime

            logging.getLogger("forwarded").addHandler(TracingForwarder())
            for name in ("forwarded", "other"):
                logging.getLogger(name).warning("from %s", name)
            return [text.split()[-1] for kind, text, *_ in runtime().log.spans if kind == "log"]

        print(*ask(this_host(), talk)[0])
    """)
    assert sh.run(sys.executable, script).stdout == "forwarded other\n"
    assert sh.run(sys.executable, script, MONARCH_PYTHON_LOG_TRACING="0").stdout == "forwarded\n"
