"""`muster compare` on saved reports and on real runs."""

import pytest

from made_reports import report
from muster.runs.report_file import write_report


def test_the_command_takes_files_and_refuses_a_bad_one(muster):
    hostile = report(2)
    hostile.job.command = "train.py \x1b]0;title\x07\x1b[2J --two"
    write_report(report(1), muster.folder / "a.json")
    write_report(hostile, muster.folder / "b.json")

    result = muster("compare", "--json", "a.json", "b.json")
    assert (result.code, result.json["schema"], result.alarms) == (0, 1, ["batch-scaled"])
    assert (result.json["speed_up"], result.json["b"]["peers_s"]) == (2, 0)
    out = muster("compare", "a.json", "b.json").out
    assert "scaling efficiency 100%" in out and "--two" in out and "\x1b" not in out

    muster.write("b.json", (muster.folder / "b.json").read_text()[:900])
    cut = muster("compare", "--json", "a.json", "b.json")
    assert (cut.code, cut.out) == (2, "") and "b.json is cut short" in cut.err


def test_real_runs_learn_alike_only_while_the_global_batch_is_kept(muster):
    source = """
        join()
        torch.manual_seed(0)
        model, world = ddp(), dist.get_world_size()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        passes = int(os.environ["PASSES"])
        for place, batch in enumerate(torch.randn(256, 8, 4)[RANK::world], 1):
            (model(batch).square().mean() / passes).backward()
            if place % passes == 0:
                optimizer.step()
                optimizer.zero_grad()
        leave()
    """
    for ranks, passes in ((1, "2"), (2, "1"), (2, "2")):
        assert muster.job(source, ranks=ranks, env={"PASSES": passes}).code == 0

    kept = muster("compare", "--json", "r1", "r2")
    assert kept.alarms == [] and kept.json["speed_up"] > 0 and len(kept.json["loss"]) == 5
    assert all(s["a"] == pytest.approx(s["b"], rel=0.01) for s in kept.json["loss"])
    doubled = muster("compare", "--json", "r1", "last")
    assert "32 against A's 16" in doubled.finding("batch-scaled")["summary"]
    assert all(s["a"] < s["b"] for s in doubled.json["loss"])
