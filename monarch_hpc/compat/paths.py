"""The table of Monarch's import paths, and of what to use in place of those that have no twin here."""

_ACTOR = "monarch_hpc.actor:*"
_JOB = "monarch_hpc.job:*"
_SHAPE = "monarch_hpc.shape:Extent,Point,Shape,Slice"
_MESH_TRAIT = "monarch_hpc.compat.twins:MeshTrait"
_BINDINGS = "_rust_bindings.monarch_hyperactor"
_COMMANDS = [
    "monarch_hpc.debugger.client:debug",
    "monarch_hpc.launch.commands:bounce,create,get_or_create,info,kill,server_ready,stop",
    "monarch_hpc.job.current:apply_job,context_create,context_ls,context_rm,context_use,load_current_job",
    "monarch_hpc.job.executing:exec_on_job",
    "monarch_hpc.job:DEFAULT_JOB_PATH",
    "monarch_hpc.compat.twins:kill_and_confirm",
]
_ACTOR_MESH = [
    _ACTOR,
    "monarch_hpc.actor.instance:Instance",
    "monarch_hpc.compat.twins:CreatorInstance,EndpointProperty,MeshTrait,NotAnEndpoint,RankedPortReceiver,_context",
]
_TELEMETRY = "monarch_hpc.actor.telemetry:Counter,Histogram,Meter,TracingForwarder,get_meter,span,traced"

# A path below the package -> what it holds, as "module:name,name". A row for a module that has a file adds to it.
PATHS: dict[str, list[str]] = {
    "_rust_bindings": ["monarch_hpc.compat.twins:has_tensor_engine"],
    _BINDINGS: [],
    f"{_BINDINGS}.alloc": ["monarch_hpc.allocator:AllocConstraints,AllocSpec"],
    f"{_BINDINGS}.channel": ["monarch_hpc.allocator:ChannelAddr,ChannelTransport"],
    f"{_BINDINGS}.config": ["monarch_hpc.config:*", "monarch_hpc.compat.twins:reload_config_from_env"],
    f"{_BINDINGS}.context": ["monarch_hpc.actor.instance:Context,Instance"],
    f"{_BINDINGS}.host_mesh": ["monarch_hpc.actor:BootstrapCommand"],
    f"{_BINDINGS}.proc_mesh": ["monarch_hpc.actor:ProcEvent"],
    f"{_BINDINGS}.shape": [_SHAPE],
    f"{_BINDINGS}.supervision": ["monarch_hpc.actor:MeshFailure,SupervisionError"],
    f"{_BINDINGS}.value_mesh": ["monarch_hpc.actor:ValueMesh"],
    "_rust_bindings.rdma": ["monarch_hpc.rdma:is_ibverbs_available", "monarch_hpc.compat.twins:rdma_supported"],
    "_src": [],
    "_src.actor": ["monarch_hpc.actor:config"],
    "_src.actor.actor_mesh": _ACTOR_MESH,
    "_src.actor.allocator": ["monarch_hpc.allocator:*"],
    "_src.actor.bootstrap": [_ACTOR],
    "_src.actor.bootstrap_main": ["monarch_hpc.runtime.daemon.forkserver:main"],
    "_src.actor.concurrent": ["monarch_hpc.actor:concurrent_endpoint"],
    "_src.actor.debugger": [],
    "_src.actor.debugger.debug_controller": ["monarch_hpc.actor:debug_controller"],
    "_src.actor.endpoint": [
        "monarch_hpc.actor:Endpoint,endpoint",
        "monarch_hpc.compat.twins:EndpointProperty,NotAnEndpoint",
    ],
    "_src.actor.future": ["monarch_hpc.actor:Future"],
    "_src.actor.host_mesh": [_ACTOR],
    "_src.actor.mock": ["monarch_hpc.actor.mock:get_actor_class,patch_actor,patch_tensor_engine"],
    "_src.actor.proc_mesh": [_ACTOR, "monarch_hpc.compat.twins:get_active_proc_meshes"],
    "_src.actor.returns_future": ["monarch_hpc.actor:returns_future"],
    "_src.actor.shape": [_SHAPE, _MESH_TRAIT, "monarch_hpc.actor:NDSlice"],
    "_src.actor.supervision": ["monarch_hpc.actor:MeshFailure,unhandled_fault_hook"],
    "_src.actor.telemetry": [_TELEMETRY, "monarch_hpc.compat.twins:METER,UpDownCounter"],
    "_src.job": [],
    "_src.job.host_mesh": ["monarch_hpc.job:hosts_from_config"],
    "_src.job.job": [_JOB],
    "_src.job.job_components": ["monarch_hpc.job:MeshAdminConfig"],
    "_src.job.job_state": ["monarch_hpc.job:JobState"],
    "_src.job.process": ["monarch_hpc.job:ProcessJob"],
    "_src.job.slurm": ["monarch_hpc.job:SlurmJob"],
    "_src.job.spmd": ["monarch_hpc.job.spmd:*"],
    "_src.job.telemetry_config": ["monarch_hpc.job:TelemetryConfig"],
    "_src.rdma": [],
    "_src.rdma.rdma": ["monarch_hpc.rdma:*"],
    "_src.spmd": ["monarch_hpc.spmd:*"],
    "_src.spmd.actor": ["monarch_hpc.spmd:SPMDActor"],
    "_src.spmd.host_mesh": [],
    "_src.tools": [],
    "_src.tools.commands": _COMMANDS,
    "_testing": ["monarch_hpc.tensor.starting:mock_mesh"],
    "actor.concurrent": ["monarch_hpc.actor:concurrent_endpoint"],
    "actor_mesh": [_ACTOR],
    "cached_remote_function": ["monarch_hpc.tensor.api.gradients:remote_autograd_function"],
    "common": [],
    "common._coalescing": ["monarch_hpc:coalescing,compile"],
    "common.device_mesh": ["monarch_hpc:DeviceMesh,RemoteProcessGroup,get_active_mesh,no_mesh,slice_mesh,to_mesh"],
    "common.future": ["monarch_hpc:Future"],
    "common.invocation": ["monarch_hpc:DeviceException,RemoteException"],
    "common.messages": ["monarch_hpc.simulator.messages:CallFunction,Reduce,SendTensor,TensorFactory,TensorRef"],
    "common.opaque_ref": ["monarch_hpc:OpaqueRef"],
    "common.remote": ["monarch_hpc:call_on_shard_and_fetch,remote"],
    "common.stream": ["monarch_hpc:Stream,get_active_stream"],
    "common.tensor": ["monarch_hpc:Tensor,reduce,reduce_"],
    "config": ["monarch_hpc.compat.twins:parametrize_config,parametrize_config_pointwise"],
    "fetch": ["monarch_hpc:call_on_shard_and_fetch,fetch_shard,inspect,show"],
    "gradient": ["monarch_hpc.tensor.api.gradients:GradientGenerator"],
    "gradient_generator": ["monarch_hpc.tensor.api.gradients:grad_function,grad_generator,gradient_execution_order"],
    "mesh_controller": ["monarch_hpc:RemoteException,spawn_tensor_engine"],
    "opaque_module": ["monarch_hpc.tensor.api.opaque:OpaqueModule"],
    "opaque_object": ["monarch_hpc.tensor.api.opaque:OpaqueObject,opaque_method"],
    "proc_mesh": [_ACTOR],
    "python_local_mesh": ["monarch_hpc.tensor.starting:python_local_mesh"],
    "tensor_engine": ["monarch_hpc.rdma:RDMABuffer,is_available"],
    "tools": [],
    "tools.cli": ["monarch_hpc.cli:get_parser,main"],
    "tools.commands": _COMMANDS,
    "tools.components": [],
    "tools.components.hyperactor": ["monarch_hpc.components:host_mesh"],
    "tools.config": ["monarch_hpc.launch.commands:Config", "monarch_hpc.workspace:Workspace"],
    "tools.config.environment": ["monarch_hpc.workspace:CondaEnvironment"],
    "tools.config.workspace": ["monarch_hpc.workspace:CondaEnvironment,Workspace"],
    "tools.mesh_spec": [
        "monarch_hpc.runtime.base.network:get_sockaddr",
        "monarch_hpc.launch.store.specs:MeshSpec,ServerSpec,mesh_spec_from_metadata,mesh_spec_from_str,tag_as_metadata",
    ],
    "tools.network": ["monarch_hpc.runtime.base.network:AddrType,get_sockaddr"],
    "utils": ["monarch_hpc.compat.twins:setup_env_for_distributed"],
}

