"""Restoring a job's modules after an attempt, and sending the changes of `steps` to a second import."""

import copy
import importlib
import sys
import textwrap
import tracemalloc
from contextlib import contextmanager

import pytest

from podfold import RefusedError
from podfold.job.module_state.changes import apply_module_changes, serialize_module_changes
from podfold.job.module_state.tracker import ModuleTracker

LAZY = "lazy " if sys.version_info >= (3, 15) else ""

IMPORTS = """
import array, collections, csv, dataclasses, functools, hashlib, io, itertools, logging, queue, random
import sqlite3, threading, types
import numpy as np
"""


@pytest.fixture
def import_job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "side.txt").write_text("a\nb\nc\nd\n")

    @contextmanager
    def import_sources(source, *, is_revertible=True, **helper_sources):
        sources = {"state_job": IMPORTS + textwrap.dedent(source), **helper_sources}
        for name, text in sources.items():
            path = tmp_path / f"{name.replace('__', '/')}.py"
            path.parent.mkdir(exist_ok=True)
            path.write_text(textwrap.dedent(text))
        importlib.invalidate_caches()
        tracker = ModuleTracker("state_job")
        tracker.install()
        tracker.take_snapshot(is_revertible=is_revertible)
        try:
            yield importlib.import_module("state_job"), tracker
        finally:
            tracker.uninstall()
            for name in [name for name in sys.modules if name.startswith("state_")]:
                del sys.modules[name]

    return import_sources


# The top level, a statement that changes its state, and an expression that observes the state.
MUTATIONS = {
    "set": ("x = {1}", "x.add(2)", "sorted(x)"),
    "rebinding": ("x = 1", "x = 1.0", "x"),
    "new global": ("", "x = 1", "globals().get('x')"),
    "deleted global": ("x = 1", "del x", "globals().get('x')"),
    "nested": ("x = {'a': ([{'b': []}],)}", "x['a'][0][0]['b'].append(1)", "x"),
    "renamed key": ("x = {'a': 1}", "x['b'] = x.pop('a')", "x"),
    "key order": ("x = {'a': 1, 'b': 2}", "x['a'] = x.pop('a')", "x"),
    "moved item": ("x = [[1, 2], [3]]", "x[1].insert(0, x[0].pop())", "x"),
    "long dict": ("x = dict.fromkeys(range(5000), 0)", "x[7] += 1; x[-1] = 0", "len(x), x[7]"),
    "alias": ("x = []; y = {'x': x}", "x.append(1)", "y, y['x'] is x"),
    "class attribute": (
        "class A: c = collections.Counter()",
        "A.c['a'] += 1; A.n = 1",
        "A.c, hasattr(A, 'n')",
    ),
    "default": ("def f(a=[]): return a", "f().append(1)", "f()"),
    "keyword default": ("def f(*, a={}): return a", "f()[1] = 1", "f()"),
    "cell": (
        "def make(n):\n def add(k):\n  nonlocal n; n += k; return n\n return add\nadd = make(0)",
        "add(1)",
        "add(0)",
    ),
    "function attribute": ("def f(): pass\nf.n = 0", "f.n += 1", "f.n"),
    "instance": ("class A: pass\nx = A(); x.a = []", "x.a.append(1); x.b = 1", "vars(x)"),
    "slots": ("class A: __slots__ = 'a', 'b'\nx = A(); x.a = 0", "x.a = x.b = 1", "x.a, hasattr(x, 'b')"),
    "dataclass": (
        "@dataclasses.dataclass(frozen=True, slots=True)\nclass A: a: list\nx = A([])",
        "x.a.append(1)",
        "x",
    ),
    "set member": ("class A: n = 0\nx = {A()}", "next(iter(x)).n = 1", "[a.n for a in x]"),
    "bound method": ("x = [].append", "x(1)", "x.__self__"),
    "partial": ("x = functools.partial(len, [])", "x.args[0].append(1)", "x()"),
    "deque": ("x = collections.deque([1, 2], 2)", "x.append(3)", "x"),
    "ordered dict": ("x = collections.OrderedDict(a=1, b=2)", "x.move_to_end('a')", "x"),
    "defaultdict": ("x = collections.defaultdict(list)", "x[1]", "x"),
    "chain map": ("x = collections.ChainMap({})", "x[1] = 1", "x"),
    "namespace": ("x = types.SimpleNamespace(n=0)", "x.n += 1", "x"),
    "thread local": ("x = threading.local()", "x.n = 1", "vars(x)"),
    "queue": ("x = queue.Queue()", "x.put(1)", "x.qsize()"),
    "bytearray": ("x = bytearray(2)", "x[0] = 1; x.append(2)", "x"),
    "array": ("x = array.array('i', [0])", "x.append(1)", "x"),
    "numpy": ("x = np.arange(4.0)", "x[:] = x[::-1].copy()", "x"),
    "numpy view": ("x = np.zeros((3, 3))[:, 1]", "x += 1", "x"),
    "numpy dates": ("x = np.zeros(2, 'datetime64[D]')", "x[0] = '2027-01-01'", "x"),
    "numpy objects": ("x = np.array([None, {}])", "x[0] = 1; x[1][2] = 3", "x"),
    "pandas": ("import pandas\nx = pandas.DataFrame({'a': [1]})", "x.loc[0, 'a'] = 2; x['b'] = 3", "x"),
    "count": ("x = itertools.count(5).__next__", "x()", "x.__self__"),
    "file": ("x = open('side.txt'); x.readline()", "x.readline()", "x.tell()"),
    "string buffer": ("x = io.StringIO('a')", "x.write('bc')", "x.getvalue(), x.tell()"),
    "seeded Random": ("x = random.Random(1)", "x.random()", "hash(x.getstate()[1])"),
    "seeded numpy": ("x = np.random.default_rng(1)", "x.random()", "x.bit_generator.state"),
    "seeded RandomState": ("x = np.random.RandomState(1)", "x.randn()", "x.get_state()[2:]"),
}


