"""Small loops that know nothing of leanloop, each with one leak or none: python leaky_loops.py NAME

The tests and `make benchmark ARGS=leaks` run them under `leanloop watch`.
LOOP_SECONDS is the length.
"""

import collections
import ctypes
import functools
import os
import queue
import sys
import threading
import time

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

STEPS = int(float(os.environ.get("LOOP_SECONDS", 12)) / 0.04)
# By name: the function, and part of its culprit. None is a healthy loop, and "" a native leak.
LOOPS = {}


def loop(culprit=None):
    return lambda function: LOOPS.setdefault(function.__name__, (function, culprit))[0]


def steps(count=STEPS, batches=None):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.LazyLinear(4))
    model(torch.rand(1, 3, 16, 16))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in zip(range(count), batches or range(count), strict=False):
        loss = model(torch.rand(8, 3, 16, 16)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(0.04)
        yield loss


def block(kib=400):
    return torch.rand(kib * 256)


class Photos(Dataset):
    def __init__(self, length=10**6):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.rand(3, 8, 8)


class Meter:
    __slots__ = ("_values",)
    everything = collections.defaultdict(list)  # noqa: RUF012

    def __init__(self):
        self._values = []


class Caching(Photos):
    def __init__(self, length=10**6):
        super().__init__(length)
        self.opened = {}

    def __getitem__(self, index):
        if index not in self.opened:
            self.opened[index] = Image.new("RGB", (128, 128), "red")
        return super().__getitem__(index)


class Annotated(Photos):
    def __init__(self, convert=list):
        super().__init__(400_000)
        self.unread = [str(n) for n in range(600_000)]
        self.records = convert([{"file": f"{n}.jpg", "box": [n, n + 1]} for n in range(400_000)])

    def __getitem__(self, index):
        return self.records[index]["box"][0]


@loop("meters[1]._values")
def slots():
    meters = [Meter(), Meter()]
    for _ in steps():
        meters[1]._values.append(block().numpy())


@loop('Meter.everything["logits"]')
def class_attribute():
    for loss in steps():
        Meter.everything["loss"].append(loss.item())
        Meter.everything["logits"].append(block())


@loop("failures")
def exceptions():
    def fail():
        activations = block()
        raise ValueError(len(activations))

    failures = []
    for _ in steps():
        try:
            fail()
        except ValueError as error:
            failures.append(error)


@loop("pending")
def queue_of_a_thread():
    def train():
        pending = queue.Queue()
        for _ in steps():
            pending.put({"image": block()})

    thread = threading.Thread(target=train)
    thread.start()
    thread.join()


@loop("features")
def concatenation():
    features = torch.empty(0)
    for _ in steps():
        features = torch.cat([features, block(250)])


@loop("seen")
def default_argument():
    def remember(value, seen=[]):  # noqa: B006
        seen.append(value)

    for _ in steps():
        remember(os.urandom(400_000))


@loop("rows")
def small_objects():
    rows = []
    for _ in steps():
        rows.extend({"score": each, "name": f"n{each}"} for each in torch.rand(1000).tolist())


@loop("linecache.cache")
def library_registry():
    for n, _ in enumerate(steps()):
        sys.modules["linecache"].cache[f"<cell {n}>"] = (1, None, [os.urandom(200_000).hex()], "")


@loop("kept")
def at_each_validation():
    def validate():
        for _ in range(10):
            kept.append(block(3000))
            time.sleep(0.05)

    kept = []
    for _ in range(3):
        collections.deque(steps(STEPS // 3), 0)
        validate()
    time.sleep(1)


@loop("opened")
def cache_in_spawned_workers():
    loader = DataLoader(Caching(), 8, num_workers=2, multiprocessing_context="spawn")
    collections.deque(steps(batches=loader), 0)


@loop("opened")
def cache_of_the_first_epoch():
    loader = DataLoader(Caching(8 * (STEPS // 3)), 8, num_workers=2, persistent_workers=True)
    for _ in range(4):
        collections.deque(steps(batches=loader), 0)


@loop("records")
def array_of_objects():
    dataset = Annotated(np.array)
    collections.deque(steps(batches=DataLoader(dataset, 256, True, num_workers=2)), 0)


@loop("figs")
def figures_beside_workers():
    import matplotlib.pyplot as plt

    for n, _ in enumerate(steps(batches=DataLoader(Photos(), 8, num_workers=2))):
        if n % 6 == 0:
            plt.figure().canvas.draw()


@loop("opened")
def cache_in_a_forkservers_workers():
    loader = DataLoader(Caching(), 8, num_workers=2, multiprocessing_context="forkserver")
    collections.deque(steps(batches=loader), 0)


@loop("outputs")
def beside_a_list_of_references():
    items, visited, outputs = [block() for _ in range(STEPS)], [], []
    for n, _ in enumerate(steps()):
        visited.append(items[n])
        outputs.append(block(300))


@loop("kept_")
def three_lists():
    kept_inputs, kept_scores, kept_targets = [], [], []
    for _ in steps():
        for kept in (kept_inputs, kept_scores, kept_targets):
            kept.append(block(200))
        del kept


@loop("outputs")
def below_an_earlier_peak():
    collections.deque(steps(STEPS // 20), 0)
    raw = block(500_000)
    time.sleep(1.5)
    del raw
    outputs = []
    for _ in steps(2 * STEPS):  # the peak hides it at first
        outputs.append(block())


@loop("")
def fragmentation():
    """Each block is cut down to its start, which leaves a hole too small for the later ones."""
    libc, recent = ctypes.CDLL(None), collections.deque([None] * 16)
    libc.malloc.restype = ctypes.c_void_p
    libc.mallopt(-3, 2**23)  # M_MMAP_THRESHOLD, so that these blocks come from the heap
    for n, _ in enumerate(steps()):
        address = libc.malloc(size := 500_000 + 1000 * n)
        ctypes.memset(address, 1, size)
        libc.realloc(ctypes.c_void_p(recent.popleft()), 64)
        recent.append(address)


@loop("")
def native():
    malloc, names = ctypes.CDLL(None).malloc, []
    malloc.restype = ctypes.c_void_p
    for n, _ in enumerate(steps()):
        ctypes.memset(malloc(400_000), 1, 400_000)
        names.append(f"step {n}" * 500)


@loop()
def plain():
    print(sum(loss.item() for loss in steps()))


@loop()
def bounded_deque():
    recent = collections.deque(maxlen=STEPS // 2)
    for _ in steps():
        recent.append(block())


@loop()
def bounded_cache():
    load = functools.lru_cache(STEPS // 2)(lambda index: block())
    for n, _ in enumerate(steps()):
        load(n)


@loop()
def evicting_dict():
    cache = {}
    for n, _ in enumerate(steps()):
        cache[n] = block()
        cache.pop(n - STEPS // 3, None)


@loop()
def preloading():
    images = []
    for _ in range(STEPS // 3):
        images.append(block(800))
        time.sleep(0.04)
    collections.deque(steps(), 0)


@loop()
def outputs_of_each_epoch():
    for _ in range(4):
        outputs = []
        for _ in steps(STEPS // 4):
            outputs.append(block())


@loop()
def large_activations():
    model = nn.Sequential(*(nn.Conv2d(8, 8, 3, padding=1) for _ in range(12)))
    end = time.monotonic() + STEPS * 0.04
    while time.monotonic() < end:
        model(torch.rand(32, 8, 128, 128)).sum().backward()


@loop()
def busy():
    """A fixed amount of work on every core, for timing."""
    from torchvision.models import resnet18

    model = resnet18()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(STEPS * 5 // 6):
        model(torch.rand(16, 3, 96, 96)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


@loop()
def new_workers_each_epoch():
    for _ in range(6):
        collections.deque(steps(STEPS // 6, DataLoader(Photos(), 16, num_workers=2)), 0)


@loop()
def list_that_workers_leave_alone():
    names = [f"photos/{n}.jpg" for n in range(2_000_000)]
    collections.deque(steps(batches=DataLoader(Photos(len(names)), 64, num_workers=2)), 0)


@loop()
def references_alone():
    items, chosen = [block() for _ in range(STEPS)], []
    for n, _ in enumerate(steps()):
        chosen.append(items[n])


@loop()
def filling_a_buffer():
    buffer = np.zeros((STEPS, 2**17), np.float32)
    for n, loss in enumerate(steps()):
        buffer[n] = loss.item()


@loop()
def late_buffer():
    collections.deque(steps(STEPS // 2), 0)
    buffer = block(200_000)
    for loss in steps(STEPS // 2):
        buffer[0] = loss.item()


if __name__ == "__main__":
    LOOPS[sys.argv[1]][0]()
