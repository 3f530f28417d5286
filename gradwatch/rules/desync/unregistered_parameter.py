"""A trainable tensor that its module does not register."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, Literal

from torch import Tensor, nn

from gradwatch.gradients.movement import Movement
from gradwatch.patches import temporary
from gradwatch.patches.patch import Patch
from gradwatch.read import frames, graph, source
from gradwatch.read.modules import join, named_modules
from gradwatch.read.tensors import is_distributed, is_tensor, node_of, storage_ref, tensors_in
from gradwatch.read.values import may_read
from gradwatch.records import Finding, Kind, Site
from gradwatch.rules.base import Backward, Rule, Step, Streak
from gradwatch.support.wording import agree, names

KIND = Kind(
    "unregistered_parameter",
    family="desync",
    check="updates",
    summary="A trainable tensor that its module does not register",
    meaning=(
        "The model computes with a tensor that gets gradients but is missing from `model.parameters()` and from every "
        "optimizer: a Parameter converted after wrapping, a layer in a plain list, or a layer built in `forward`."
    ),
    harm="It never trains, `model.to()` does not move it, and checkpoints do not save it.",
    before="self.gain = nn.Parameter(torch.ones(8)).to(device)",
    after="self.gain = nn.Parameter(torch.ones(8, device=device))",
    false_alarms="A fixed network hidden in a list on purpose. Freezing it ends the finding, and saves the work.",
)

# A tensor that is updated by hand shows that within this many steps.
_STEPS_TO_CONFIRM = 3
_MODULE_INTERNALS = frozenset(nn.Module().__dict__)
_MAX_CONTAINER_ITEMS = 256
# New Parameters are watched for on this many steps, and on one more each time the run doubles in length.
_MAX_STEPS_HOOKED = 8
Form = Literal["converted", "container", "plain", "built"]

_CAUSE_AND_FIX: dict[Form, tuple[str, str]] = {
    "converted": (
        "not a Parameter, but the result of an operation on one, such as .to() or .float()",
        "convert first and wrap last, as in nn.Parameter(tensor.to(...)), so that the attribute is the Parameter",
    ),
    "container": (
        "kept in a plain list or dict, so model.parameters() leaves it out",
        "use nn.ModuleList, nn.ModuleDict, nn.ParameterList or nn.ParameterDict, before building the optimizer",
    ),
    "plain": (
        "a plain tensor that requires gradients",
        "wrap it in nn.Parameter before building the optimizer; if it should stay fixed, drop requires_grad",
    ),
    "built": (
        "built anew, with fresh weights, in each forward",
        "build it once in __init__, assign it to self, and only call it in forward",
    ),
}


@dataclass
class _UnregisteredTensor:
    """An attribute, or a layer built in forward, that gets gradients and is in no optimizer."""

    form: Form
    # The memory and the values of one of its tensors, which show whether it is replaced or moved by hand.
    storage_refs: object
    movement: Movement
    site: Site | None
    # The steps in which it has stayed as it was.
    streak: Streak
    last_in_graph: int = 0
    has_changed: bool = False

    @property
    def is_undecided(self) -> bool:
        return not self.has_changed and not self.streak.confirmed


class UnregisteredParameter(Rule):
    kind = KIND
    reads_parameters = True

    def start(self) -> None:
        self.needs = [self.run.walks]
        self._needs_next_step = False
        self._wants_hook = False
        self._suspects: dict[str, _UnregisteredTensor] = {}
        self._storages: set[object] = set()
        self._patch: Patch | None = None
        self._steps_hooked = 0
        self._inputs: set[int] = set()
        # The Parameters made inside a watched forward, by id, each with its layer's name and its line.
        self._built: dict[int, tuple[str, Site]] = {}

    def step_opened(self, step: Step, changed: bool) -> None:
        if self._wants_hook:
            self._unhook()
            self._wants_hook = False
            self._built = {}
            self._steps_hooked = self._steps_hooked + 1
            self._patch = temporary.on_new_parameters(self._note_new)

    def graph_walked(self, step: Step, backward: Backward) -> None:
        if backward.inputs is None:
            self._unhook()
            self._examine(step, backward.walk)
        else:
            # A tensor that `autograd.grad` differentiates by, such as a grid of points, needs no training.
            self._inputs.update(map(id, backward.inputs))

    def step_closed(self, step: Step) -> None:
        self._unhook()
        if self._needs_next_step:
            self.listen()

    def closed(self, step: Step, error: BaseException | None) -> None:
        self._unhook()

    def _unhook(self) -> None:
        if self._patch:
            self._patch.undo()
            self._patch = None

    def _examine(self, step: Step, walk: graph.Walk) -> None:
        if any(_needs_optimizer_search(suspect) for suspect in self._suspects.values()):
            self.run.search.find_optimizers(step.number)
        leaves = self._unregistered_leaves(walk)
        if not leaves and not self._suspects:
            return
        in_graph, unreadable = self._count_suspects(step.number, leaves)
        storages: set[object] = {storage_ref(leaf) for leaf in leaves.values() if type(leaf) is nn.Parameter}
        has_new_parameters = bool(storages - self._storages)
        self._storages = storages
        self._suspects = {
            path: suspect
            for path, suspect in self._suspects.items()
            if path in in_graph or _may_return(suspect, step.number, has_new_parameters)
        }
        is_undecided = any(suspect.is_undecided for path, suspect in self._suspects.items() if path not in unreadable)
        self._wants_hook = has_new_parameters and self._steps_hooked < _MAX_STEPS_HOOKED + step.number.bit_length()
        self._needs_next_step = self._wants_hook or is_undecided
        self._publish()

    def _unregistered_leaves(self, walk: graph.Walk) -> dict[int, Tensor]:
        """Returns, by id, the leaves that are in no model or optimizer, and were no input of `autograd.grad`."""
        registered = self.run.models.parameter_ids
        leaves = {id(leaf): leaf for leaf in walk.leaves() if id(leaf) not in registered and not is_distributed(leaf)}
        while self._inputs:
            leaves.pop(self._inputs.pop(), None)
        if leaves:
            for _, optimizer in self.run.optimizers.live():
                for tensor in tensors_in(optimizer):
                    leaves.pop(id(tensor), None)
        return leaves

    def _count_suspects(self, step: int, leaves: dict[int, Tensor]) -> tuple[set[str], set[str]]:
        """Counts this step for what holds the leaves. Returns all their paths, and the unreadable ones."""
        in_graph: set[str] = set()
        unreadable: set[str] = set()
        if leaves:
            for path, form, tensor in self._attributes_holding(leaves):
                if path in in_graph:
                    continue
                in_graph.add(path)
                # Only its values show that it is not updated by hand.
                if may_read(tensor):
                    self._count_step(path, form, [tensor], None, step)
                else:
                    unreadable.add(path)
        for key, (path, site) in self._built.items():
            if key in leaves and path not in in_graph:
                in_graph.add(path)
                self._count_step(path, "built", [], site, step)
        self._built = {}
        return in_graph, unreadable

    def _count_step(self, path: str, form: Form, tensors: Sequence[Tensor], site: Site | None, step: int) -> None:
        """Counts a step in which the suspect's tensors kept their memory and their values."""
        storage_refs = [storage_ref(tensor) for tensor in tensors]
        suspect = self._suspects.get(path)
        if suspect is None:
            suspect = _UnregisteredTensor(form, storage_refs, Movement(tensors), site, Streak(self, _STEPS_TO_CONFIRM))
            self._suspects[path] = suspect
        elif not suspect.has_changed:
            suspect.has_changed = suspect.storage_refs != storage_refs or bool(suspect.movement.moved(tensors))
        suspect.last_in_graph = step
        if not suspect.has_changed:
            suspect.streak.add(step)

    def _publish(self) -> None:
        groups: dict[tuple[Form, str], list[str]] = {}
        for path, suspect in self._suspects.items():
            ignored = self.ignores(path)
            if suspect.streak.confirmed and not (ignored or suspect.has_changed):
                suspect.site = suspect.site or self._assignment(path) or frames.user_site()
                groups.setdefault((suspect.form, str(suspect.site)), []).append(path)
        findings: dict[str, Finding] = {
            f"{form} {line}": _finding(paths, form, self._suspects[paths[0]].site)
            for (form, line), paths in groups.items()
        }
        self.report(findings)

    def _attributes_holding(self, unregistered: dict[int, Tensor]) -> Iterator[tuple[str, Form, Tensor]]:
        """Yields the attributes of watched modules that lead to these leaves."""
        for view in self.run.models.own_views():
            for prefix, module in view.modules():
                for key in sorted(module.__dict__.keys() - _MODULE_INTERNALS):
                    value = module.__dict__[key]
                    for tensor in _tensors_under(value):
                        if id(tensor) in unregistered:
                            yield join(prefix, key), "plain" if tensor is value else "container", tensor
                        elif _is_computed_from(tensor, unregistered):
                            yield join(prefix, key), "converted", tensor

    def _assignment(self, path: str) -> Site | None:
        prefix, _, key = path.rpartition(".")
        owners = [module for name, module in self.run.models.modules() if name == prefix]
        files = list(dict.fromkeys(source.user_files((), owners) + self.run.search.files()))
        best = source.best_line(files, lambda line: line.writes_to(key), prefer=[lambda line: bool(line.uses)])
        return best.site() if best else None

    def _note_new(self, parameter: nn.Parameter, frame: FrameType) -> None:
        self.run.guard.run(KIND.name, self._note_built, parameter, frame)

    def _note_built(self, parameter: nn.Parameter, frame: FrameType) -> None:
        """Remembers a new Parameter's layer and line, if a watched module is making it in its forward."""
        watched = {id(module) for _, module in self.run.models.modules()}
        for outer in frames.stack(frame):
            code = outer.f_code
            if code.co_name == "_call_impl" or "fsdp" in code.co_filename:
                return
            owner = next(frames.selves([outer]), None) if frames.origin(code.co_filename) != "plumbing" else None
            if id(owner) in watched and any(caller.f_code.co_name == "_call_impl" for caller in frames.stack(outer)):
                site = frames.site(code.co_filename, outer.f_lineno, code.co_name)
                variable = _variable_set_at(code.co_filename, outer.f_lineno)
                self._built[id(parameter)] = f"{variable or 'layer'} in {type(owner).__name__}", site
                return


