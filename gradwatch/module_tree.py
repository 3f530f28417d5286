"""A profile's modules as a tree, in which repeated blocks are folded into one: `h.*.mlp`, 12 times."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

ROOT = "(model)"
OUTSIDE = "(outside)"
REST = "(other modules)"
MOST_MODULES = 1000
FIGURES = ("nodes", "saved_bytes", "parameter_bytes", "gradient_bytes", "optimizer_bytes", "cast_bytes")
_INDICES_SPELLED = 4
# A block is not folded with its siblings if it saves so many times as much as most do, and this share of all.
_HEAVY_FACTOR = 3
_HEAVY_SHARE = 0.05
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
    """Returns the sum of these modules' figures. A figure that none of them has stays unknown."""
    sums = {}
    for figure in FIGURES:
        known = [getattr(module, figure) for module in modules if getattr(module, figure) is not None]
        if known:
            sums[figure] = sum(known)
    return ModuleProfile(name, kind=kind, count=count, **sums)


@dataclass
class Branch:
    own: ModuleProfile
    # Its own figures and those of all that is beneath it.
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
    saved_bytes: int = 0
    children: dict[str, _Node] = field(default_factory=dict)


def fold(modules: Iterable[ModuleProfile]) -> Branch:
    """Returns the modules as a tree. Numbered siblings fold if they are of one class and have as many parameters."""
    root = _Node()
    for module in modules:
        node = root
        if module.name != ROOT:
            for part in module.name.split(".", _DEEPEST):
                node = node.children.setdefault(part, _Node())
                node.parameter_bytes += module.parameter_bytes
                node.saved_bytes += module.saved_bytes or 0
        node.own = module
    return _merge("", [root])


def bounded(modules: Sequence[ModuleProfile]) -> tuple[ModuleProfile, ...]:
    """Returns at most `MOST_MODULES` with the same totals. Too many are folded, and then the smallest are summed."""
    if len(modules) > MOST_MODULES:
        modules = [branch.own for _, branch in fold(modules).descend()]
    if len(modules) > MOST_MODULES:
        ranked = sorted(modules, key=lambda module: (module.name == OUTSIDE, module.bytes), reverse=True)
        kept_ids = set(map(id, ranked[: MOST_MODULES - 1]))
        rest = ranked[MOST_MODULES - 1 :]
        modules = [module for module in modules if id(module) in kept_ids]
        modules.append(summed(REST, rest, count=sum(module.count for module in rest)))
    return tuple(modules)


def pattern(names: Sequence[str]) -> str | None:
    """Returns `h.*.mlp` for names that differ in numbers alone, and None for others."""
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
    """Returns one branch that stands for all these nodes, with their children folded in turn."""
    groups = _alike_children(nodes)
    keys_by_group = [list(dict.fromkeys(key for key, _ in group)) for group in groups]
    numbered_groups = sum(_is_index(keys[0]) for keys in keys_by_group)
    labels = [_label(keys, is_only_numbered_group=numbered_groups == 1) for keys in keys_by_group]
    label_counts = Counter(labels)
    children: list[Branch] = []
    for label, group in zip(labels, groups, strict=True):
        # Blocks that fold can have unlike layers under one number.
        if label_counts[label] > 1:
            label += f"#{len(children)}"
        children.append(_merge(f"{name}.{label}" if name else label, [child for _, child in group]))
    modules = [node.own for node in nodes]
    own = summed(name or ROOT, modules, modules[0].kind, sum(module.count for module in modules))
    total = summed(own.name, [own, *(child.total for child in children)], own.kind, own.count)
    return Branch(own, total, children)


def _alike_children(nodes: list[_Node]) -> list[list[tuple[str, _Node]]]:
    """Groups the nodes' children, each with its key: named ones by name, and numbered ones by class and size."""
    groups: dict[object, list[tuple[str, _Node]]] = {}
    for node in nodes:
        for key, child in node.children.items():
            likeness = (child.own.kind, child.parameter_bytes) if _is_index(key) else key
            groups.setdefault(likeness, []).append((key, child))
    return [part for likeness, group in groups.items() for part in _by_weight(group, isinstance(likeness, tuple))]


def _by_weight(group: list[tuple[str, _Node]], is_numbered: bool) -> list[list[tuple[str, _Node]]]:
    """Sets apart the few siblings that save several times as much as is usual among them."""
    usual = statistics.median_low(child.saved_bytes for _, child in group)
    total = sum(child.saved_bytes for _, child in group)
    least = max(_HEAVY_FACTOR * usual, _HEAVY_SHARE * total)
    heavy = dict.fromkeys(key for key, child in group if is_numbered and usual and child.saved_bytes > least)
    parts = [[item for item in group if item[0] == key] for key in heavy]
    return list(filter(None, [[item for item in group if item[0] not in heavy], *parts]))


def _is_index(key: str) -> bool:
    return key.isdecimal() and len(key) < 20


def _label(keys: list[str], is_only_numbered_group: bool) -> str:
    """Returns the part of a name that stands for these keys: `3`, `*`, `{0-5}` or `{0,2,4,6,+2}`."""
    if len(keys) == 1:
        return keys[0]
    if is_only_numbered_group:
        return "*"
    first = int(keys[0])
    if len(keys) > 2 and keys == [str(index) for index in range(first, first + len(keys))]:
        return f"{{{keys[0]}-{keys[-1]}}}"
    spelled = keys[:_INDICES_SPELLED]
    if len(keys) > _INDICES_SPELLED:
        spelled.append(f"+{len(keys) - _INDICES_SPELLED}")
    return "{" + ",".join(spelled) + "}"
