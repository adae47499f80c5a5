"""Syncing code to nodes that cannot see it."""

import pytest

pytestmark = pytest.mark.slurm


def test_synced_code_changes_a_live_actor_on_nodes_that_cannot_see_it(lab):
    user = lab.up(2)
    script = user.script('''
        import tempfile
        from monarch_hpc.tools.config.workspace import Workspace
        MODEL = """
        from monarch_hpc.actor import Actor, endpoint
        class Model(Actor):
            calls = 0
            @endpoint
            def predict(self):
                self.calls += 1
                return {}, self.calls
        """
        hosts = job.connect().m
        with tempfile.TemporaryDirectory(dir="/tmp") as source:
            assert not any(ask(hosts, lambda: os.path.exists(source)))
            sys.path.insert(0, source)
            for version in (1, 2):
                Path(source, "model.py").write_text(MODEL.format(version))
                hosts.sync_workspace(Workspace([source]), auto_reload=True).get()
                if version == 1:
                    from model import Model
                    models = hosts.spawn_procs({"gpus": 2}).spawn("model", Model)
                print(*set(models.predict.call().get().values()))
    ''')
    assert user.monarch("run", "-s", "slurm", "--mesh", "m:2", script) == "(1, 1)\n(2, 2)"
    lab.assert_clean()
