from monarch_hpc.tensor.api.remote import call_on_shard_and_fetch, remote

__all__ = ["call_on_shard_and_fetch", "remote"]
