"""A trainable tensor that its module does not register."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from gradwatch.records import Finding, Rule, Site
from gradwatch.wording import agree, names

RULE = Rule(
    "unregistered_parameter",
    family="desync",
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

STRIKES = 3
Form = Literal["converted", "container", "plain", "built"]

_WHY: dict[Form, tuple[str, str]] = {
    "converted": (
        "computed once from a trainable tensor that the module does not have",
        "convert first and wrap last, as in nn.Parameter(tensor.to(...)), so that the attribute is the Parameter",
    ),
    "container": (
        "kept in a plain container, which the module does not look into",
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


def check(paths: Sequence[str], form: Form, site: Site | None) -> Finding:
    why, fix = _WHY[form]
    return RULE.finding(
        "critical",
        paths[0],
        f"{names(paths)} never {agree(paths, 'trains: it is', 'train: each is')} {why}",
        fix=fix,
        site=site,
    )
