"""The table of settings: each one's default, its variable, and the values that it takes."""

from __future__ import annotations

import enum
from typing import Any

from monarch_hpc.config import durations
from monarch_hpc.errors import UsageError


class ChannelTransport(str, enum.Enum):
    """Where a controller's own daemon listens. Those with TLS or QUIC are refused."""

    Unix = Local = "ipc"
    Tcp = TcpWithHostname = "tcp"
    TcpWithLocalhost = "tcp://127.0.0.1:0"
    Tls = "tls"
    Quic = "quic"
    MetaTlsWithHostname = "metatls-hostname"
    MetaTlsWithIpV6 = "metatls"
    MetaQuicWithHostname = "metaquic-hostname"
    MetaQuicWithIpV6 = "metaquic"


class Encoding(str, enum.Enum):
    """The values of `default_encoding`, which has no effect."""

    Bincode = "bincode"
    Json = "json"
    Multipart = "multipart"


# Both tables are by the prefix of the keys' variables, and `None` stands for no variable. A setting takes values of its
# default's type. A text that begins with a digit is a duration, and `None` stands for a number or `None`.
_HONOURED: dict[str | None, dict[str, Any]] = {
    None: {
        "host_timeout": "10s",
        "outage_timeout": "10m",
        "fault_timeout": "10m",
        "exit_timeout": "10m",
        "prefix_python_logs_with_actor": True,
        "post_mortem": False,
        "preload_torch": True,
        "mailbox_bytes": 256 << 20,
    },
    "HYPERACTOR_": {
        "message_delivery_timeout": "30s",
        "host_spawn_ready_timeout": "30s",
        "stop_actor_timeout": "10s",
        "cleanup_timeout": "3s",
        "mesh_terminate_timeout": "10s",
        "process_exit_timeout": "10s",
        "mesh_orphan_timeout": "1m",
        "mesh_attach_config_timeout": "1m",
        "mesh_proc_spawn_max_idle": "30s",
        "codec_max_frame_length": 10 << 30,
        "prefix_with_rank": True,
    },
    "HYPERACTOR_MESH_": {
        "default_transport": "ipc",
        "enable_log_forwarding": False,
        "enable_file_capture": False,
        "tail_log_lines": 0,
        "actor_spawn_max_idle": "30s",
        "proc_stop_max_idle": "30s",
        "get_proc_state_max_idle": "1m",
        "get_actor_state_max_idle": "30s",
        "supervision_watchdog_timeout": "2m",
    },
    "MONARCH_": {
        "rdma_backend": "tcp",
        "rdma_allow_tcp_fallback": True,
        "rdma_disable_ibverbs": False,
        "rdma_max_chunk_size_mb": 64,
    },
}
# These tune Monarch's own runtime. They are checked and read back, and nothing else reads them.
_WITHOUT_EFFECT: dict[str | None, dict[str, Any]] = {
    None: {"default_encoding": Encoding.Multipart, "file_log_level": "", "stop_grace_period": "10s"},
    "HYPERACTOR_": {
        "channel_net_rx_buffer_full_check_interval": "5s",
        "channel_reconnect_timeout": "1m",
        "channel_tcp_congestion": "",
        "channel_tcp_keepalive_idle": "1m",
        "enable_dest_actor_reordering_buffer": True,
        "force_file_log": False,
        "forwarder_flush_timeout": "5s",
        "mesh_admin_addr": "[::]:1729",
        "mesh_admin_config_dump_bridge_timeout": "5s",
        "mesh_admin_max_concurrent_resolves": 2,
        "mesh_admin_pyspy_bridge_timeout": "13s",
        "mesh_admin_pyspy_client_timeout": "20s",
        "mesh_admin_pyspy_max_profile_duration": "5m",
        "mesh_admin_pyspy_timeout": "10s",
        "mesh_admin_query_child_timeout": "100ms",
        "mesh_admin_resolve_actor_timeout": "200ms",
        "mesh_admin_single_host_timeout": "3s",
        "mesh_admin_tree_timeout": "10s",
        "mesh_bootstrap_enable_pdeathsig": True,
        "mesh_terminate_concurrency": 16,
        "message_ack_every_n_messages": 1000,
        "message_ack_time_interval": "500ms",
        "message_latency_sampling_rate": 0.01,
        "message_ttl_default": 64,
        "pending_actor_delivery_timeout": "30s",
        "process_memory_metric_interval": "5m",
        "read_log_buffer": 100,
        "sequencer_max_locked_keys": 128,
        "server_heartbeat_interval": "1s",
        "split_max_buffer_age": "50ms",
        "split_max_buffer_size": 5,
        "terminated_snapshot_retention": 100,
    },
    "HYPERACTOR_MESH_": {
        "max_cast_dimension_size": 16,
        "max_cast_fanout": 16,
        "proc_launcher_kind": "",
        "use_direct_spawn": False,
    },
    "MONARCH_": {
        "rdma_cq_poller_per_device": True,
        "rdma_host_odp": False,
        "rdma_ibverbs_target": "",
        "rdma_max_nics_per_buffer": None,
        "rdma_min_stripe_size_kb": 512,
        "rdma_peer_device_affinity": "",
        "rdma_qp_init_timeout": "30s",
        "rdma_qps_per_cq": 64,
        "rdma_qps_per_peer": 4,
        "rdma_runtime_worker_threads": 4,
        "rdma_tcp_fallback_parallelism": 1,
        "tokio_worker_threads": None,
    },
    "MONARCH_HYPERACTOR_": {"enable_unawaited_python_task_traceback": False, "small_write_threshold": 256},
}
# Their variables have no prefix, so other programs may mean something else by them.
_TRACING = {
    "enable_otel_metrics": True,
    "enable_otel_tracing": True,
    "enable_recorder_tracing": True,
    "enable_sqlite_tracing": False,
    "monarch_log_suffix": "",
    "otel_metric_export_interval": "1s",
    "pyspy_bin": "",
    "scuba_log_enter_exit": False,
}
_GROUPS = [*_HONOURED.items(), *_WITHOUT_EFFECT.items(), (None, _TRACING)]
DEFAULTS = {key: default for _, group in _GROUPS for key, default in group.items()}
VARIABLES = {prefix + key.upper(): key for prefix, group in _GROUPS if prefix for key in group}

