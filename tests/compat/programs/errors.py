from monarch.actor import Actor, ActorError, endpoint, this_host


class Divider(Actor):
    @endpoint
    def divide(self, a, b):
        return a / b

    def plain(self):
        return 1


divider = this_host().spawn_procs().spawn("divider", Divider)
try:
    divider.divide.call_one(1, 0).get()
except ActorError as error:
    print(repr(error.exception), "Actor call divider.divide failed" in str(error))
print(divider.divide.call_one(1, b=4).get())
for mistake in (lambda: divider.divide.call_one(1), lambda: divider.plain()):
    try:
        mistake()
    except (TypeError, RuntimeError) as error:
        print(type(error).__name__)
