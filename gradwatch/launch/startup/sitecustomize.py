"""Makes this process join the job of `gradwatch run` if it imports torch, and runs the user's own `sitecustomize`.

Python imports it as it starts. A process that never imports torch loads nothing else of gradwatch.
"""

import os
import sys

# Read now, since the script may change its environment.
_JOB = os.environ.get("_GRADWATCH_JOB")


def _join_job() -> None:
    assert _JOB
    try:
        from gradwatch.launch import child
    except Exception as error:
        _tell_job_of(error)
    else:
        child.join_as_program(_JOB)


def _tell_job_of(error: Exception) -> None:
    """Leaves word that this process was not watched, so that the job is not called clean."""
    import contextlib
    import json

    mailbox = json.loads(_JOB or "")["mailbox"]
    with contextlib.suppress(OSError):
        os.makedirs(mailbox, mode=0o700, exist_ok=True)
        with open(os.path.join(mailbox, f"{os.getpid()}.unwatched"), "w") as file:
            json.dump(f"{sys.executable} imported torch, and could not import gradwatch ({error})", file)


def _run_hidden_sitecustomize() -> None:
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
        sys.modules[__name__] = ours


# Under its full name, it has been imported by a tool that goes through the package.
if __name__ == "sitecustomize":
    if _JOB:
        sys.meta_path.insert(0, __import__("gradwatch_after_torch").AfterTorch(_join_job))
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    _run_hidden_sitecustomize()
