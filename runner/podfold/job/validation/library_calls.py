"""What the standard library, numpy and pandas do with an iterator argument, for `value_passes`."""

from contextlib import suppress

from podfold.job.validation.abstract_values import Constant, Items, Kind, Value


def _qualify_names(**names_by_module: str) -> frozenset[str]:
    return frozenset(
        f"{module}.{name}" for module, names in names_by_module.items() for name in names.split()
    )


# These exhaust an iterator that is a positional argument. So does every function in `statistics`.
_COLLECTION_BUILDERS = _qualify_names(
    builtins="list tuple set frozenset dict dict.fromkeys sorted bytes bytearray",
    collections="Counter deque OrderedDict",
    heapq="nlargest nsmallest",
)
_CONSUMERS = _COLLECTION_BUILDERS | _qualify_names(
    builtins="sum min max str.join",
    array="array",
    functools="reduce",
    itertools="combinations permutations product",
    math="fsum prod",
    pandas="DataFrame Series",
)
_CONSUMING_METHODS = frozenset({"join", "extend", "update", "union"})
_SHORT_CIRCUIT_CONSUMERS = _qualify_names(builtins="any all")
_ITERATOR_WRAPPERS = _qualify_names(
    builtins="enumerate filter iter",
    heapq="merge",
    itertools="accumulate batched chain chain.from_iterable dropwhile filterfalse groupby pairwise starmap",
)
TYPE_TESTS = _qualify_names(builtins="hasattr isinstance type")


def is_consuming_method(receiver: Value, method_name: str) -> bool:
    is_text = isinstance(receiver, Constant) and isinstance(receiver.value, str | bytes)
    is_collection = is_text or receiver is Kind.COLLECTION or isinstance(receiver, Items)
    return is_collection and method_name in _CONSUMING_METHODS


def find_consumed_argument(name: str, arguments: list[Value], keywords: dict[str, Value]) -> Value:
    """Return the view of `values` that the function with the qualified `name` iterates over, if any."""
    view = _find_view(arguments)
    is_fromiter_without_count = name == "numpy.fromiter" and len(arguments) < 3 and "count" not in keywords
    if is_fromiter_without_count or name in _CONSUMERS or name.startswith("statistics."):
        return view
    return Kind.VALUES_PREFIX if view and name in _SHORT_CIRCUIT_CONSUMERS else None


def infer_result(name: str, arguments: list[Value], keywords: dict[str, Value]) -> Value:
    view = _find_view(arguments)
    if name in _COLLECTION_BUILDERS:
        return Kind.COLLECTION
    if view and name in ("builtins.zip", "builtins.map"):
        iterables = arguments[1:] if name == "builtins.map" else arguments
        is_unbounded = all(iterable in (Kind.VALUES, Kind.INFINITE) for iterable in iterables)
        return view if is_unbounded else Kind.VALUES_PREFIX
    if name == "itertools.count" or (name == "itertools.repeat" and len(arguments) + len(keywords) == 1):
        return Kind.INFINITE
    if name == "builtins.range":
        bounds = [
            item.value for item in arguments if isinstance(item, Constant) and isinstance(item.value, int)
        ]
        with suppress(TypeError, ValueError):
            return Constant(range(*bounds)[:2]) if len(bounds) == len(arguments) else None
    return view if name in _ITERATOR_WRAPPERS else None


def _find_view(arguments: list[Value]) -> Value:
    return next((argument for argument in arguments if argument in (Kind.VALUES, Kind.VALUES_PREFIX)), None)
