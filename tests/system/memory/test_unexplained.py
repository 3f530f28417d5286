"""Growth that no variable of the loop leads to. Each has a process of its own, whose size is known."""

import json

import pytest

from tests.system.forks import forked
from tests.system.scripts import write

LOOP = """
import atexit, ctypes, io, json, mmap, queue, threading, torch, gradwatch
from tests.memory_kit import Loop
MIB = 2**20
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
{before}
loop = Loop()
watch = gradwatch.attach(loop.model, loop.opt)
for index in range(300):
    loop.step()
    {each}
print(json.dumps([(each.kind, each.subject, str(each)) for each in watch.findings if each.severity != "info"]))
"""
WRITER = """
def write(inbox):
    written = []
    while True:
        written.append(inbox.get())
inbox = queue.Queue()
threading.Thread(target=write, args=[inbox], daemon=True).start()
"""
HANDLER = """
def register():
    saved = []
    atexit.register(lambda: len(saved))
    return ctypes.c_size_t(id(saved))
address = register()
"""
CYCLES = """
import gc
gc.disable()
def gather():
    block = torch.ones(MIB // 4)
    def visit(depth):
        return visit(depth - 1) if depth else block
    visit(1)
"""
CASES = {
    "c": ("", "ctypes.memset(libc.malloc(MIB), 1, MIB)", "host_leak", "not searched: what C and C++ code keep"),
    "thread": (WRITER, "inbox.put(torch.ones(MIB // 4))", "tensor_leak", "`written`"),
    "exit handler": (
        HANDLER,
        "ctypes.cast(address.value, ctypes.py_object).value.append(torch.ones(MIB // 4))",
        "tensor_leak",
        "atexit.register",
    ),
    "one buffer": (
        "staging = io.BytesIO(); text = io.TextIOWrapper(staging)",
        "print('x' * MIB, file=text)",
        "host_leak",
        "`staging`",
    ),
    "cycles": (CYCLES, "gather()", "tensor_leak", "through `visit` hold; Python's collector is switched off"),
    "records": (
        "history = []",
        "history.extend({'row': row, 'text': f'{index} {row}' * 30} for row in range(2000))",
        "host_leak",
        "`history` holds",
    ),
    "sum of holders": (
        "a, b, c = [], [], []",
        "a.append(torch.ones(60_000)), b.append(torch.ones(60_000)), c.append(torch.ones(60_000))",
        "tensor_leak",
        "in all",
    ),
}


def alarms_of(before, each):
    result = forked(write("train.py", LOOP.format(before=before, each=each)))
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("case", CASES)
def test_it_is_one_warning(case):
    before, each, kind, words = CASES[case]
    found = alarms_of(before, each)
    assert [(each[0], words in each[2]) for each in found] == [(kind, True)], found


def test_filling_an_old_allocation_is_no_leak():
    assert alarms_of("ring = mmap.mmap(-1, 300 * MIB)", "ring.write(b'x' * MIB)") == []
