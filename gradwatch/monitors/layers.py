"""Finds what was left at the old size when other tensors were pruned or grown."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from torch import nn

from gradwatch.monitors.context import Context
from gradwatch.probes import frames
from gradwatch.probes.models import join
from gradwatch.probes.tensors import shape_of, version_of
from gradwatch.records import Finding, ShapeChange
from gradwatch.rules.desync import layer_mismatch
from gradwatch.rules.desync.layer_mismatch import Leftover
from gradwatch.tracking.edits import Edit
from gradwatch.tracking.models import Subjects, tensor_attributes

_SIZE_WORDS = re.compile(r"size|shape|element|channel|dimension|mat1|groups|out of (bounds|range)|expected", re.I)
# Settings that torch's layers compute with, unlike `in_features`.
_SIZE_SETTINGS = ("groups", "normalized_shape", "num_groups", "embed_dim", "hidden_size", "input_size")
_PER_UNIT = ("bias", "running_mean", "running_var")
# A resize is a suspect until this many steps have gone well.
_STEPS_TO_CLEAR = 4


class Layers:
    def __init__(self, context: Context, subjects: Subjects) -> None:
        self.suspects: dict[str, Edit] = {}
        self.unchecked = False
        self.active = False
        self._context = context
        self._subjects = subjects
        self._clear_at = 0

    def note(self, changes: Sequence[ShapeChange]) -> None:
        for change in changes:
            if change.old_shape and change.new_shape and change.old_shape != change.new_shape:
                self.suspects[change.name] = self._subjects.edits[change.name]
                self.unchecked = self.active = True
                self._clear_at = self._context.step() + _STEPS_TO_CLEAR

    def forward_failed(self, error: Exception) -> Finding | None:
        if not isinstance(error, (RuntimeError, ValueError, IndexError, AssertionError)):
            return None
        text = " ".join(part for part in error.args if type(part) is str)
        names = {id(module): name for name, module in self._subjects.modules()}
        failed = next((module for module in frames.selves(frames.error_frames(error)) if id(module) in names), None)
        if failed is None or not _SIZE_WORDS.search(text) or "out of memory" in text:
            return None
        layer, sizes = names[id(failed)], layer_mismatch.resizings(self.suspects.values())
        numbers = set(map(int, re.findall(r"\d+", text)))
        # A flatten multiplies the sizes.
        related = {
            old: new
            for old, new in sizes.items()
            if {old, new} <= numbers or any(n and old and not n % old and n // old * new in numbers for n in numbers)
        } or {old: new for old, new in sizes.items() if old in numbers or new in numbers}
        leftovers = list(self._leftovers(layer, failed, related)) or list(_at_odds(layer, failed))
        if not leftovers and numbers.intersection(related):  # the layer that failed is right, and what feeds it is not
            others = (self._leftovers(name, module, related) for name, module in self._subjects.modules())
            leftovers = [leftover for found in others for leftover in found]
        if not leftovers and not any(n and old and not n % old for n in numbers for old in related):
            return None
        edited = [name for name, edit in self.suspects.items() if layer_mismatch.resizings([edit]).keys() & related]
        how = self._subjects.provenance(edited, frames.error_site(error))
        title = layer or type(failed).__name__
        finding = (
            layer_mismatch.check(leftovers, title, how) if leftovers else layer_mismatch.check_unplaced(title, how)
        )
        self.active, self._clear_at = True, self._context.step()
        self._context.report("layers", {finding.subject: finding})
        return finding

    def after_good_forward(self) -> None:
        """Per-unit bookkeeping, such as a mask or a tally, is used outside forward, where no hook sees it fail."""
        self.unchecked = False
        leftovers, edited = [], []
        owners = {name.rpartition(".")[0] for name in self.suspects}
        for prefix, module in self._subjects.modules():
            own = {join(prefix, key): tensor for key, tensor in module._parameters.items() if prefix in owners}
            edits = [self.suspects[name] for name in own if name in self.suspects]
            sizes = layer_mismatch.resizings(edits)
            still_used = {size for tensor in own.values() if tensor is not None for size in shape_of(tensor) or ()}
            for name, tensor in tensor_attributes(prefix, module) if edits else ():
                shape = shape_of(tensor)
                if not shape or name in own or name in self.suspects or tensor.requires_grad:
                    continue
                written = (version_of(tensor) > 0 and tensor.is_floating_point()) or name in self._subjects.reassigned
                mirrors = len(shape) > 1 and any(shape == edit.old_shape for edit in edits)
                gone = [size for size in (shape if mirrors else shape[:1]) if size in sizes and size > 1]
                if gone and (mirrors or (written and gone[0] not in still_used)):
                    leftovers.append(Leftover(name, shape, gone[0], sizes[gone[0]]))
                    edited += [edit.name for edit in edits]
        how = self._subjects.provenance(list(dict.fromkeys(edited)), frames.user_site() if leftovers else None)
        findings = {leftovers[0].name: layer_mismatch.check(leftovers, None, how)} if leftovers else {}
        self._context.report("layers", findings)

    def after_step(self, step: int) -> None:
        if step >= self._clear_at:
            self.suspects, self.active, self.unchecked = {}, False, False
            self._context.report("layers", {})

    def _leftovers(self, prefix: str, module: nn.Module, sizes: Mapping[int, int]) -> Iterator[Leftover]:
        for name, tensor in tensor_attributes(prefix, module):
            shape = shape_of(tensor) or ()
            edit = self.suspects.get(name)
            # What torch's pruning hook computes from `weight_orig` follows by itself.
            derived = not tensor.is_leaf
            for dim, size in enumerate(() if derived else shape):
                if size in sizes and (edit is None or (edit.old_shape or ())[dim : dim + 1] == (size,)):
                    yield Leftover(name, shape, size, sizes[size])
                    break
        for key in _SIZE_SETTINGS:
            value = module.__dict__.get(key)
            for size in value if type(value) is tuple else (value,):
                if type(size) is int and size > 1 and size in sizes:
                    yield Leftover(join(prefix, key), (), size, sizes[size])


def _at_odds(prefix: str, module: nn.Module) -> Iterator[Leftover]:
    """Within one of torch's own layers. This needs no history, so it also covers pruning done before attach()."""
    if isinstance(module, (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.modules.batchnorm._NormBase)):
        shapes = {name: shape_of(tensor) for name, tensor in tensor_attributes(prefix, module)}
        weight = shapes.get(join(prefix, "weight"))
        for key in _PER_UNIT:
            shape = shapes.get(join(prefix, key))
            if weight and shape and shape[0] != weight[0]:
                yield Leftover(join(prefix, key), shape, shape[0], weight[0])