# A limit of ours -> Monarch's limits on the same wait. We give up no sooner than any of those that is set.
_SILENCE = (
    "mesh_proc_spawn_max_idle",
    "actor_spawn_max_idle",
    "get_proc_state_max_idle",
    "get_actor_state_max_idle",
    "supervision_watchdog_timeout",
)
PATIENCE = {
    "host_timeout": _SILENCE,
    "host_spawn_ready_timeout": _SILENCE,
    "message_delivery_timeout": _SILENCE,
    "mesh_terminate_timeout": ("process_exit_timeout", "proc_stop_max_idle"),
}

_BOOLEANS = {"1": True, "true": True, "0": False, "false": False}


def _transport(text: str) -> str:
    text = text.strip()
    scheme = text.lower().partition(":")[0]
    if scheme.startswith(("tls", "quic", "metatls", "metaquic")) and (":" not in text or "://" in text):
        raise UsageError(f'There is no {scheme} transport. Use "tcp", which is authenticated and encrypted here.')
    return {"ipc": "ipc", "unix": "ipc", "tcp": "tcp"}.get(text.lower(), text)


def checked(key: str, value: Any) -> Any:
    """Return a setting's value as it is read back."""
    if key not in DEFAULTS:
        import difflib

        nearest = difflib.get_close_matches(key.lower(), DEFAULTS, n=1, cutoff=0)[0]
        raise UsageError(f"Unknown setting {key!r}. The nearest is {nearest!r}; get_global_config() lists them all.")
    default = DEFAULTS[key]
    if isinstance(default, Encoding) and value in list(Encoding):  # It reaches a proc as text.
        return Encoding(value)
    kinds: Any = int | None if default is None else int | float if isinstance(default, float) else type(default)
    if not isinstance(value, kinds):
        raise TypeError(f"{key} takes a value like {1 if default is None else default!r}, not {value!r}.")
    if isinstance(default, int | float | None) and (value or 0) < 0:
        raise UsageError(f"{key} cannot be negative, but got {value}.")
    if key == "rdma_backend" and (value := value.strip().lower()) not in ("tcp", "nixl"):
        raise UsageError(f'rdma_backend is "tcp" or "nixl", not {value!r}. For InfiniBand and RoCE, use "nixl".')
    if key == "default_transport":
        return _transport(value)
    return durations.normalized(value) if isinstance(default, str) and default[:1].isdigit() else value


def from_text(key: str, text: str) -> Any:
    """Return the value that a setting's variable gives it."""
    default, text = DEFAULTS[key], text.strip()
    if isinstance(default, bool):
        if text.lower() not in _BOOLEANS:
            raise UsageError(f"{text!r} is not 1, true, 0 or false.")
        return _BOOLEANS[text.lower()]
    try:
        value = text if isinstance(default, str) else float(text) if isinstance(default, float) else int(text)
    except ValueError:
        raise UsageError(f"{text!r} is not a number like {default or 1}.") from None
    return checked(key, value)
