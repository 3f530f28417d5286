"""Host memory other than tensors piles up."""

from __future__ import annotations

from gradwatch.records import Finding, Rule
from gradwatch.tracking.growth import Pile
from gradwatch.wording import count, size

RULE = Rule(
    "host_leak",
    family="leak",
    summary="Arrays, objects or loader workers take ever more host memory",
    meaning=(
        "A container gains arrays, strings or other objects step after step, or the DataLoader workers keep growing. "
        "It is info below 100 MiB, or under a known cap that fits in memory."
    ),
    harm="The kernel, Slurm or Kubernetes kills the job at its limit, with no Python error.",
    before="figure = plt.figure()\nfigure.savefig(path)",
    after="figure = plt.figure()\nfigure.savefig(path)\nplt.close(figure)",
    false_alarms="A buffer or cache that is still filling. The finding resolves when the growth stops.",
)


def check(pile: Pile) -> Finding:
    holding = pile.holding
    items = f" in {count(pile.items, 'item')}" if pile.items else ""
    return RULE.finding(
        pile.severity,
        holding.path,
        f"`{holding.path}` holds {size(holding.bytes)} of host memory{items} and keeps growing",
        fix=(
            "give the cache a maxsize, or remove it"
            if pile.is_cache
            else "close or remove each item once it is used, or give the container a limit"
        ),
        site=holding.site,
        notes=pile.notes(),
    )
