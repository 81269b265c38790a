"""What both dashboards are made of: their variables, two kinds of panel, and a few query shapes."""

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.models.common import (
    BigValueColorMode,
    DataSourceRef,
    SortOrder,
    StackingMode,
    TooltipDisplayMode,
)
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DashboardLinkType,
    VariableOption,
    VariableRefresh,
)

DATASOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")


def series(metric: str, *matchers: str) -> str:
    return metric + "{" + ", ".join(['job=~"$job"', 'instance=~"$instance"', *matchers]) + "}"


def total(expression: str, by: str = "") -> str:
    return f"sum by ({by}) ({expression})" if by else f"sum({expression})"


def per_second(counter: str, *matchers: str, by: str = "") -> str:
    return total(f"rate({series(counter, *matchers)}[$__rate_interval])", by)


def in_range(counter: str, *matchers: str) -> str:
    return total(f"increase({series(counter, *matchers)}[$__range])")


def quantiles(histogram: str) -> dict[str, str]:
    buckets = per_second(f"{histogram}_bucket", by="le")
    return {f"p{percent}": f"histogram_quantile({percent / 100}, {buckets})" for percent in (50, 95, 99)}


def number(title: str, description: str, unit: str, expression: str) -> stat.Panel:
    """One figure, a sixth of a row wide."""
    panel = stat.Panel().title(title).description(description).unit(unit).datasource(DATASOURCE).span(4).height(4)
    return (
        panel.color_mode(BigValueColorMode.NONE)
        .decimals(0)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .with_target(prometheus.Dataquery().ref_id("A").expr(expression).instant())
    )


def graph(title: str, description: str, unit: str, lines: dict[str, str], stacked: bool = False) -> timeseries.Panel:
    """A third of a row. `lines` maps each legend to its query."""
    panel = timeseries.Panel().title(title).description(description).unit(unit).datasource(DATASOURCE)
    panel.span(8).height(8).min(0).legend(common.VizLegendOptions().show_legend(True))
    panel.tooltip(common.VizTooltipOptions().mode(TooltipDisplayMode.MULTI).sort(SortOrder.DESCENDING))
    if stacked:
        panel.fill_opacity(30).stacking(common.StackingConfig().mode(StackingMode.NORMAL))
    for index, (legend, expression) in enumerate(lines.items()):
        panel.with_target(prometheus.Dataquery().ref_id(chr(ord("A") + index)).expr(expression).legend_format(legend))
    return panel


def _label_variable(name: str, among: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(name)
        .label(name.capitalize())
        .datasource(DATASOURCE)
        .query(f"label_values({among}, {name})")
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        .multi(True)
        .include_all(True)
        .current(VariableOption(selected=True, text="All", value="$__all"))
    )


def board(
    uid: str, title: str, description: str, rows: dict[str, list[stat.Panel | timeseries.Panel]]
) -> dashboard.Dashboard:
    others = dashboard.DashboardLink("itemfold").type(DashboardLinkType.DASHBOARDS).tags(["itemfold"])
    result = (
        dashboard.Dashboard(title)
        .uid(uid)
        .description(description)
        .tags(["itemfold"])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .link(others.include_vars(True).keep_time(True))
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(_label_variable("job", "itemfold_build_info"))
        .with_variable(_label_variable("instance", 'itemfold_build_info{job=~"$job"}'))
    )
    for row, (heading, panels) in enumerate(rows.items(), start=1):
        result.with_row(dashboard.Row(heading).id(row * 100))
        for place, panel in enumerate(panels, start=1):
            result.with_panel(panel.id(row * 100 + place))
    return result
