import pytest
from PIL import Image

from pipelines.cli.main import main
from pipelines.reports.dataset import label_skew


def test_label_skew_is_the_mean_distance_from_the_pooled_mix():
    def skew(*counts):
        return label_skew([{"label_counts": row, "examples": sum(row)} for row in counts])

    assert skew([1, 3], [10, 30]) == 0
    assert skew([5, 0, 0, 0], [0, 5, 0, 0], [0, 0, 5, 0], [0, 0, 0, 5]) == pytest.approx(0.75)


def test_inspect_maps_clients_against_labels_as_text_and_as_a_picture(digits, tmp_path, capsys):
    assert main(["inspect", str(digits), "--picture", str(tmp_path / "labels.png")]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    labels = [len(row) - 1 for row in rows if row and row[0].startswith("client-")]
    assert (len(labels), labels[0], labels[-1]) == (12, 10, 4)  # an anchor has all ten
    assert Image.open(tmp_path / "labels.png").format == "PNG"
