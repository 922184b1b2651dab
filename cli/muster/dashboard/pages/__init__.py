"""Every page, with those in the bar at the top in their order there."""

from muster.dashboard.page import Download, Page
from muster.dashboard.pages import compare, job, jobs, lab, logs, sweep, usage, waits

PAGES: list[type[Page]] = [
    lab.LabPage,
    lab.NodePage,
    jobs.JobsPage,
    compare.ComparePage,
    usage.UsagePage,
    sweep.SweepPage,
    job.OverviewPage,
    job.CancelPage,
    job.StacksPage,
    job.ProfilePage,
    waits.WaitsPage,
    logs.LogsPage,
]
DOWNLOADS: list[Download] = [job.HtmlReport(), job.JsonReport(), logs.WholeLog()]
