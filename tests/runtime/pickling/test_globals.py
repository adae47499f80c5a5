"""A proc has one `__main__`: how its globals and classes get their values, and keep them."""

import sys

import pytest

pytestmark = pytest.mark.quick


def test_a_global_follows_the_controller_until_the_proc_changes_it(result):
    assert result("""
        probe, seen = start(), []
        OPTIONS, CACHE, MODEL = {"lr": 1}, [], None

        def load():
            global MODEL
            MODEL = "loaded"
            CACHE.append("proc")

        for step in range(2):
            seen.append(run(probe, lambda: (step, OPTIONS["lr"], MODEL, list(CACHE))))
            run(probe, load)
            OPTIONS["lr"], MODEL = 2, "the controller's"
            CACHE.append("controller")
        CACHE = ["anew"]
        print([*seen, run(probe, lambda: CACHE)])
    """) == [(0, 1, None, []), (1, 2, "loaded", ["proc"]), ["anew"]]


def test_bootstrap_and_all_actors_share_globals_and_classes(result):
    assert result("""
        WORDS = None

        class Batch:
            seen = 0
            def take(self):
                Batch.seen += len(WORDS)
                return Batch.seen

        class Other(Actor):
            @endpoint
            def take(self, batch):
                return batch.take(), type(batch) is Batch

        def prepare():
            global WORDS
            WORDS = "ab"

        procs = this_host().spawn_procs(bootstrap=prepare)
        seen = [procs.spawn("other", Other).take.call_one(Batch()).get() for _ in range(2)]
        Batch.seen = 100
        print([*seen, procs.spawn("other", Other).take.choose(Batch()).get(), WORDS])
    """) == [(2, True), (4, True), (6, True), None]


def test_globals_that_share_an_object_still_do_when_they_arrive_apart(result):
    assert result("""
        UNSET, STATE = object(), {"steps": []}

        class Holder:
            state = STATE

        def given(value=UNSET):
            return value is not UNSET

        probe = start()
        run(probe, lambda: (UNSET is None, STATE["steps"].append(1)))
        print(run(probe, lambda: (given(), Holder.state is STATE, Holder.state)))
    """) == (False, True, {"steps": [1]})


def test_instances_bring_each_new_value_though_its_address_is_an_old_one(result):
    assert result("""
        class Job:
            def rate(self):
                return CONFIG["rate"]

        probe, seen = start(), []
        for rate in range(6):
            CONFIG = {"rate": None}
            CONFIG = {**CONFIG, "rate": rate}
            seen.append(run(probe, Job().rate))
        print(seen)
    """) == list(range(6))


def test_an_imported_object_has_the_scripts_changes_and_what_the_proc_has_filled_in(result, sh):
    sh.write("library.py", "MODELS = {'net': None, 'old': 1, 'rate': 1}")
    assert result("""
        from library import MODELS
        MODELS["rate"] = 2
        del MODELS["old"]

        def prepare():
            __import__("library").MODELS["net"] = "loaded"

        prepared = this_host().spawn_procs(bootstrap=prepare).spawn("probe", Probe)
        print((run(start(), lambda: MODELS), run(prepared, lambda: (MODELS["net"], MODELS["rate"]))))
    """) == ({"net": None, "rate": 2}, ("loaded", 2))


def test_a_module_that_travels_by_value_is_one_module_too(result, sh):
    sh.write("hidden/counting.py", "COUNT = 0\nclass Item: ...\ndef add():\n    global COUNT\n    COUNT += 1")
    assert result("""
        import cloudpickle, pickle
        sys.path.append("hidden")
        import counting
        sys.path.pop()
        cloudpickle.register_pickle_by_value(counting)

        def check():
            counting.add()
            return counting.COUNT, type(pickle.loads(pickle.dumps(counting.Item()))) is counting.Item

        probe = start()
        print([run(probe, check), run(probe, check), counting.COUNT])
    """) == [(1, True), (2, True), 0]


