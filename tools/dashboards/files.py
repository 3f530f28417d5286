"""The dashboards as files for Grafana, and as a ConfigMap."""

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from tools.dashboards.boards import fleet, pruning, run
from tools.dashboards.runbook import runbook


def render(notice: str) -> dict[str, str]:
    boards = {f"{board.__name__}.json": board().build() for board in (fleet, run, pruning, runbook)}
    files = {
        f"dashboards/{name}": JSONEncoder(sort_keys=True, indent=2).encode(board) + "\n"
        for name, board in boards.items()
    }
    # One line each, so that a change to a dashboard is reviewed once.
    data = "".join(
        f"  gradwatch-{name}: |\n    {JSONEncoder(sort_keys=True).encode(board)}\n" for name, board in boards.items()
    )
    files["deploy/kubernetes/dashboards.yaml"] = (
        notice
        + "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: gradwatch-dashboards\n"
        + f'  labels:\n    grafana_dashboard: "1"\ndata:\n{data}'
    )
    return files
