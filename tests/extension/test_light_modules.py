import sys

import pytest

pytestmark = pytest.mark.quick


def test_the_modules_for_commands_load_no_actor_code(sh):
    code = "import sys; from monarch_hpc.extension import inspection, network, system; print(*sys.modules)"
    loaded = sh.run(sys.executable, "-c", code).stdout.split()
    assert [name for name in ("monarch_hpc.actor", "cloudpickle", "torch") if name in loaded] == []