# Parts of paths, or names -> what to use. The last part of a path that is listed here decides.
INSTEAD = {
    "kubernetes KubernetesJob meta mast mast_reserve MASTJob SSHJob LoginJob PortForwarder port_forward": (
        "Use monarch.job.SlurmJob or ProcessJob, or subclass JobTrait for another scheduler."
    ),
    "gather_mount remotemount mount_config": "Use the shared file system, or hosts.sync_workspace(...).",
    "distributed_telemetry monarch_dashboard telemetry_actor log_with_tracing get_monarch_tracer": (
        "Use logging and monarch.actor.span, and look at them with `monarch top` and `monarch trace`."
    ),
    "host_mesh_from_store StoreLike": "Use monarch.job.spmd.StoreJob.from_store.",
    "shell shell_on_job BashActor": "Use `monarch exec`, or monarch.job.exec_command.",
    "service_identity ProcId Uid new_service_proc_id service_proc_addr service_proc_addrs serialize_service_proc_ids "
    "deserialize_service_proc_ids ranked_service_proc_id_from_env SERVICE_PROC_IDS_ENV SERVICE_PROC_RANK_ENV attach": (
        "Give run_worker_loop_forever and attach_to_workers a plain address, such as tcp://node1:26600."
    ),
    "pytokio PythonTask Shared": "Use monarch.actor.Future; returns_future makes one of an `async def`.",
    "mailbox PortRef PortId": "Use monarch.actor.Channel and Port.",
    "selection Selection Region": "Use a mesh's slice(), and its extent.",
    "proc_launcher ProcLauncher": "Give spawn_procs a bootstrap_command.",
    "SetupActor register_proc_mesh_spawn_callback": "Give spawn_procs a bootstrap.",
    "code_sync": "Use hosts.sync_workspace(...).",
    "world_mesh rust_backend_mesh controller": "Use procs.activate(), or monarch.spawn_tensor_engine(procs).",
    "parallel pipe remote_class": "Use monarch.remote, OpaqueObject and to_mesh.",
}
