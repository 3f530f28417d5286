"""`python -m tools.dashboards` rewrites the generated files; with --check, it fails if one is out of date."""

import argparse
import sys
import textwrap
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from tools.dashboards.boards import fleet, pruning, run

ROOT = Path(__file__).resolve().parents[2]
NOTICE = "# Generated from {} by `python -m tools.dashboards`. Do not edit.\n"


def generated_files() -> dict[Path, str]:
    boards = {f"{board.__name__}.json": board().build() for board in (fleet, run, pruning)}
    files = {
        ROOT / "dashboards" / name: JSONEncoder(sort_keys=True, indent=2).encode(board) + "\n"
        for name, board in boards.items()
    }
    # One line each, so that a change to a dashboard is reviewed once.
    data = "".join(
        f"  gradwatch-{name}: |\n    {JSONEncoder(sort_keys=True).encode(board)}\n" for name, board in boards.items()
    )
    files[ROOT / "deploy/kubernetes/dashboards.yaml"] = (
        NOTICE.format("dashboards/")
        + "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: gradwatch-dashboards\n"
        + f'  labels:\n    grafana_dashboard: "1"\ndata:\n{data}'
    )
    rules = (ROOT / "deploy/prometheus/alerts.yml").read_text(encoding="utf-8")
    files[ROOT / "deploy/kubernetes/prometheusrule.yaml"] = (
        NOTICE.format("deploy/prometheus/alerts.yml")
        + "apiVersion: monitoring.coreos.com/v1\nkind: PrometheusRule\nmetadata:\n  name: gradwatch\nspec:\n"
        + textwrap.indent(rules, "  ")
    )
    return files


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    stale = {
        path: text
        for path, text in generated_files().items()
        if not path.exists() or path.read_text(encoding="utf-8") != text
    }
    for path, text in stale.items():
        if not check:
            path.write_text(text, encoding="utf-8")
        print(f"{path.relative_to(ROOT)}: {'out of date; run python -m tools.dashboards' if check else 'written'}")
    return 1 if check and stale else 0


if __name__ == "__main__":
    sys.exit(main())
