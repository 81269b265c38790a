"""The source of the Grafana dashboards. `python -m dashboards.build` writes their JSON."""
