"""Finds trainable tensors that a model computes with but does not register."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor, nn

from gradwatch.monitors.context import Context
from gradwatch.probes import frames, graph
from gradwatch.probes import temporary_hooks as traps
from gradwatch.probes.graph import Walk
from gradwatch.probes.holders import source
from gradwatch.probes.models import join, named_modules
from gradwatch.probes.tensors import checksum, is_distributed, is_tensor, node_of, tensors_in, witness
from gradwatch.records import Finding, Site
from gradwatch.rules.desync import unregistered_parameter
from gradwatch.rules.desync.unregistered_parameter import Form
from gradwatch.tracking.models import Subjects
from gradwatch.tracking.optimizers import Roster
from gradwatch.tracking.search import Searcher

_MODULE_INTERNALS = frozenset(nn.Module().__dict__)
_MOST_ITEMS = 256
_MOST_TRAPS = 8


@dataclass
class _Suspect:
    form: Form
    # The memory and the values of one of its tensors. A stray that is replaced or moved by hand is not forgotten.
    evidence: object
    site: Site | None
    strikes: int = 0
    step: int = 0
    changes: bool = False


class Strays:
    def __init__(self, context: Context, subjects: Subjects, roster: Roster, searcher: Searcher) -> None:
        self.unsettled = False
        self.wants_trap = False
        self._context = context
        self._subjects = subjects
        self._roster = roster
        self._searcher = searcher
        self._suspects: dict[str, _Suspect] = {}
        self._witnesses: set[object] = set()
        self._release: traps.Release | None = None
        self._traps = 0
        self._inputs: set[int] = set()
        # The Parameters made inside a watched forward, by id, each with its layer's name and its line.
        self._built: dict[int, tuple[str, Site]] = {}

    def set_trap(self) -> None:
        self.wants_trap, self._built = False, {}
        self.close()
        self._traps += 1
        self._release = traps.trap_new_parameters(self._note_new)

    def close(self) -> None:
        if self._release:
            self._release()
            self._release = None

    def note_inputs(self, inputs: Sequence[Any]) -> None:
        """A tensor that `autograd.grad` differentiates by, such as a grid of points, needs no training."""
        self._inputs.update(map(id, inputs))

    def after_walk(self, walk: Walk) -> None:
        self.close()
        registered = self._subjects.parameter_ids
        strays = {id(leaf): leaf for leaf in walk.leaves() if id(leaf) not in registered and not is_distributed(leaf)}
        while self._inputs:
            strays.pop(self._inputs.pop(), None)
        if any(each.strikes == 1 and each.form != "built" and not each.changes for each in self._suspects.values()):
            self._searcher.find_optimizers(self._context.step())
        for _, optimizer in self._roster.members() if strays else ():
            for tensor in tensors_in(optimizer):
                strays.pop(id(tensor), None)
        if not strays and not self._suspects:
            return
        step, found = self._context.step(), set()
        for path, form, tensor in self._held(strays) if strays else ():
            if path not in found:
                found.add(path)
                self._strike(path, form, (witness(tensor), checksum(tensor)), None, step)
        for key, (path, site) in self._built.items():
            if key in strays and path not in found:
                found.add(path)
                self._strike(path, "built", None, site, step)
        self._built = {}
        witnesses: set[object] = {witness(leaf) for leaf in strays.values() if type(leaf) is nn.Parameter}
        fresh, self._witnesses = bool(witnesses - self._witnesses), witnesses
        # A suspect that other backwards do not reach, as in a GAN, gets a few steps. One built anew is trapped no more.
        self._suspects = {
            path: each
            for path, each in self._suspects.items()
            if path in found or (fresh if each.form == "built" else step - each.step < 2)
        }
        pending = any(
            each.strikes < unregistered_parameter.STRIKES and not each.changes for each in self._suspects.values()
        )
        self.wants_trap = fresh and self._traps < _MOST_TRAPS + step.bit_length()
        self.unsettled = self.wants_trap or pending
        self._report()

    def _strike(self, path: str, form: Form, evidence: object, site: Site | None, step: int) -> None:
        suspect = self._suspects.setdefault(path, _Suspect(form, evidence, site))
        if suspect.evidence != evidence:
            suspect.evidence, suspect.strikes, suspect.changes = evidence, 0, True
        elif suspect.step != step:
            suspect.strikes += 1
        suspect.step = step

    def _report(self) -> None:
        groups: dict[tuple[Form, str], list[str]] = {}
        for path, suspect in self._suspects.items():
            ignored = self._context.settings.ignores("unregistered_parameter", path)
            if suspect.strikes >= unregistered_parameter.STRIKES and not (ignored or suspect.changes):
                suspect.site = suspect.site or self._assignment(path) or frames.user_site()
                groups.setdefault((suspect.form, str(suspect.site)), []).append(path)
        findings: dict[str, Finding] = {
            f"{form} {line}": unregistered_parameter.check(paths, form, self._suspects[paths[0]].site)
            for (form, line), paths in groups.items()
        }
        self._context.report("strays", findings)

    def _held(self, strays: dict[int, Tensor]) -> Iterator[tuple[str, Form, Tensor]]:
        """The attributes of watched modules that lead to these leaves."""
        for view in self._subjects.own_views():
            for prefix, module in view.modules():
                for key in sorted(module.__dict__.keys() - _MODULE_INTERNALS):
                    value = module.__dict__[key]
                    for tensor in _tensors_under(value):
                        if id(tensor) in strays:
                            yield join(prefix, key), "plain" if tensor is value else "container", tensor
                        elif (node := node_of(tensor)) is not None:
                            origin = graph.walk([node], most=16)
                            leaves = origin.leaves()
                            if origin.complete and leaves and all(id(leaf) in strays for leaf in leaves):
                                yield join(prefix, key), "converted", tensor

    def _assignment(self, path: str) -> Site | None:
        prefix, _, key = path.rpartition(".")
        owners = [module for name, module in self._subjects.modules() if name == prefix]
        files = list(dict.fromkeys(source.user_files((), owners) + self._searcher.files()))
        stores = (each for each in source.statements(files) if each.target[-1:] == (key,) and each.effect != "calls")
        return next((each.site() for each in stores), None)

    def _note_new(self, parameter: nn.Parameter, frame: FrameType) -> None:
        self._context.guard.run("unregistered", self._note_built, parameter, frame)

    def _note_built(self, parameter: nn.Parameter, frame: FrameType) -> None:
        names = {id(module): name for name, module in self._subjects.modules()}
        for outer in frames.stack(frame):
            code = outer.f_code
            if code.co_name == "_call_impl" or "fsdp" in code.co_filename:
                return
            owner = next(frames.selves([outer]), None) if frames.origin(code.co_filename) != "plumbing" else None
            if id(owner) in names and any(each.f_code.co_name == "_call_impl" for each in frames.stack(outer)):
                site = frames.site(code.co_filename, outer.f_lineno, code.co_name)
                stores = (each for each in source.statements([code.co_filename]) if each.line == site.line)
                variable = next((each.target[-1] for each in stores if each.effect != "calls" and each.target), None)
                self._built[id(parameter)] = f"{variable or 'a layer'} in {type(owner).__name__}", site
                return


def _tensors_under(value: Any, depth: int = 3) -> Iterator[Tensor]:
    kind = type(value)
    if is_tensor(value):
        if value.requires_grad:
            yield value
    elif issubclass(kind, nn.Module):
        for _, module in named_modules(value):
            yield from (tensor for tensor in module._parameters.values() if tensor is not None)
    elif depth and issubclass(kind, (list, tuple, dict)):
        base: Any = next(base for base in (list, tuple, dict) if issubclass(kind, base))
        if base.__len__(value) <= _MOST_ITEMS:
            parts: Sequence[Any] = list(dict.values(value) if base is dict else base.__iter__(value))
            for part in parts:
                yield from _tensors_under(part, depth - 1)
