import contextlib
import os
import pickle
from unittest import mock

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


@pytest.mark.parametrize(
    ("text", "normal"),
    [("300s", "5m"), ("90 Sec", "1m 30s"), ("1.5s", "1s 500ms"), ("36h", "1day 12h"), ("1w", "7days"), ("0ms", "0s")],
)
def test_a_duration_reads_back_in_its_normal_form(text, normal):
    with config.configured(actor_spawn_max_idle=text) as settings:
        assert settings["actor_spawn_max_idle"] == normal


@given(st.integers(0, 10**12 - 1), st.sampled_from(["ns", "us", "ms", "s", "m"]))
def test_the_normal_form_is_the_same_length_of_time(count, unit):
    with config.configured(stop_grace_period=f"{count}{unit}") as settings:
        assert config.parse_duration(settings["stop_grace_period"]) == config.parse_duration(f"{count}{unit}")


def test_all_of_monarchs_keys_are_there_and_take_their_own_values():
    settings = config.get_global_config()
    assert len(settings) == 84 + 9
    config.configure(**settings)
    assert config.get_global_config() == settings
    config.configure(tokio_worker_threads=3, message_latency_sampling_rate=1, default_encoding=config.Encoding.Json)
    assert config.get_global_config()["default_encoding"] is config.Encoding.Json


@pytest.mark.parametrize(
    "wrong",
    [
        {"actor_spawn_max_idle": "soon"},
        {"message_ack_time_interval": 10},
        {"split_max_buffer_size": "5"},
        {"prefix_with_rank": 1},
        {"default_encoding": "morse"},
        {"tokio_worker_threads": "many"},
    ],
)
def test_a_value_of_the_wrong_kind_is_a_type_error(wrong):
    with pytest.raises(TypeError):
        config.configure(**wrong)


@pytest.mark.parametrize("name", [one for one in config.ChannelTransport.__members__ if "Tls" in one or "Quic" in one])
def test_a_transport_that_is_not_here_is_refused(name):
    with pytest.raises(ValueError, match='Use "tcp"'):
        config.configure(default_transport=config.ChannelTransport[name])


def test_configure_beats_a_variable_which_beats_the_default(capsys):
    variables = {
        "HYPERACTOR_MESH_TAIL_LOG_LINES": " 7\r",
        "HYPERACTOR_PREFIX_WITH_RANK": "False",
        "MONARCH_RDMA_DISABLE_IBVERBS": "1",
        "HYPERACTOR_CLEANUP_TIMEOUT": "a while",
        "HYPERACTOR_NO_SUCH_KEY": "1",
    }
    keys = ("tail_log_lines", "prefix_with_rank", "rdma_disable_ibverbs", "cleanup_timeout")
    with mock.patch.dict(os.environ, variables):
        assert [config.get_global_config()[key] for key in keys] == [7, False, True, "3s"]
        with config.configured(tail_log_lines=9) as settings:
            assert settings["tail_log_lines"] == 9
        assert (config.get_global_config()["tail_log_lines"], config.get_runtime_config()) == (7, {})
    assert config.get_global_config()["tail_log_lines"] == 0
    assert [line.split(":")[1] for line in capsys.readouterr().err.splitlines()] == [
        " ignoring HYPERACTOR_CLEANUP_TIMEOUT"
    ]
