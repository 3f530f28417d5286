"""A profile's modules as a tree, in which repeated blocks are folded into one: `h.*.mlp`, 12 times."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

ROOT = "(model)"
OUTSIDE = "(outside)"
REST = "(other modules)"
MOST_MODULES = 1000
FIGURES = ("nodes", "saved_bytes", "parameter_bytes", "gradient_bytes", "optimizer_bytes", "cast_bytes")
_INDICES_SPELLED = 4
# Parts of a name beyond this stay together, so that no tree is deeper than Python can recurse.
_DEEPEST = 32


@dataclass(frozen=True)
class ModuleProfile:
    """One module's own figures, without its children's. Memory that two share counts for the first."""

    name: str
    nodes: int | None = None
    saved_bytes: int | None = None
    parameter_bytes: int = 0
    gradient_bytes: int = 0
    optimizer_bytes: int = 0
    # The part of `saved_bytes` that is copies of weights in another precision, as autocast makes.
    cast_bytes: int | None = None
    # Its class.
    kind: str = ""
    # The modules that it stands for, whose figures it sums.
    count: int = 1

    @property
    def bytes(self) -> int:
        return (self.saved_bytes or 0) + self.parameter_bytes + self.gradient_bytes + self.optimizer_bytes


def summed(name: str, modules: Sequence[ModuleProfile], kind: str = "", count: int = 1) -> ModuleProfile:
    """A figure that none of them has stays unknown."""
    known = {figure: [n for each in modules if (n := getattr(each, figure)) is not None] for figure in FIGURES}
    return ModuleProfile(name, kind=kind, count=count, **{figure: sum(ns) for figure, ns in known.items() if ns})


@dataclass
class Branch:
    own: ModuleProfile
    # With all that is beneath it.
    total: ModuleProfile
    children: list[Branch]

    def descend(self, depth: int = 0) -> Iterator[tuple[int, Branch]]:
        yield depth, self
        for child in self.children:
            yield from child.descend(depth + 1)


@dataclass
class _Node:
    own: ModuleProfile = ModuleProfile("")
    parameter_bytes: int = 0
    children: dict[str, _Node] = field(default_factory=dict)


def fold(modules: Iterable[ModuleProfile]) -> Branch:
    """Numbered siblings fold if they are of one class and have as many parameters."""
    root = _Node()
    for module in modules:
        node = root
        for part in () if module.name == ROOT else module.name.split(".", _DEEPEST):
            node = node.children.setdefault(part, _Node())
            node.parameter_bytes += module.parameter_bytes
        node.own = module
    return _merge("", [root])


def bounded(modules: Sequence[ModuleProfile]) -> tuple[ModuleProfile, ...]:
    """Too many are folded, and then the smallest are summed. The totals stay whole."""
    if len(modules) > MOST_MODULES:
        modules = [branch.own for _, branch in fold(modules).descend()]
    if len(modules) > MOST_MODULES:
        ranked = sorted(modules, key=lambda each: (each.name == OUTSIDE, each.bytes), reverse=True)
        rest, kept = ranked[MOST_MODULES - 1 :], set(map(id, ranked[: MOST_MODULES - 1]))
        modules = [each for each in modules if id(each) in kept]
        modules.append(summed(REST, rest, count=sum(each.count for each in rest)))
    return tuple(modules)


def pattern(names: Sequence[str]) -> str | None:
    """`h.*.mlp` for names that differ in numbers alone; None for others."""
    paths = [name.split(".") for name in names]
    if len(set(map(len, paths))) != 1:
        return None
    parts = []
    for column in zip(*paths, strict=True):
        stems = {part.rstrip("0123456789") for part in column}
        if len(stems) > 1:
            return None
        parts.append(column[0] if len(set(column)) == 1 else f"{stems.pop()}*")
    return ".".join(parts)


def _merge(name: str, nodes: list[_Node]) -> Branch:
    groups: dict[object, list[tuple[str, _Node]]] = {}
    for key, child in (item for node in nodes for item in node.children.items()):
        groups.setdefault((child.own.kind, child.parameter_bytes) if _is_index(key) else key, []).append((key, child))
    keys = [list(dict.fromkeys(key for key, _ in group)) for group in groups.values()]
    numbered = sum(_is_index(own[0]) for own in keys)
    labels = [_label(own, alone=numbered == 1) for own in keys]
    # Blocks that fold can have unlike layers under one number.
    taken = Counter(labels)
    children: list[Branch] = []
    for label, group in zip(labels, groups.values(), strict=True):
        label += f"#{len(children)}" if taken[label] > 1 else ""
        children.append(_merge(f"{name}.{label}" if name else label, [child for _, child in group]))
    owns = [node.own for node in nodes]
    own = summed(name or ROOT, owns, owns[0].kind, sum(each.count for each in owns))
    total = summed(own.name, [own, *(child.total for child in children)], own.kind, own.count)
    return Branch(own, total, children)


def _is_index(key: str) -> bool:
    return key.isdecimal() and len(key) < 20


def _label(keys: list[str], alone: bool) -> str:
    if len(keys) == 1:
        return keys[0]
    if alone:
        return "*"
    if len(keys) > 2 and keys == list(map(str, range(int(keys[0]), int(keys[0]) + len(keys)))):
        return f"{{{keys[0]}-{keys[-1]}}}"
    more = len(keys) - _INDICES_SPELLED
    return "{" + ",".join(keys[:_INDICES_SPELLED] + [f"+{more}"] * (more > 0)) + "}"
