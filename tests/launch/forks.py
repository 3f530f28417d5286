"""Runs many `gradwatch` commands, each in a forked child, for the price of one round of imports. See launch.py."""

import importlib
import json
import os
import sys
from pathlib import Path

from gradwatch.cli import main

imports, jobs = json.load(sys.stdin)
for name in imports:
    importlib.import_module(name)
for folder, arguments, variables in jobs:
    if (child := os.fork()) == 0:
        os.chdir(folder)
        os.environ.update(variables)
        os.dup2(os.open("stdout", os.O_WRONLY | os.O_CREAT), 1)
        os.dup2(os.open("stderr", os.O_WRONLY | os.O_CREAT), 2)
        status = main(arguments)
        sys.stdout.flush()
        os._exit(status)
    Path(folder, "status").write_text(str(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))
