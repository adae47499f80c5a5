import asyncio
import ipaddress
import os
import socket

import pytest
from kit import Probe, notes, procs

from monarch_hpc.actor import ActorError
from monarch_hpc.runtime.base.network import reserve_port
from monarch_hpc.spmd import SPMDActor, setup_torch_elastic_env, setup_torch_elastic_env_async
from monarch_hpc.tools.network import AddrType

pytestmark = pytest.mark.leak_check


def environments(place):
    return place.spawn("probe", Probe).run.call(lambda: dict(os.environ)).get().values()


def test_torchruns_variables():
    place = procs(hosts=2, gpus=3)
    setup_torch_elastic_env(place, "127.0.0.1", port := reserve_port())
    expected = {"RANK": 5, "ROLE_RANK": 5, "WORLD_SIZE": 6, "ROLE_WORLD_SIZE": 6, "LOCAL_RANK": 2, "ROLE_NAME": "rank"}
    expected |= {"LOCAL_WORLD_SIZE": 3, "GROUP_RANK": 1, "GROUP_WORLD_SIZE": 2, "GLOO_SOCKET_IFNAME": "lo"}
    expected |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_USE_AGENT_STORE": True}
    expected |= {"TORCHELASTIC_RUN_ID": environments(place)[0]["TORCHELASTIC_RUN_ID"], "TORCHELASTIC_RESTART_COUNT": 0}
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


def test_nobody_can_take_the_masters_port_and_a_taken_one_is_an_error():
    place = procs(gpus=1)
    address = place.spawn("spmd", SPMDActor).get_host_port.call_one().get()
    with pytest.raises(OSError, match="in use"):
        socket.create_server(address)
    setup_torch_elastic_env(place, *address)
    with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(ActorError, match="cannot listen at port"):
        setup_torch_elastic_env(place, *other.getsockname())


def test_the_store_keeps_to_the_allowed_ports_and_ends_with_its_mesh(monkeypatch):
    monkeypatch.setenv("MONARCH_PORTS", port := str(reserve_port()))
    place = procs(gpus=2)
    for _ in range(3):
        setup_torch_elastic_env(place)
    assert environments(place)[1]["MASTER_PORT"] == port
    place = place.respawn().get()
    setup_torch_elastic_env(place, "localhost", int(port))


@pytest.mark.quick
def test_procs_do_not_inherit_the_ranks_of_their_spawner(monkeypatch):
    of_the_task = ["SLURM_PROCID", "SLURM_NTASKS", "SLURM_STEP_NODELIST", "SLURM_CPU_BIND_LIST", "PMI_RANK", "RANK"]
    of_the_task += ["OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK", "TORCHELASTIC_RUN_ID", "MASTER_PORT"]
    of_the_job = ["SLURM_ARRAY_TASK_ID", "SLURM_RESTART_COUNT", "SLURM_NODELIST", "SLURM_CPUS_ON_NODE", "OMPI_MCA_btl"]
    for name in of_the_task + of_the_job:
        monkeypatch.setenv(name, "1")
    assert environments(procs())[0].keys() & {*of_the_task, *of_the_job} == set(of_the_job)


def test_spmd_actors_on_respawned_procs_get_a_new_store():
    place, address, ids = procs(gpus=2), ("127.0.0.1", reserve_port()), []
    for _ in range(2):
        place.spawn("spmd", SPMDActor).setup_env.call(*address).get()
        ids += [env["TORCHELASTIC_RUN_ID"] for env in environments(place)]
        place = place.respawn(keep_live=True).get()
    assert ids[0] == ids[1] != ids[2] == ids[3]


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
