"""A buffer, mask, bias or neighbouring layer was left at the old size."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from gradwatch.model.edits import Edit, Provenance
from gradwatch.model.models import tensor_attributes
from gradwatch.patches.data_parallel import family
from gradwatch.read import frames
from gradwatch.read.modules import join
from gradwatch.read.tensors import shape_of, version_of
from gradwatch.records import Finding, Kind, Shape, ShapeChange
from gradwatch.rules.base import Backward, Failure, Rule, Step
from gradwatch.support.wording import agree, names

KIND = Kind(
    "layer_mismatch",
    family="desync",
    summary="A buffer, mask, bias or neighbouring layer was left at the old size",
    meaning=(
        "Some tensors were pruned or grown, and others that share that dimension were not. It is critical if a "
        "forward fails on it."
    ),
    harm="The forward, or your own bookkeeping, fails with a size error that names no layer.",
    before="norm.weight.data = norm.weight.data[keep]\nnorm.bias.data = norm.bias.data[keep]",
    after=(
        "for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):\n"
        "    tensor.data = tensor.data[keep]"
    ),
    false_alarms=(
        "A buffer that keeps the original size on purpose, such as a record of which units remain. "
        "The warning resolves after a few steps."
    ),
)


_SIZE_WORDS = re.compile(r"size|shape|element|channel|dimension|mat1|groups|out of (bounds|range)|expected", re.I)
# Settings that torch's layers compute with, unlike `in_features`.
_SIZE_SETTINGS = ("groups", "normalized_shape", "num_groups", "embed_dim", "hidden_size", "input_size")
# These have one element for each row of the layer's weight.
_PER_UNIT_TENSORS = ("bias", "running_mean", "running_var")
# After this many good steps a resize is no longer blamed, so that an unrelated error of sizes is left alone.
_STEPS_TO_CLEAR = 4


@dataclass(frozen=True)
class Leftover:
    """A tensor, or a setting such as `groups`, that still has the old size."""

    name: str
    shape: Shape
    old_size: int
    new_size: int


class LayerMismatch(Rule):
    kind = KIND
    reads_parameters = True

    def start(self) -> None:
        self._recent_resizes: dict[str, Edit] = {}
        self._needs_check = False
        self._clear_at = 0

    def model_changed(self, step: Step, changes: Sequence[ShapeChange]) -> None:
        for change in changes:
            if change.old_shape and change.new_shape and change.old_shape != change.new_shape:
                self._recent_resizes[change.name] = self.run.models.edits[change.name]
                self._needs_check = True
                self._clear_after(_STEPS_TO_CLEAR)

    def graph_walked(self, step: Step, backward: Backward) -> None:
        if self._needs_check:
            self._needs_check = False
            self._look_for_bookkeeping()

    def step_closed(self, step: Step) -> None:
        if self.run.graphs.round > self._clear_at:
            self._recent_resizes = {}
            self._needs_check = False
            self.report({})

    def failed(self, step: Step, failure: Failure) -> Sequence[Finding]:
        may_be_about_sizes = isinstance(failure.error, (RuntimeError, ValueError, IndexError, AssertionError))
        if failure.phase != "forward" or failure.explained or not may_be_about_sizes:
            return ()
        finding = self._explain(failure.error, failure.text)
        if finding is None:
            return ()
        self._clear_after(0)
        self.report({self._cause(finding.subject): finding})
        return [finding]

    def _cause(self, subject: str) -> str:
        return f"{subject} {self.run.models.round_of(self._recent_resizes)}"

    def _clear_after(self, steps: int) -> None:
        self._clear_at = self.run.graphs.round + steps
        self.listen(after=steps)

    def _explain(self, error: Exception, text: str) -> Finding | None:
        known = {family(module): (name, module) for name, module in self.run.models.modules()}
        running = map(family, frames.selves(frames.error_frames(error)))
        innermost = next((known[key] for key in running if key in known), None)
        if innermost is None or not _SIZE_WORDS.search(text) or "out of memory" in text:
            return None
        layer, failed = innermost
        numbers = set(map(int, re.findall(r"\d+", text)))
        related = _resizings_mentioned(_resizings(self._recent_resizes.values()), numbers)
        leftovers = list(self._leftovers(layer, failed, related)) or list(_unlike_weight(layer, failed))
        if not leftovers and numbers.intersection(related):  # the layer that failed is right, and what feeds it is not
            for name, module in self.run.models.modules():
                leftovers += self._leftovers(name, module, related)
        if not leftovers and not any(_is_multiple(number, old) for number in numbers for old in related):
            return None
        edited = [name for name, edit in self._recent_resizes.items() if _resizings([edit]).keys() & related]
        how = self.run.models.provenance(edited, frames.error_site(error))
        title = layer or type(failed).__name__
        leftovers.sort(key=lambda leftover: self.ignores(leftover.name))
        return _finding(leftovers, title, how) if leftovers else _finding_without_tensor(title, how)

    def _look_for_bookkeeping(self) -> None:
        """Reports a mask or a tally that was left at the old size. Outside forward, no hook sees it fail."""
        leftovers: list[Leftover] = []
        edited: list[str] = []
        resized_layers = {name.rpartition(".")[0] for name in self._recent_resizes}
        for prefix, module in self.run.models.modules():
            if prefix not in resized_layers:
                continue
            parameter_names = [join(prefix, key) for key in module._parameters]
            edits = [self._recent_resizes[name] for name in parameter_names if name in self._recent_resizes]
            if edits and (in_layer := list(self._bookkeeping_left(prefix, module, edits))):
                leftovers += in_layer
                edited += [edit.name for edit in edits]
        leftovers = [leftover for leftover in leftovers if not self.ignores(leftover.name)]
        if not leftovers:
            self.report({})
            return
        how = self.run.models.provenance(list(dict.fromkeys(edited)), frames.user_site())
        self.report({self._cause(leftovers[0].name): _finding(leftovers, None, how)})

    def _bookkeeping_left(self, prefix: str, module: nn.Module, edits: Sequence[Edit]) -> Iterator[Leftover]:
        """Yields the layer's buffers and plain tensors that have a size which its parameters have given up."""
        new_sizes = _resizings(edits)
        parameters = {join(prefix, key): tensor for key, tensor in module._parameters.items()}
        still_used = {size for tensor in parameters.values() if tensor is not None for size in shape_of(tensor) or ()}
        for name, tensor in tensor_attributes(prefix, module):
            shape = shape_of(tensor)
            if not shape or name in parameters or name in self._recent_resizes or tensor.requires_grad:
                continue
            has_old_shape = len(shape) > 1 and any(shape == edit.old_shape for edit in edits)
            sizes = shape if has_old_shape else shape[:1]
            old_size = next((size for size in sizes if size in new_sizes and size > 1), None)
            if old_size is None:
                continue
            is_written = (version_of(tensor) > 0 and tensor.is_floating_point()) or name in self.run.models.reassigned
            if has_old_shape or (is_written and old_size not in still_used):
                yield Leftover(name, shape, old_size, new_sizes[old_size])

    def _leftovers(self, prefix: str, module: nn.Module, sizes: Mapping[int, int]) -> Iterator[Leftover]:
        """Yields the layer's tensors and settings that still have an old size. `sizes` maps old sizes to new."""
        for name, tensor in tensor_attributes(prefix, module):
            shape = shape_of(tensor) or ()
            edit = self._recent_resizes.get(name)
            # What torch's pruning hook computes from `weight_orig` follows by itself.
            if not tensor.is_leaf:
                continue
            for dim, size in enumerate(shape):
                was_kept = edit is None or (edit.old_shape or ())[dim : dim + 1] == (size,)
                if size in sizes and was_kept:
                    yield Leftover(name, shape, size, sizes[size])
                    break
        for key in _SIZE_SETTINGS:
            value = module.__dict__.get(key)
            setting = value if type(value) is tuple else (value,)
            for size in setting:
                if type(size) is int and size > 1 and size in sizes:
                    yield Leftover(join(prefix, key), (), size, sizes[size])