def observe(module, expression):
    return repr(eval(expression, vars(module)))


@pytest.mark.parametrize(("source", "mutation", "expression"), MUTATIONS.values(), ids=MUTATIONS)
def test_state_is_restored_in_place(import_job, source, mutation, expression):
    with import_job(source) as (module, tracker):
        expected = observe(module, expression)
        for _ in range(2):
            exec(mutation, vars(module))
            assert observe(module, expression) != expected
            assert tracker.restore()
            assert observe(module, expression) == expected


SENT_MUTATIONS = MUTATIONS | {
    "library object": ("import email.message\nx = y = email.message.Message()", "x['a'] = 'b'", "y.items()"),
    "unpicklable target": ("x = [threading.Lock()]; y = None", "y = x[0]", "y is x[0]"),
    "new function": ("x = None", "x = lambda: 7", "x and x()"),
    "helper imported by steps": ("", "__import__('state_helper').n = 2", "__import__('state_helper').n"),
}
del SENT_MUTATIONS["thread local"]  # Tasks run in other threads than `steps`.


@pytest.mark.parametrize(("source", "mutation", "expression"), SENT_MUTATIONS.values(), ids=SENT_MUTATIONS)
def test_changes_reach_another_import(import_job, source, mutation, expression):
    with import_job(source, is_revertible=False, state_helper="n = 1") as (module, tracker):
        exec(mutation, vars(module))
        expected = observe(module, expression)
        serialized = serialize_module_changes(tracker)
    with import_job(source) as (module, tracker):
        initial = observe(module, expression)
        for _ in range(2):
            apply_module_changes(serialized)
            assert observe(module, expression) == expected != initial
            assert tracker.restore()
            assert observe(module, expression) == initial


@pytest.mark.parametrize(
    ("source", "mutation"),
    [
        ("x = (n for n in range(9)); next(x)", "next(x)"),
        ("def f():\n for _ in range(9): yield\nx = f(); next(x)", "next(x)"),
        ("x = iter([1, 2])", "next(x)"),
        ("x = itertools.cycle('ab'); [next(x) for _ in range(3)]", "next(x)"),
        ("x = itertools.count(0, 2)", "next(x)"),
        ("x = csv.DictReader(open('side.txt'))", "next(x)"),
        ("x = open('side.txt'); next(x)", "next(x)"),
        ("x = open('side.txt')", "x.close()"),
        ("x = hashlib.sha256()", "x.update(b'a')"),
        (
            "x = sqlite3.connect(':memory:'); x.execute('create table t(a)')",
            "x.execute('insert into t values(1)')",
        ),
        ("x = np.zeros(5_000_000)", "x[-1] = 1"),
    ],
)
def test_irreversible_change_requires_a_new_process(import_job, source, mutation):
    with import_job(source) as (module, tracker):
        assert tracker.restore()
        exec(mutation, vars(module))
        assert not tracker.restore()


