"""Which threads train, over all watches. Reading a gradient while another thread writes it crashes Python."""

import threading
import weakref

# Not a WeakSet, which cannot be read while another thread adds to it.
_training: set[weakref.ref[threading.Thread]] = set()


def note_training(thread: threading.Thread) -> None:
    _training.add(weakref.ref(thread, _training.discard))


def alone() -> bool:
    here, threads = threading.current_thread(), (reference() for reference in _training.copy())
    return not any(thread is not None and thread is not here and thread.is_alive() for thread in threads)
