from benchmarks.genz import __main__ as genz
from benchmarks.measured.rows import Modelled, read_rows


def test_the_page_scores_both_tools_on_the_rows_that_both_timed(monkeypatch):
    stored = genz.read_times()
    rows = [row for row in read_rows() if row.name in stored and row.target == "dgx-a100"][:5]
    rows = [row.model_copy(update={"seconds": stored[row.name].at(0.5)}) for row in rows]
    ours = {row.name: Modelled(seconds=1.1 * row.seconds, cpu_seconds=7) for row in rows[1:]}
    monkeypatch.setattr(genz, "read_results", lambda: ours | {rows[0].name: Modelled(refusal="no", cpu_seconds=1)})
    page = genz.results(rows)
    assert "| All | 4 | 10% (+10% to +10%) |" in page and "| 0% (+0% to +0%) | 7 |" in page
    assert "efficiency is 0.5 on `dgx-a100`" in page and "Of 5 rows, dojoc timed 4 and refused 1" in page
