"""Where each of the user's threads stands. It reads no variable, and works from any thread."""

import os
import threading

from gradwatch.read import frames
from gradwatch.snapshots import ThreadStack
from gradwatch.support.masking import mask
from gradwatch.support.wording import printable

# The start of the name of the file that `gradwatch inspect` runs in a process that has no watch.
VISIT_SCRIPT_PREFIX = "gradwatch-visit-"
_MOST_THREADS = 64
# Of a deeper stack, the two ends are kept.
_MOST_FRAMES = 100
_PACKAGE = os.path.dirname(os.path.dirname(__file__))


def of_threads(training_ids: set[int | None]) -> list[ThreadStack]:
    """Returns the stacks without gradwatch's own threads and frames, and with those that train first."""
    threads = [thread for thread in threading.enumerate() if not thread.name.startswith("gradwatch-")]
    threads.sort(key=lambda thread: thread.ident not in training_ids)
    stacks = []
    for thread in threads[:_MOST_THREADS]:
        positions = [position for position in frames.stack_of(thread.ident or 0) if not _is_ours(position)]
        if len(positions) > _MOST_FRAMES:
            positions[_MOST_FRAMES // 2 : -_MOST_FRAMES // 2] = []
        sites = tuple(filter(None, map(frames.site_at, positions)))
        stacks.append(ThreadStack(printable(mask(thread.name)), thread.ident in training_ids, sites))
    return stacks


def _is_ours(position: frames.Position) -> bool:
    file = position[0].co_filename
    if os.path.basename(file).startswith(VISIT_SCRIPT_PREFIX):
        return True
    return file.startswith((_PACKAGE, "<frozen runpy")) and frames.origin(file) != "user"