def _unlike_weight(prefix: str, module: nn.Module) -> Iterator[Leftover]:
    """Yields the bias and statistics that do not fit the weight, in one of torch's own layers.

    This needs no history, so it also covers pruning done before attach().
    """
    if isinstance(module, (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.modules.batchnorm._NormBase)):
        shapes = {name: shape_of(tensor) for name, tensor in tensor_attributes(prefix, module)}
        weight = shapes.get(join(prefix, "weight"))
        for key in _PER_UNIT_TENSORS:
            shape = shapes.get(join(prefix, key))
            if weight and shape and shape[0] != weight[0]:
                yield Leftover(join(prefix, key), shape, shape[0], weight[0])


def _resizings(edits: Iterable[Edit]) -> dict[int, int]:
    """Returns the new size for each size that some tensor has given up."""
    return {
        old: new
        for edit in edits
        if edit.old_shape and edit.new_shape
        for old, new in zip(edit.old_shape, edit.new_shape, strict=False)
        if old != new
    }


def _resizings_mentioned(new_sizes: Mapping[int, int], numbers: set[int]) -> dict[int, int]:
    """Returns the resizings of which an error's numbers show both sizes or, failing that, either size."""

    def shows_both(old: int, new: int) -> bool:
        # A flatten multiplies both sizes by the same factor.
        is_flattened = any(_is_multiple(number, old) and number // old * new in numbers for number in numbers)
        return {old, new} <= numbers or is_flattened

    both = {old: new for old, new in new_sizes.items() if shows_both(old, new)}
    return both or {old: new for old, new in new_sizes.items() if old in numbers or new in numbers}


def _is_multiple(number: int, size: int) -> bool:
    return number > 0 and size > 0 and number % size == 0


def _finding(leftovers: Sequence[Leftover], failed_layer: str | None, provenance: Provenance) -> Finding:
    """`failed_layer` is None if forward has not failed."""
    first = leftovers[0]
    left = [leftover.name for leftover in leftovers]
    notes = [f"`{first.name}` has shape {first.shape}"] if first.shape else []
    if failed_layer is not None:
        notes.append(f"forward fails in `{failed_layer}`")
    return KIND.finding(
        "warning" if failed_layer is None else "critical",
        first.name,
        f"{names(left)} {agree(left, 'was', 'were')} left at size {first.old_size} when the rest were resized to "
        f"{first.new_size}",
        fix=f"resize {names(left)} too, with the same indices; then call gradwatch.resync()",
        site=provenance.site,
        notes=notes + provenance.notes(),
    )


def _finding_without_tensor(failed_layer: str, provenance: Provenance) -> Finding:
    """Describes a forward that fails on a changed size which no tensor still has, as after a flatten."""
    message = f"`{failed_layer}` no longer fits the layers around it"
    fix = "resize it to match, and any size that is hard-coded in its forward; then call gradwatch.resync()"
    return KIND.finding("critical", failed_layer, message, fix=fix, site=provenance.site, notes=provenance.notes())
