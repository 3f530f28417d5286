"""The arguments of a command that runs the user's script."""

import argparse
import os
import shlex
import shutil

from gradwatch.config import read_settings

_PYTHON_FILES = (".py", ".pyc", ".pyz")
_SHELL_FILES = (".sh", ".bash", ".sbatch", ".slurm")


def add_script_arguments(parser: argparse.ArgumentParser, log_help: str) -> None:
    parser.add_argument("--log-dir", metavar="DIR", help=log_help)
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def script_command(parser: argparse.ArgumentParser, options: argparse.Namespace) -> list[str]:
    """Returns the script or module with its arguments, and hands `--log-dir` on to this process and its workers."""
    command = _without_dashes(options)
    if not command:
        parser.error("name a script, or a module after -m")
    if not options.is_module and (problem := _problem_with_script(command[0], parser.prog.split()[-1], options)):
        parser.error(problem)
    _export_log_dir(parser, options)
    return [command[0], *options.launcher_arguments, *command[1:]]


def other_program(parser: argparse.ArgumentParser, options: argparse.Namespace) -> list[str] | None:
    """Returns the command that follows `--`, and hands `--log-dir` on to it. Returns None for a Python script."""
    command = _without_dashes(options)
    if options.is_module or options.command[:1] != ["--"] or not command or command[0].endswith(_PYTHON_FILES):
        return None
    if not shutil.which(command[0]):
        return None
    _export_log_dir(parser, options)
    return [*command, *options.launcher_arguments]


def _without_dashes(options: argparse.Namespace) -> list[str]:
    command: list[str] = options.command
    return command[1:] if command[:1] == ["--"] else command


def _problem_with_script(name: str, subcommand: str, options: argparse.Namespace) -> str | None:
    if name.endswith(_SHELL_FILES) and os.path.isfile(name):
        hint = f"; write `gradwatch run -- bash {shlex.quote(name)}`" if subcommand == "run" else ""
        return f"{name!r} is a shell script{hint}"
    if os.path.exists(name):
        return None
    if subcommand == "run" and options.command[0] == "--" and not name.endswith(_PYTHON_FILES):
        hint = "; set variables before `gradwatch`" if "=" in name else ""
        return f"{name!r} is neither a program on the PATH nor a file{hint}"
    hint = ""
    if name.startswith("python"):
        hint = "; leave out `python`"
    elif subcommand == "run" and shutil.which(name):
        hint = f"; for a program, write `gradwatch run -- {name} ...`"
    elif name == "torchrun":
        hint = f"; write `torchrun [OPTIONS] -m gradwatch {subcommand} SCRIPT`"
    return f"can't open file {name!r}: No such file or directory{hint}"


def _export_log_dir(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if options.log_dir is not None:
        try:
            os.environ["GRADWATCH_LOG_DIR"] = str(read_settings(log_dir=options.log_dir).log_dir)
        except ValueError as error:
            parser.error(str(error).replace("log_dir", "--log-dir", 1))