def test_a_redefinition_takes_effect_and_old_objects_keep_their_class(result):
    assert result("""
        def helper():
            return 1

        class Worker(Actor):
            size = 1
            @endpoint
            def work(self, item):
                return "old", item.value(), self.size

        class Item:
            def value(self):
                return helper()

        procs = this_host().spawn_procs()
        old = procs.spawn("old", Worker)
        seen = [old.work.call_one(Item()).get()]

        def helper():
            return 2

        class Worker(Actor):
            size = 2
            @endpoint
            def work(self, item):
                return "new", item.value(), self.size

        seen += [old.work.call_one(Item()).get(), procs.spawn("new", Worker).work.call_one(Item()).get()]
        Worker.size = 3
        print([*seen, procs.spawn("new", Worker).work.call_one(Item()).get()])
    """) == [("old", 1, 1), ("old", 2, 1), ("new", 2, 2), ("new", 2, 3)]


def test_a_reply_changes_nothing_in_the_controller(result):
    assert result("""
        BEST, LOG, KINDS = 1, None, []

        class Result:
            note = "mine"
            def __init_subclass__(cls):
                KINDS.append(cls.__name__)
            def best(self):
                return BEST if not LOG else -1

        def train():
            global BEST, LOG
            BEST, LOG, Result.note = 2, open("log", "w"), "theirs"
            class Local(Result): ...
            return Result(), Local()

        method = Result.best
        first, second = run(start(), train)
        BEST = 3
        print((type(first) is Result, Result.best is method, Result.note, first.best(), second.best(), LOG, KINDS))
    """) == (True, True, "mine", 3, 3, None, [])


def test_procs_pass_the_scripts_objects_on_and_start_their_own_procs_from_their_globals(result):
    assert result("""
        SIZE = 1

        class Item:
            def size(self):
                return SIZE

        class Sink(Actor):
            @endpoint
            def take(self, item):
                return item.size()

        def manage():
            global SIZE
            SIZE = 2
            own = this_host().spawn_procs().spawn("own", Probe)
            return sink.take.call_one(Item()).get(), run(own, lambda: Item().size())

        sink = start(Sink)
        print(run(start(), manage))
    """) == (1, 2)


def test_each_rank_has_its_own_generators(result):
    assert result("""
        import functools, random
        from random import gauss, random as uniform

        from numpy.random import default_rng, rand

        class Env:
            rng = random.Random()

        FRESH = default_rng()
        SEEDED = default_rng(0)
        noise = functools.partial(random.gauss, 0, 1)
        probes = start(gpus=3)
        draws = [lambda: gauss(0, 1), noise, uniform, lambda: rand(), lambda: FRESH.random(), lambda: Env.rng.random()]
        draws.append(lambda: SEEDED.random())
        seeded = lambda: random.seed(1) or uniform() == random.Random(1).random()
        distinct = [len(set(probes.run.call(draw).get().values())) for draw in draws]
        print(distinct + probes.run.call(seeded).get().values())
    """) == [3, 3, 3, 3, 3, 3, 1, True, True, True]


def test_a_global_that_cannot_be_pickled_is_named_where_it_is_used(result):
    text = result("""
        import types
        RUN = types.SimpleNamespace(files={"log": open("log", "w")})

        class Trainer(Actor):
            @endpoint
            def step(self, log):
                return log and RUN.files

        trainer = start(Trainer)
        assert trainer.step.call_one(False).get() is False
        print(repr(str(trainer.step.call_one(True).exception())))
    """)
    assert "The global RUN.files['log'] cannot be pickled" in text
    assert "bootstrap" in text


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing_runs_the_scripts_functions_and_not_its_top_level(result, tmp_path, method):
    assert result(f"""
        import collections, multiprocessing, warnings
        print("ran", file=open("top", "a"), flush=True)
        Pair, POWER = collections.namedtuple("Pair", "x y"), 2

        def power(x):
            return Pair(x, x ** POWER)

        class Pooled(Actor):
            def __init__(self):
                warnings.simplefilter("ignore")  # About a fork beside threads.
                self.pool = multiprocessing.get_context({method!r}).Pool(1)
            @endpoint
            def map(self, function):
                return self.pool.map(function, [2, 3])
            def __cleanup__(self, exc):
                self.pool.close()
                self.pool.join()

        print([pair.y for pair in start(Pooled).map.call_one(power).get()])
    """) == [4, 9]
    assert (tmp_path / "top").read_text() == "ran\n"