def _needs_optimizer_search(suspect: _UnregisteredTensor) -> bool:
    """Says whether the suspect has lasted just one step. An optimizer that has not stepped yet may hold it."""
    return suspect.streak.count == 1 and suspect.form != "built" and not suspect.has_changed


def _may_return(suspect: _UnregisteredTensor, step: int, has_new_parameters: bool) -> bool:
    """Says whether to keep a suspect that this backward does not reach."""
    if suspect.form == "built":
        return has_new_parameters
    # Another backward may reach it, as in a GAN.
    return step - suspect.last_in_graph < 2


def _is_computed_from(tensor: Tensor, leaves_by_id: dict[int, Tensor]) -> bool:
    """Says whether a few operations lead to the tensor from these leaves, and from no others."""
    node = node_of(tensor)
    if node is None:
        return False
    walk = graph.walk([node], most=16)
    leaves = walk.leaves()
    return walk.complete and bool(leaves) and all(id(leaf) in leaves_by_id for leaf in leaves)


def _variable_set_at(file: str, number: int) -> str | None:
    store = source.best_line([file], lambda line: line.line == number and line.effect != "calls" and bool(line.target))
    return store.target[-1] if store else None


def _tensors_under(value: Any, depth: int = 3) -> Iterator[Tensor]:
    """Yields the trainable tensors and the parameters in a value. No method of a container's subclass runs."""
    kind = type(value)
    if is_tensor(value):
        if value.requires_grad:
            yield value
    elif issubclass(kind, nn.Module):
        for _, module in named_modules(value):
            yield from (tensor for tensor in module._parameters.values() if tensor is not None)
    elif depth and issubclass(kind, (list, tuple, dict)):
        base: Any = next(base for base in (list, tuple, dict) if issubclass(kind, base))
        if base.__len__(value) <= _MAX_CONTAINER_ITEMS:
            parts: Sequence[Any] = list(dict.values(value) if base is dict else base.__iter__(value))
            for part in parts:
                yield from _tensors_under(part, depth - 1)


def _finding(paths: Sequence[str], form: Form, site: Site | None) -> Finding:
    why, fix = _CAUSE_AND_FIX[form]
    # A layer that is built in a forward has a path such as "conv in Block".
    quoted = names([path.replace(" in ", "` in `") for path in paths] if form == "built" else paths)
    message = f"{quoted} never {agree(paths, 'trains: it is', 'train: each is')} {why}"
    return KIND.finding("critical", paths[0], message, fix=fix, site=site)
