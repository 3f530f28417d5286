"""Two optimizers step a parameter on one gradient."""

from __future__ import annotations

from collections.abc import Sequence

from gradwatch.records import Finding, Rule, Site
from gradwatch.wording import agree, names

RULE = Rule(
    "shared_parameter",
    family="desync",
    summary="Two optimizers step a parameter on one gradient",
    meaning="The parameter is in two optimizers, and both step between one backward and the next.",
    harm="It moves twice, so its real learning rate is not the one that you set.",
    before="encoder_opt = Adam(model.encoder.parameters())\nhead_opt = Adam(model.parameters())",
    after="encoder_opt = Adam(model.encoder.parameters())\nhead_opt = Adam(model.head.parameters())",
    false_alarms=(
        "Two update rules chained on purpose. Sharing is not reported when each optimizer has its own backward."
    ),
)


def check(parameters: Sequence[str], first: str, second: str, first_site: Site | None, site: Site | None) -> Finding:
    return RULE.finding(
        "warning",
        parameters[0],
        f"{names(parameters)} {agree(parameters, 'is', 'are')} stepped by both {first} and {second} on one gradient",
        fix=f"leave {agree(parameters, 'it', 'them')} out of one of the two optimizers",
        site=site,
        notes=[f"{first} stepped at {first_site}"] if first_site else [],
    )
