import asyncio
import ipaddress
import os
import socket

import pytest
from kit import Probe, notes, procs
from monarch_hpc.tools.network import AddrType

from monarch_hpc.actor import ActorError
from monarch_hpc.spmd import SPMDActor, setup_torch_elastic_env, setup_torch_elastic_env_async


def environments(place):
    return place.spawn("probe", Probe).run.call(lambda: dict(os.environ)).get().values()


def test_torchruns_variables():
    place = procs(hosts=2, gpus=3)
    setup_torch_elastic_env(place, "127.0.0.1", 1234)
    expected = {"RANK": 5, "ROLE_RANK": 5, "WORLD_SIZE": 6, "ROLE_WORLD_SIZE": 6, "LOCAL_RANK": 2, "ROLE_NAME": "rank"}
    expected |= {"LOCAL_WORLD_SIZE": 3, "GROUP_RANK": 1, "GROUP_WORLD_SIZE": 2, "GLOO_SOCKET_IFNAME": "lo"}
    expected |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1234}
    assert {name: str(value) for name, value in expected.items()}.items() <= environments(place)[5].items()
    with pytest.raises(ValueError, match="both"):
        setup_torch_elastic_env(place, master_port=1234)


def test_the_master_is_chosen_and_the_users_interface_kept(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "mine")
    place = procs(gpus=2)
    asyncio.run(setup_torch_elastic_env_async(place, use_ipaddr=AddrType.IPv4))
    first, second = ((env["MASTER_ADDR"], env["MASTER_PORT"], env["GLOO_SOCKET_IFNAME"]) for env in environments(place))
    assert first == second
    assert (ipaddress.ip_address(first[0]).version, first[2]) == (4, "mine")


def test_the_masters_port_is_kept_until_a_server_takes_it():
    place = procs(gpus=1)
    setup_torch_elastic_env(place)
    address = ("", int(environments(place)[0]["MASTER_PORT"]))
    with socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind(address)
    socket.create_server(address).close()


def test_spmd_actor_runs_scripts_and_modules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trainer.py").write_text(
        "import os, sys\nopen('log', 'a').write(f\"{__name__} {os.environ['RANK']} {sys.argv[1]}\\n\")\n"
        "sys.exit(sys.argv[1] == 'bad')"
    )
    place = procs(gpus=2)
    mesh = place.spawn("spmd", SPMDActor)
    address = mesh.slice(gpus=0).get_host_port.call_one(None).get()
    mesh.setup_env.call(*address).get()
    assert environments(place)[1]["MASTER_PORT"] == str(address[1])
    for args in (["trainer.py", "a"], ["-m", "trainer", "b"]):
        assert mesh.main.call(*address, args).get().values() == [True, True]
    assert sorted(notes(tmp_path / "log")) == [f"__main__ {rank} {arg}" for rank in (0, 1) for arg in "ab"]
    with pytest.raises(ActorError, match="exited with"):
        mesh.main.call(*address, ["trainer.py", "bad"]).get()