@pytest.mark.parametrize(
    ("source", "mutation", "use"),
    [
        ("x = None", "x = threading.Lock()", "x.locked()"),
        ("x = []", "x.append(threading.Lock())", "bool(x[0])"),
        ("x = (n for n in range(9)); y = [x]", "next(x)", "next(y[0])"),
        (
            "class E(Exception):\n def __init__(self, a, b): super().__init__(a)\nx = 0",
            "x = E(1, 2)",
            "1 + x",
        ),
    ],
)
def test_unpicklable_change_is_refused_only_when_used(import_job, source, mutation, use):
    with import_job(source + "\nn = 0", is_revertible=False) as (module, tracker):
        exec(mutation + "; n = 1", vars(module))
        serialized = serialize_module_changes(tracker)
    with import_job(source + "\nn = 0") as (module, tracker):
        apply_module_changes(serialized)
        assert module.n == 1
        with pytest.raises(RefusedError, match=r"`steps` changed `[xy]`"):
            exec(use, vars(module))
        assert tracker.restore()


def test_caches_and_library_objects_are_kept(import_job):
    source = """
        seen = set()
        log = open('log.txt', 'w')
        logger = logging.getLogger('state_job')
        @functools.cache
        def load(): return [object()]
        class Model:
            @functools.cached_property
            def weights(self): return object()
        model = Model()
    """
    with import_job(source) as (module, tracker):
        expected = module.load(), module.model.weights
        module.seen.add(1)
        module.log.write("a")
        module.logger.debug("a")
        assert tracker.restore()
        assert (module.load(), module.model.weights) == expected


@pytest.mark.parametrize("statement", ["global TABLE; TABLE = {1: 2}", "TABLE[1] = 2"])
def test_cached_function_that_fills_a_global_runs_again(import_job, statement):
    source = f"TABLE = {{}}\ndef fill(): {statement}\n@functools.cache\ndef initialize(): fill()"
    with import_job(source) as (module, tracker):
        for _ in range(3):
            module.initialize()
            assert module.TABLE == {1: 2}
            assert tracker.restore()


def test_module_imported_by_a_task_keeps_its_import_effects(import_job):
    plugin = "import state_job\nstate_job.registry.append('plugin')\ncalls = []"
    helpers = {"state_package__base": "", "state_package__plugin": plugin}
    with import_job("import state_package.base\nregistry = []\nseen = []", **helpers) as (module, tracker):
        module.seen.append(1)
        importlib.import_module("state_package.plugin").calls.append(1)
        assert tracker.restore()
        assert (module.seen, module.registry, module.state_package.plugin.calls) == (
            [],
            ["plugin"],
            [],
        )


def test_import_that_modifies_a_changed_object_requires_a_new_process(import_job):
    with import_job("registry = []", state_plugin="import state_job\nstate_job.registry.append(1)") as (
        module,
        tracker,
    ):
        module.registry.append(0)
        importlib.import_module("state_plugin")
        assert not tracker.restore()


def test_snapshot_does_not_resolve_lazy_imports(import_job):
    source = f"""
        {LAZY}import state_unused
        {LAZY}from state_used import calls
        def f(): calls.append(1); return calls
    """
    with import_job(source, state_unused="", state_used="calls = []") as (module, tracker):
        for _ in range(2):
            assert module.f() == [1]
            assert tracker.restore()
        serialize_module_changes(tracker)
        assert ("state_unused" in sys.modules) == (not LAZY)


