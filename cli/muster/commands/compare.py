from pathlib import Path

import click

from muster.commands.report import find_report, is_file
from muster.console.output import say, show, show_json, show_table, view
from muster.errors import BadInput
from muster.runs import lookup
from muster.runs.contenders import Contenders
from muster.runs.report_file import check_destination, json_text
from muster_analysis.report import code_changes, comparing, ranking
from muster_analysis.report.terminal.comparison import comparison_json, comparison_lines
from muster_analysis.report.terminal.job import headline
from muster_proto import specs
from muster_proto.job_pb2 import Report
from muster_proto.util.files import replace_whole


@click.command()
@click.argument(
    "names", metavar="JOB...", nargs=-1, required=True, shell_complete=lookup.complete_job
)
@click.option("--metric", metavar="NAME", help="Rank by this printed number, and not by the loss.")
@click.option("--highest", is_flag=True, help="The highest value is the best.")
@click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
@click.option("--csv", "as_csv", is_flag=True, help="Print the ranking as CSV.")
@click.option(
    "-o",
    "--output",
    type=Path,
    metavar="FILE",
    help="Write the ranking as .csv, .json, or .html with the curves.",
)
def compare(
    names: tuple[str, ...],
    metric: str | None,
    highest: bool,
    as_json: bool,
    as_csv: bool,
    output: Path | None,
) -> None:
    """Show how the second of two runs differs from the first, or rank a sweep or more jobs.

    Each is a job, a sweep or a saved JSON report. `last` means the newest. With an option for
    rankings, two runs are ranked too.
    """
    if as_json and as_csv:
        raise BadInput("--json and --csv cannot be used together")
    if output:
        check_destination(output, (".csv", ".json", ".html"))
    reports = [find_report(name) for name in names]
    if not any(report.HasField("sweep") for report in reports):
        if len(reports) == 1:
            raise BadInput(f"{names[0]} is one job; name another, or a sweep")
        if len(reports) == 2 and not (metric or highest or as_csv or output):
            _compare_two(names, *reports, as_json=as_json)
            return
    contenders = Contenders()
    for name, report in zip(names, reports, strict=True):
        contenders.add(report, saved=is_file(name))
    ranked = contenders.rank(metric or ranking.LOSS, highest=highest)
    _check_metric(ranked, asked=bool(metric))
    title = headline(reports[0], view()) if len(reports) == 1 else f"{len(ranked.members)} jobs"
    if output:
        _write(output, title, ranked, contenders)
    if as_json:
        show_json(ranking.ranking_json(ranked))
    elif as_csv:
        click.echo(ranking.ranking_csv(ranked), nl=False)
    elif not output:
        show([f"{title}; {ranked.order}", ""])
        headings, *rows = ranking.ranked_table(ranked)
        show_table(headings, rows)


def _compare_two(names: tuple[str, ...], a: Report, b: Report, *, as_json: bool) -> None:
    comparison, code = comparing.compare(a, b), None
    both = {a.provenance.snapshot, b.provenance.snapshot}
    if len(both) == 2 and all(both) and not any(map(is_file, names)):
        try:
            code = _code_changes(a.job.id, b.job.id)
        except BadInput as gone:
            comparison.caveats.append(f"The code is not compared: {gone.message}.")
    elif len(both) == 1 and all(both):
        code = []
    if as_json:
        show_json(comparison_json(comparison, code))
    else:
        show(comparison_lines(comparison, view(), code))


def _code_changes(a: str, b: str) -> list[code_changes.FileChange]:
    client = lookup.find(a).client()
    files = code_changes.differing(client.snapshot(a)[0], client.snapshot(b)[0])
    wanted = code_changes.blocks_to_show(files)
    return code_changes.changes(
        files, client.snapshot(a, wanted)[1] | client.snapshot(b, wanted)[1]
    )


def _check_metric(ranked: ranking.Ranking, *, asked: bool) -> None:
    known = {name for member in ranked.members for name in member.metrics}
    if ranked.metric in known:
        return
    others = f"they have {', '.join(sorted(known))}" if known else "print it as NAME=VALUE"
    words = f"none of the jobs has a value of {ranked.metric}"
    if asked and all(member.state in specs.EXIT_CODES for member in ranked.members):
        raise BadInput(f"{words}; {others}")
    say(f"{words}, so they are not ranked; --metric names another number ({others})")


def _write(path: Path, title: str, ranked: ranking.Ranking, contenders: Contenders) -> None:
    if path.suffix.lower() == ".html":
        from muster_analysis.report.html import curves, overlays

        best = contenders.reports(ranked.best(curves.MOST_LINES))
        content = overlays.ranking_page(title, ranked, best)
    elif path.suffix.lower() == ".csv":
        content = ranking.ranking_csv(ranked)
    else:
        content = json_text(ranking.ranking_json(ranked))
    try:
        replace_whole(path.resolve(), content)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from error
