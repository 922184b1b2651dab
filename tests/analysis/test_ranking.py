import csv
import math

from muster_analysis.report import code_changes, ranking
from muster_analysis.report.html import overlays
from muster_proto import job_pb2, snapshots
from muster_proto.job_pb2 import JobInfo
from muster_proto.snapshot_pb2 import Manifest


def member(job_id, loss=None, state=job_pb2.JOB_STATE_SUCCEEDED, **parameters):
    last = {"loss": loss}
    return ranking.member_of(JobInfo(id=job_id, state=state, last=last, parameters=parameters))


def test_a_crash_that_was_ahead_and_a_loss_that_is_no_number_do_not_win():
    crashed = member("crashed", 0.01, job_pb2.JOB_STATE_FAILED)
    members = [member("nan", math.nan), crashed, member("high", 2), member("zero", 0)]
    ranked = ranking.rank(members)
    assert [row[:2] for row in ranking.ranked_table(ranked)[1:]] == [
        *(["1", "zero"], ["2", "high"], ["", "crashed"], ["", "nan"])
    ]
    assert [m.id for m in ranking.rank(members, highest=True).members][:2] == ["high", "zero"]


def test_values_stay_text_in_a_spreadsheet_and_on_a_page():
    values = ["=1+1", "-2e-3", 'a,"b"', "<script>"]
    ranked = ranking.rank(member(str(n), n, x=value) for n, value in enumerate(values))
    rows = list(csv.DictReader(ranking.ranking_csv(ranked).splitlines()))
    assert [row["x"] for row in rows] == ["'=1+1", *values[1:]]
    page = overlays.ranking_page("<script>", ranked, [])
    assert "<script>" not in page and page.count("&lt;script&gt;") == 3


def test_two_checkouts_compare_by_their_paths_within_the_project():
    contents = {snapshots.digest(block): block for block in (b"lr = 1\n", b"lr = 2\n", b"\0")}
    one, two, binary = contents

    def manifest(root, **files):
        listed = [{"path": root + b"/" + n.encode(), "blocks": [d]} for n, d in files.items()]
        return Manifest(roots=[root], files=listed)

    a, b = manifest(b"/a", same=one, x=one, old=binary), manifest(b"/b", same=one, x=two)
    changes = code_changes.changes(code_changes.differing(a, b), contents)
    assert [(c.path, c.change, c.diff[1:]) for c in changes] == [
        ("old", "removed", []),
        ("x", "changed", ["-lr = 1", "+lr = 2"]),
    ]