@pytest.mark.parametrize("value", ["str(n)", "[n]", "(n, {n: n})", "Row(n)", "np.zeros(2)"])
def test_unchanged_table_is_compared_without_python_code_per_entry(import_job, value):
    source = f"@dataclasses.dataclass\nclass Row: n: int\ntable = {{n: {value} for n in range(20_000)}}"
    with import_job(source) as (_, tracker):
        calls = []
        sys.setprofile(lambda _frame, event, _argument: calls.append(event))
        try:
            assert tracker.restore()
        finally:
            sys.setprofile(None)
    assert calls.count("call") < 2000


def test_large_array_is_not_copied(import_job):
    with import_job("weights = np.ones(10_000_000)") as (_, tracker):
        tracemalloc.start()
        tracker.take_snapshot()
        assert tracker.restore()
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak_bytes < 8_000_000


@pytest.mark.parametrize(
    ("source", "mutation"),
    [
        ("x = list(range(5000))", "x[-1] = -1"),
        ("x = list(range(5000))", "x.reverse()"),
        ("x = set(range(5000))", "x.remove(4999); x.add(-1)"),
        ("x = dict.fromkeys(range(5000))", "x[4999] = 1"),
        ("x = collections.Counter(map(str, range(5000)))", "x['4999'] += 1"),
        ("x = dict.fromkeys(map(str, range(5000)))", "x['a'] = x.pop('4999')"),
        ("x = [[n] for n in range(5000)]", "x[2000].append(x)"),
        ("x = [[n] for n in range(5000)]", "x[2000].append(1); import state_alias"),
    ],
)
def test_single_change_in_a_long_container_is_reverted(import_job, source, mutation):
    with import_job(source, state_alias="from state_job import x\nrows = x[:]") as (module, tracker):
        expected = copy.deepcopy(module.x)
        for _ in range(3):
            assert not tracker.snapshot.find_changes()
            exec(mutation, vars(module))
            assert tracker.restore()
            assert module.x == expected


@pytest.mark.parametrize(
    "source",
    [
        "x = None\ndef connect():\n global x\n if x is None: x = threading.Lock()\n return x",
        "x = {}\ndef connect():\n if 'a' not in x: x['a'] = threading.Lock()\n return x['a']",
        "class A:\n x = None\n def get(self):\n  if not self.x: self.x = threading.Lock()\n  return self.x\n"
        "connect = A().get",
    ],
)
def test_task_opens_its_own_lazily_initialized_connection(import_job, source):
    with import_job(source, is_revertible=False) as (module, tracker):
        module.connect().acquire()
        serialized = serialize_module_changes(tracker)
    with import_job(source) as (module, _):
        apply_module_changes(serialized)
        assert not module.connect().locked()


@pytest.mark.parametrize("statement", ["history.append(bytes(10**6))", "history = [bytes(10**6)]"])
@pytest.mark.parametrize("mapper_expression", ["history", "None"])
def test_large_value_is_sent_only_if_a_task_may_read_it(import_job, statement, mapper_expression):
    source = f"""
        history = []
        def mapper(): return {mapper_expression}
        def steps(): global history; {statement}; yield
    """
    with import_job(source, is_revertible=False) as (module, tracker):
        next(module.steps())
        expected = module.mapper()
        serialized = serialize_module_changes(tracker)
    assert (len(serialized) > 10**6) == (expected is not None)
    with import_job(source) as (module, _):
        apply_module_changes(serialized)
        assert module.mapper() == expected


@pytest.mark.parametrize(
    ("source", "use"),
    [
        ("x = sqlite3.connect(':memory:').cursor()", "x.execute('select 1')"),
        (
            "x = sqlite3.connect('db', autocommit=True)",
            "x.execute('create table if not exists t(a)'); x.execute('insert into t values(1)')",
        ),
        ("x = hashlib.shake_128(b'a')", "x.digest(4)"),
        ("import weakref; lock = threading.Event(); x = weakref.proxy(lock)", "weakref.ref(lock, print)"),
        ("x = io.TextIOWrapper(io.BytesIO()); x.detach()", "id(x)"),
    ],
)
def test_using_a_library_object_needs_neither_a_refusal_nor_a_new_process(import_job, source, use):
    with import_job(source, is_revertible=False) as (module, tracker):
        exec(use, vars(module))
        serialized = serialize_module_changes(tracker)
    with import_job(source) as (module, tracker):
        apply_module_changes(serialized)
        exec(use, vars(module))
        assert tracker.restore()