def test_a_script_run_as_a_module_keeps_its_package_and_its_source(sh):
    sh.write("project/__init__.py", "")
    sh.write("project/sizes.py", "WIDTH = 4")
    sh.write(
        "project/train.py",
        """
        '''Trains.'''
        import inspect, os
        from monarch_hpc.actor import Actor, endpoint, this_host

        class Trainer(Actor):
            @endpoint
            def facts(self):
                from .sizes import WIDTH
                os.remove(__file__)
                return WIDTH, __doc__, inspect.getsource(Trainer).splitlines()[0]

        print(this_host().spawn_procs().spawn("trainer", Trainer).facts.call_one().get())
        """,
    )
    assert sh.run(sys.executable, "-m", "project.train").stdout == "(4, 'Trains.', 'class Trainer(Actor):')\n"


def test_procs_get_the_arguments_and_the_order_of_the_import_path(result, sh):
    sh.write("first/wave.py", "WHOSE = 'first'")
    sh.write("last/colorsys.py", "WHOSE = 'last'")
    sh.write("first/queue.py", "raise SystemExit('not the standard one')")
    found = result(
        """
        os.environ["A_NEW_FORK_SERVER"] = "1"
        this_proc()
        sys.path[:] = ["first", *sys.path, "last"]
        whose = lambda: [getattr(__import__(name), "WHOSE", "standard") for name in ("wave", "colorsys")]
        print(run(start(), lambda: (sys.argv[1:], whose())))
        """,
        "--lr",
        "é 1",
    )
    assert found == (["--lr", "é 1"], ["first", "standard"])


def test_procs_on_other_hosts_get_what_the_script_has_changed_in_the_environment(sh, script):
    command = script("""
        os.environ.update(SET="script", SLURM_PROCID="9")
        del os.environ["REMOVED"]
        read = lambda: [os.getenv(name) for name in ("SET", "REMOVED", "KEPT", "SLURM_PROCID")]
        hosts = job.connect().workers
        print(ask(hosts, read)[0], ask(this_host(), lambda: ask(hosts, read)[0])[0])
    """)
    output = sh.monarch("run", "--mesh", "workers:1", command[-1], SET="shell", REMOVED="shell", KEPT="shell")
    assert output == " ".join(["['script', None, 'shell', None]"] * 2)


def test_a_server_that_is_kept_gets_the_variables_that_the_shell_has_changed_since(sh, script):
    sh.keep_only(sh.folder / "tools", "env", "bash")
    command = script("""
        print(ask(job.connect().workers, lambda: [os.getenv(name) for name in ("MODE", "NEW", "PLACE", "TMP")])[0])
    """)
    old = {"MODE": "old", "PLACE": "shell", "TMP": "/tmp"}
    sh.monarch(
        "create", "-s", "local", "--name", "kept", "--mesh", "workers:1", "-cfg", "setup=export PLACE=server", **old
    )
    try:
        output = sh.monarch("run", "--server", "kept", command[-1], **old | {"MODE": "new", "NEW": "1", "TMP": "/"})
    finally:
        sh.monarch("kill", "kept")
    assert output == "['new', '1', 'server', '/tmp']"


def test_a_script_under_a_profiler_is_still_one_module(sh, script):
    python, _, name = script("""
        import dataclasses, pickle
        COUNT = 0

        @dataclasses.dataclass
        class Item:
            def add(self):
                global COUNT
                COUNT += 1
                return pickle.loads(pickle.dumps(self)), COUNT

        probe = start()
        print(run(probe, Item().add), run(probe, lambda: Item().add()))
    """)
    assert sh.run(python, "-m", "cProfile", "-o", "profile", name).stdout == "(Item(), 1) (Item(), 2)\n"
