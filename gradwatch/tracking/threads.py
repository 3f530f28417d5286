"""Which threads train, over all watches. Reading a gradient while another thread writes it crashes Python."""

import threading
import weakref

# Not a WeakSet, which cannot be read while another thread adds to it.
_training: set[weakref.ref[threading.Thread]] = set()


def note_training(thread: threading.Thread) -> None:
    _training.add(weakref.ref(thread, _training.discard))


def training_threads() -> list[threading.Thread]:
    here, threads = threading.current_thread(), (reference() for reference in _training.copy())
    # Before Python 3.13, an exception that interrupts `is_alive` marks the thread as dead, so this one is not asked.
    return [thread for thread in threads if thread is not None and (thread is here or thread.is_alive())]


def alone() -> bool:
    here = threading.current_thread()
    return all(thread is here for thread in training_threads())
