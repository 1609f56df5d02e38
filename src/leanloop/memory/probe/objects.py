"""What one object weighs and refers to, found without running any of its code.

So there is no `isinstance`, `getattr`, `len` or `repr` of a user's object here: each can call into
its class. The slots of the built-in types are called directly instead.
"""

import gc
import io
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple, cast

SAMPLE, SAMPLE_OF_INSTANCES = 16, 5
WHOLE_IF_MIXED, WHOLE_IF_NAMED = 64, 512  # so many items may each have a role of their own
MODULE_DICTS = ("_modules", "_parameters", "_buffers")  # whose items nn.Module shows as attributes
LONG = 20_000
COMMON = 8  # an object with so many references is a constant, which no container accounts for
GRAPH_NODE_BYTES = 400
CONTAINERS = (list, tuple, deque, dict, set, frozenset)
ATOMS = (str, bytes, int, float, complex, bool, type(None))
# By address, since a metaclass may have a `__hash__` of its own.
_ATOM_IDS = frozenset(map(id, ATOMS))
_PLAIN_IDS = frozenset(map(id, (*CONTAINERS, OrderedDict, defaultdict)))
_OPAQUE = (types.ModuleType, types.CodeType, types.MethodDescriptorType)
# The built-in classes of these packages hold no memory that a walk cannot see.
_TRANSPARENT = {"builtins", "collections", "datetime", "decimal", "functools", "itertools", "numpy"}
_TRANSPARENT |= {"os", "pandas", "re", "time", "torch", "types", "typing", "weakref", "_thread"}
_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)
_OF_TYPE = vars(type)

# How a child is reached: ("attribute", name), ("item", key), ("closure", name), a coroutine's
# ("local", name), or None if there is no way to write it.
Label = tuple[str, Any] | None


class Contents(NamedTuple):
    sizes: dict[str, float]  # by measure: "bytes", "shared", "device", "files" or "handles"
    children: list[tuple[Label, Any]]
    scale: float = 0  # for a sample of a container, how many items each child stands for
    trait: str = ""


class Storage(NamedTuple):
    """Stands for a tensor's memory, which several tensors may share."""

    address: int
    sizes: dict[str, float]


def is_a(value: Any, kinds: Any) -> bool:
    return issubclass(type(value), kinds)


def is_atom(value: Any) -> bool:
    return id(type(value)) in _ATOM_IDS


def holds_nothing(value: Any) -> bool:
    """Most of a model's dicts and most functions need no place in a walk."""
    kind = type(value)
    if kind is types.FunctionType:
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        return not value.__closure__ and not value.__dict__ and all(map(is_atom, defaults))
    return id(kind) in _PLAIN_IDS and not value


def class_name(kind: type) -> str:
    return str(_OF_TYPE["__name__"].__get__(kind))


def class_attributes(kind: type) -> Any:
    return _OF_TYPE["__dict__"].__get__(kind)


def class_module(kind: type) -> str:
    with suppress(AttributeError):
        return name if type(name := _OF_TYPE["__module__"].__get__(kind)) is str else ""
    return ""


def ancestors(kind: type) -> tuple[type, ...]:
    return tuple(_OF_TYPE["__mro__"].__get__(kind))


def base_container(value: Any) -> Any:
    return next((base for base in CONTAINERS if issubclass(type(value), base)), None)


def length(value: Any) -> int | None:
    if base := base_container(value):
        return int(base.__len__(value))
    if is_cache(value):
        return int(type(value).cache_info(value).currsize)
    return None


def is_cache(value: Any) -> bool:
    return class_name(type(value)) == "_lru_cache_wrapper"


def capacity(value: Any) -> int | None:
    """The most items that it will hold, if it has a bound."""
    if is_a(value, deque):
        return cast(int | None, vars(deque)["maxlen"].__get__(value))
    return type(value).cache_info(value).maxsize if is_cache(value) else None


def suspended_frame(value: Any) -> types.FrameType | None:
    if type(value) is types.GeneratorType:
        return value.gi_frame
    return value.cr_frame if type(value) is types.CoroutineType else None


