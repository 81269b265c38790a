"""Write the files that are made from this folder's sources: `python -m dashboards.build`."""

from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from dashboards import echo_suppression, operator_health

HERE = Path(__file__).parent


def generated_files() -> dict[Path, str]:
    encode = JSONEncoder(sort_keys=True, indent=2).encode
    return {
        HERE / "grafana/echo-suppression.json": encode(echo_suppression.DASHBOARD.build()) + "\n",
        HERE / "grafana/operator-health.json": encode(operator_health.DASHBOARD.build()) + "\n",
        # A chart can read no file outside its own folder.
        HERE.parent / "deploy/helm/itemfold/files/rules.yaml": (HERE / "prometheus/rules.yaml").read_text(),
    }


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text)
