from pipelines.data.storage import write_csv
from support import files


def test_a_cell_that_a_spreadsheet_would_run_is_quoted_and_no_other(tmp_path):
    formulas = ["=1+1", " =1+1", "@SUM(A1)", "+A1+1", "-2+3", "\t=1"]
    plain = ["-1", "+0.5", "a=b", "007"]
    write_csv(tmp_path / "out.csv", ["cell"], ([cell] for cell in [*formulas, *plain]))
    found = [row["cell"] for row in files.read_csv(tmp_path / "out.csv")]
    assert found == [*(f"'{cell}" for cell in formulas), *plain]