def item_count(value: Any) -> int:
    """Of a container, or of a numpy array of objects."""
    return length(value) or int(sys.modules["numpy"].ndarray.size.__get__(value))


def scattered(seed: int) -> float:
    """Between 0 and 1. The probe draws no random number."""
    return hash((seed, 1)) % 9973 / 9973


def sample_of(value: Any, count: int, seed: int = 0) -> list[Any]:
    """Some of a container's items. Touching them all would make a snapshot copy them."""
    base = base_container(value)
    if base is None:  # a numpy array of objects
        flat = sys.modules["numpy"].ndarray.flat.__get__(value)
        return [flat[place] for place in _places(len(flat), count, seed)]
    size = base.__len__(value)
    if base is dict:  # which can be entered only from its ends
        pairs = [*islice(dict.items(value), count // 2)]
        pairs += islice(reversed(dict.items(value)), min(count // 2, size - len(pairs)))
        return pairs
    if base in (set, frozenset):
        return list(islice(base.__iter__(value), count))
    return [base.__getitem__(value, place) for place in _places(size, count, seed)]


def _places(size: int, count: int, seed: int) -> list[int]:
    """The seed keeps two lists of the same objects from sampling the same ones."""
    return sorted({int((n + scattered(seed)) * size / count) for n in range(count)}) if size else []


class Inspector:
    """Remembers what it has learned about each class, for the length of one walk."""

    def __init__(self) -> None:
        self._classes: dict[int, _Class] = {}
        self._torch = getattr(sys.modules.get("torch"), "_C", None)
        self._array = getattr(sys.modules.get("numpy"), "ndarray", ())

    def contents(self, value: Any) -> Contents:
        kind = type(value)
        if kind is Storage:
            return Contents(value.sizes, [])
        if is_atom(value) or issubclass(kind, (*_OPAQUE, type)):
            return Contents({"bytes": sys.getsizeof(value) if is_atom(value) else 0}, [])
        if kind is types.FunctionType:
            return Contents({}, list(_held_by_function(value)))
        about = self._classes.get(id(kind)) or self._classes.setdefault(id(kind), _Class(kind))
        attributes = about.attributes(value)
        named: list[tuple[Label, Any]] = [(("attribute", k), v) for k, v in attributes.items()]
        if frame := suspended_frame(value):
            named += [(("local", name), each) for name, each in frame.f_locals.items()]
        size = about.size(value) + 40 * len(attributes)
        if about.container:
            return self._container(value, size, named)
        if issubclass(kind, getattr(self._torch, "TensorBase", ())):
            return self._tensor(value, named)
        if issubclass(kind, self._array):
            return self._numpy(value, size, named)
        if is_cache(value) and capacity(value) and (count := length(value) or 0) > LONG:
            return Contents({"bytes": 200 * count}, [])  # it can only be listed whole
        if about.is_graph_node:
            return Contents({"bytes": GRAPH_NODE_BYTES}, named + about.graph(value), trait="graph")
        sizes: dict[str, float] = {"bytes": size + _pixels(attributes), "files": _is_open(value)}
        sizes["handles"] = about.is_handle
        unnamed = about.other_referents(value, attributes)
        if len(unnamed) > WHOLE_IF_MIXED:  # an lru_cache, say, whose sample needs every kind
            unnamed = [sorted(unnamed, key=lambda each: id(type(each)))]
        return Contents(sizes, named + [(None, each) for each in unnamed])

    def _container(self, value: Any, size: int, named: list[tuple[Label, Any]]) -> Contents:
        base = base_container(value)
        count = base.__len__(value)
        items = sample_of(value, SAMPLE, id(value)) if count > SAMPLE_OF_INSTANCES else []
        values = [item[1] for item in items] if base is dict else items
        # A list of references to what exists anyway can grow without taking any memory.
        ours = 3 + (base is dict)  # by the container, the sample, getrefcount and a dict's pair
        is_borrowed = 2 * sum(n > ours for n in map(sys.getrefcount, values)) > len(values)
        trait = "borrowed" * is_borrowed
        is_mixed = len({id(type(each)) for each in values}) > 1 and count <= WHOLE_IF_MIXED
        is_named = (
            base is dict and count <= WHOLE_IF_NAMED and all(type(k) is str for k, _ in items)
        )
        is_heavy = bool(values) and not self._is_light(values[0])
        if is_mixed or is_named or count <= (SAMPLE_OF_INSTANCES if is_heavy else SAMPLE):
            pairs = list(dict.items(value) if base is dict else enumerate(base.__iter__(value)))
            children: list[tuple[Label, Any]] = [(("item", key), item) for key, item in pairs]
            keys = [(None, key) for key, _ in pairs if not is_atom(key)]
            return Contents({"bytes": size}, named + children + keys, trait=trait)
        if is_heavy:
            items = sample_of(value, SAMPLE_OF_INSTANCES + 1, id(value))
        if base is dict and issubclass(type(value), OrderedDict):
            size += 50 * count
        return Contents(
            {"bytes": size}, [(None, item) for item in items], count / len(items), trait
        )

    def _is_light(self, value: Any) -> bool:
        light = (*ATOMS, *CONTAINERS, self._array, getattr(self._torch, "TensorBase", ()))
        return is_a(value, light)

    def _tensor(self, tensor: Any, children: list[tuple[Label, Any]]) -> Contents:
        """By its storage, so that a slice counts for all that it keeps alive."""
        base, trait = self._torch.TensorBase, ""  # type: ignore[union-attr]
        with suppress(RuntimeError), self._torch.DisableTorchFunction():  # type: ignore[union-attr]
            # A view's own graph is behind a lock, which another thread may have held at the fork.
            whole = base._base.__get__(tensor) if base._is_view(tensor) else tensor
            if not base.is_leaf.__get__(whole):
                children.append((None, base.grad_fn.__get__(whole)))
            elif whole is tensor and (gradient := base.grad.__get__(tensor)) is not None:
                children.append((("attribute", "grad"), gradient))
            children.append(
                (("attribute", "_backward_hooks"), base._backward_hooks.__get__(tensor))
            )
            storage = base.untyped_storage(tensor)
            size, device = storage.nbytes(), storage.device.type
            sizes = {"device": size} if device != "meta" else {}
            if device == "cpu":
                sizes = {"shared": size, "files": 1} if storage.is_shared() else {"bytes": size}
            children.append((None, Storage(storage._cdata, sizes)))
            trait = "slice" if size > 4 * base.numel(tensor) * base.element_size(tensor) else ""
        return Contents({"bytes": 500}, children, trait=trait)

    def _numpy(self, array: Any, size: int, children: list[tuple[Label, Any]]) -> Contents:
        base, dtype, count, nbytes = (
            getattr(self._array, name).__get__(array)
            for name in ("base", "dtype", "size", "nbytes")
        )
        if dtype.kind == "O" and count:
            items = sample_of(array, SAMPLE, id(array))
            return Contents({"bytes": nbytes}, [(None, item) for item in items], count / len(items))
        is_slice = type(base) is self._array and base.nbytes > 4 * nbytes
        return Contents({"bytes": size}, [*children, (None, base)], trait="slice" * is_slice)


class _Class:
    def __init__(self, kind: type) -> None:
        members: dict[str, Any] = {}
        self._slots: dict[str, Any] = {}
        self._sizeof: Any = object.__sizeof__
        self.is_handle = False  # whether its objects may stand for memory that cannot be seen
        for ancestor in reversed(ancestors(kind)):
            own = dict(class_attributes(ancestor))
            self.is_handle |= _makes_handles(ancestor, own)
            members |= own
            if type(own.get("__sizeof__")) is types.MethodDescriptorType:
                self._sizeof = own["__sizeof__"]
            if "__slots__" in own:
                self._slots |= {k: v for k, v in own.items() if type(v) is _DESCRIPTORS[1]}
        self._dict = (
            members.get("__dict__") if type(members.get("__dict__")) in _DESCRIPTORS else None
        )
        self.container = issubclass(kind, CONTAINERS)
        self.is_graph_node = type(members.get("next_functions")) in _DESCRIPTORS
        is_native = (k for k, v in members.items() if type(v) in _DESCRIPTORS)
        self._edges = [members[k] for k in is_native if k.startswith(("_raw_saved_", "next_func"))]
        # An extension's object, such as a plot's canvas, may tell its size only as a buffer.
        is_python = type(members.get("__buffer__")) is types.FunctionType
        self._may_be_buffer = self._sizeof is object.__sizeof__ and not is_python

    def attributes(self, value: Any) -> dict[str, Any]:
        found = dict(dict.items(self._dict.__get__(value))) if self._dict else {}
        for name, slot in self._slots.items():
            with suppress(AttributeError):
                found[name] = slot.__get__(value)
        return found

    def size(self, value: Any) -> int:
        if self._may_be_buffer and type(value) is not memoryview:
            try:
                with memoryview(value) as view:
                    return view.nbytes
            except Exception:
                self._may_be_buffer = False
        return int(self._sizeof(value)) + 16

    def other_referents(self, value: Any, attributes: dict[str, Any]) -> list[Any]:
        """What its C code holds, as `itertools.cycle`, a generator or a traceback does."""
        known = {id(type(value)), *map(id, attributes.values())}
        known |= {id(self._dict.__get__(value))} if self._dict else set()
        held = [each for each in gc.get_referents(value) if id(each) not in known]
        # A tuple that only C code sees may have empty slots, and reading one would crash.
        return [
            part
            for each in held
            for part in (gc.get_referents(each) if _is_short_tuple(each) else (each,))
        ]

    def graph(self, node: Any) -> list[tuple[Label, Any]]:
        found: list[Any] = []
        for edge in self._edges:
            with suppress(RuntimeError):  # backward has freed it
                value = edge.__get__(node)
                for each in value if type(value) is tuple else (value,):
                    # `_saved_*` would run the hooks, which may recompute. torch 2.9 has no `data`.
                    found.append(each[0] if type(each) is tuple else getattr(each, "data", None))
        return [(None, each) for each in found if each is not None]


def _makes_handles(kind: type, attributes: dict[str, Any]) -> bool:
    """An extension's class does, and so does one whose objects have something to let go of."""
    if class_module(kind).partition(".")[0] in _TRANSPARENT:
        return False
    is_native = any(type(each) is types.MethodDescriptorType for each in attributes.values())
    is_native = is_native or type(attributes.get("__new__")) is types.BuiltinFunctionType
    return bool(is_native or attributes.keys() & {"close", "release", "free", "__del__"})


def _is_short_tuple(value: Any) -> bool:
    return type(value) is tuple and len(value) < LONG


def _held_by_function(function: Any) -> Iterator[tuple[Label, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=False):
        with suppress(ValueError):  # an empty cell
            yield ("closure", name), cell.cell_contents
    names = code.co_varnames[: code.co_argcount][::-1]
    defaults = dict(zip(names, (function.__defaults__ or ())[::-1], strict=False))
    for name, default in (defaults | (function.__kwdefaults__ or {})).items():
        yield ("closure", name), default
    for name, value in list(function.__dict__.items()):
        yield ("attribute", name), value


def _pixels(attributes: dict[str, Any]) -> int:
    """Pillow keeps a decoded image where `__sizeof__` does not look."""
    core: Any = attributes.get("_im", attributes.get("im"))
    if class_name(type(core)) != "ImagingCore":
        return 0
    return int(core.size[0] * core.size[1] * (1 if core.mode in ("1", "L", "P") else 4))


def _is_open(value: Any) -> bool:
    if is_a(value, io.FileIO):
        return not vars(io.FileIO)["closed"].__get__(value)
    socket = getattr(sys.modules.get("_socket"), "socket", ())
    return is_a(value, socket) and socket.fileno(value) >= 0  # type: ignore[union-attr]
