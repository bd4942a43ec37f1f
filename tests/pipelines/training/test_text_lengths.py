import pytest

from pipelines.training.config import RunConfig
from pipelines.training.text_lengths import cut_note
from support.partitioning import partition, write_columns


@pytest.mark.parametrize(
    ("words", "asked", "length", "note"),
    [
        (100, None, 128, ""),
        (200, None, 256, "Up to 256 tokens of each text are read."),
        (600, None, 512, "About 25 (25.0%) of the texts are cut at 512 tokens."),
        (200, 128, 128, "About 25 (25.0%) of the texts are cut at 128 tokens."),
    ],
)
def test_the_length_fits_the_texts_and_those_that_are_cut_are_counted(
    words, asked, length, note, tmp_path
):
    texts = [
        " ".join(f"w{row * n}" for n in range(5 if row % 4 else words)) + f" {row}"
        for row in range(100)
    ]
    file = write_columns(
        tmp_path / "in.csv", {"note": texts, "y": [row % 3 % 2 for row in range(100)]}
    )
    dataset = partition(file, text="note", clients=2)
    options = RunConfig.of(dataset, {"method": "fedavg", "max_tokens": asked}).train
    assert options.max_tokens == length and cut_note(dataset, options).startswith(note)
