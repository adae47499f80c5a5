from monarch_hpc.tensor.api.remote import call_on_shard_and_fetch, fetch_shard, inspect

__all__ = ["call_on_shard_and_fetch", "fetch_shard", "inspect"]
