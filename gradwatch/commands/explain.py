"""`gradwatch explain KIND`: the text that is kept beside each rule."""

from __future__ import annotations

import argparse
import textwrap

from gradwatch.config import check_kind
from gradwatch.kinds import KINDS
from gradwatch.records import Kind


def add_parser(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser("explain", help="say what a kind of finding means, and how to fix it")
    parser.add_argument("kind", nargs="?", type=_kind, metavar="KIND", help="leave it out to list the kinds")
    parser.set_defaults(handle=_explain)


def _kind(text: str) -> str:
    try:
        return check_kind(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _explain(options: argparse.Namespace) -> int:
    if options.kind:
        print(_describe(KINDS[options.kind]))
    else:
        width = max(map(len, KINDS))
        print("\n".join(f"{name:{width}}  {kind.summary}" for name, kind in KINDS.items()))
    return 0


def _describe(kind: Kind) -> str:
    sections = {
        "What it means": textwrap.fill(kind.meaning, 96),
        "Why it hurts": textwrap.fill(kind.harm, 96),
        "Before": kind.before,
        "After": kind.after,
        "False alarms": textwrap.fill(kind.false_alarms, 96),
    }
    parts = [f"{title}\n{textwrap.indent(text, '    ')}" for title, text in sections.items()]
    return "\n\n".join([f"{kind.name}: {kind.summary}", *parts])
