import contextlib
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monarch_hpc import config

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def defaults():
    yield
    config.clear_runtime_config()


def test_defaults():
    expected = {
        "default_transport": "ipc",
        "enable_log_forwarding": False,
        "enable_file_capture": False,
        "tail_log_lines": 0,
        "message_delivery_timeout": "30s",
        "host_spawn_ready_timeout": "30s",
        "stop_actor_timeout": "10s",
        "cleanup_timeout": "3s",
        "mesh_terminate_timeout": "10s",
        "mesh_orphan_timeout": "1m",
        "outage_timeout": "10m",
        "mesh_attach_config_timeout": "1m",
        "codec_max_frame_length": 10 << 30,
    }
    assert expected.items() <= config.get_global_config().items()


def test_settings_are_kept_restored_and_forgotten():
    config.configure(tail_log_lines=5)
    with config.configured(cleanup_timeout="1s") as merged:
        assert (merged["tail_log_lines"], merged["cleanup_timeout"]) == (5, "1s")
    kept = pickle.loads(pickle.dumps(config.get_runtime_config()))
    assert kept == {"tail_log_lines": 5}
    config.clear_runtime_config()
    assert config.get_global_config()["tail_log_lines"] == 0
    config.configure(**kept)
    assert config.get_global_config()["tail_log_lines"] == 5


def test_a_wrong_setting_changes_nothing():
    with pytest.raises(ValueError, match="nearest is 'host_timeout'"):
        config.configure(tail_log_lines=1, host_timout="1s")
    with pytest.raises(ValueError, match="not a duration"):
        config.configure(host_timeout="10")
    with pytest.raises(TypeError, match="like '10s'"):
        config.configure(host_timeout=10)
    assert config.get_runtime_config() == {}


@pytest.mark.parametrize(
    ("text", "seconds"), [("500ms", 0.5), ("5s", 5), ("5sec", 5), ("1m", 60), (" 1H 30 Min\r\n", 5400), ("1.5s", 1.5)]
)
def test_durations(text, seconds):
    assert config.parse_duration(text) == seconds


@given(st.text("0123456789. smhdecin-", max_size=30))
def test_any_text_is_a_duration_or_refused(text):
    with contextlib.suppress(ValueError):
        assert 0 <= config.parse_duration(text) < float("inf")
