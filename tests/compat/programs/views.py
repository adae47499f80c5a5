from monarch.actor import Actor, context, current_rank, current_size, endpoint, this_host


class Place(Actor):
    @endpoint
    def where(self):
        return context().actor_instance.rank.rank, dict(current_rank()), current_size()


mesh = this_host().spawn_procs(per_host={"rows": 2, "columns": 2}).spawn("places", Place)
views = [mesh.slice(rows=1), mesh.slice(columns=slice(1, 2)), mesh.flatten("all").split(all=("dp", "tp"), tp=1)]
for view in [*views, mesh.rename(rows="lines").slice(lines=0, columns=1)]:
    print(view.sizes, view.size(), list(view.where.call().get().values()))
values = mesh.where.call().get()
print(values.item(rows=1, columns=0), values.slice(columns=1).sizes, values.extent.labels)
