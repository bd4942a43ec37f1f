import numpy as np
import pytest

import pipelines
from pipelines.data.dataset import Dataset
from support import files, task_inputs


def everything(dataset):
    parts = [
        dataset.read(*range(len(dataset.clients)), share=s) for s in ("main", "validation", "test")
    ]
    inputs = np.concatenate([next(iter(part.inputs.values())) for part in parts])
    return inputs, np.concatenate([part.labels for part in parts])


def test_channels_are_scaled_by_the_training_rows_alone(tmp_path):
    arrays = task_inputs.signals()
    options = {"client_column": "client", "server_share": 0}
    dataset = Dataset(pipelines.partition(arrays, tmp_path / "data", **options))
    (x,) = dataset.read(*dataset.numbers("anchor", "train")).inputs.values()
    assert x.shape[1:] == (12, 2)
    np.testing.assert_allclose(dataset.features[0]["mean"], x.mean((0, 1), float), 1e-4)
    np.testing.assert_allclose(dataset.features[0]["scale"], x.std((0, 1), float), 1e-4)


def write_folder(root, arrays):
    for row, (x, y, client) in enumerate(zip(*arrays.values(), strict=True)):
        files.write_image(root / client / "images" / f"{row}.png", x[..., 0])
        files.write_image(root / client / "Masks" / f"{row}_mask.png", y * 255)
    return root


def test_a_folder_of_images_and_masks_gives_the_arrays_pairs(tmp_path):
    arrays = task_inputs.masks(rows=40)
    folder = write_folder(tmp_path / "scans", arrays)
    dataset = Dataset(pipelines.partition(folder, tmp_path / "data", server_share=0))
    assert (dataset.task.kind, dataset.classes, len(dataset.clients)) == (
        "segmentation",
        ["0", "255"],
        4,
    )
    pairs = {
        (x.tobytes(), y.astype(np.uint8).tobytes())
        for x, y in zip(*everything(dataset), strict=True)
    }
    assert pairs == {
        (x.tobytes(), y.tobytes()) for x, y in zip(arrays["x"], arrays["y"], strict=True)
    }


def test_a_mask_of_another_size_is_refused(refused, tmp_path):
    arrays = task_inputs.masks(rows=12)
    write_folder(tmp_path / "scans", arrays)
    files.write_image(tmp_path / "scans/0-1/Masks/1_mask.png", np.zeros((5, 5), np.uint8))
    assert "1_mask.png is 5×5, and the image 6×5" in refused("partition scans --out data")
    files.write_rows(tmp_path / "in", arrays | {"y": arrays["y"][:, 1:]})
    assert "numbers of shape (12, 6, 5)" in refused("partition in.npz --out data")


@pytest.mark.parametrize(
    ("cells", "label", "message"),
    [
        ([-1, 1], "days,died", "line 62: the time in 'days' is negative"),
        ([5, 2], "days,died", "line 62: 'died' must be 1 for an event, or 0"),
        ([5, 1], "died,days", "Pass --label days,died"),
        ([5, 1], "days", "needs two columns"),
    ],
)
def test_bad_survival_times_are_refused(cells, label, message, refused, tmp_path):
    files.write_csv(tmp_path / "in.csv", [*task_inputs.survival(rows=60), ["0-1", 0, 0, *cells]])
    assert message in refused(f"partition in.csv --out data --task survival --label {label}")


def test_a_channel_that_few_people_have_gets_no_statistics(tmp_path):
    arrays = task_inputs.signals()
    arrays["x"][4:, :, 1] = np.nan
    data = pipelines.partition(arrays, tmp_path / "data", client_column="client", server_share=0)
    (feature,) = Dataset(data).features
    assert (feature["mean"][1], feature["scale"][1]) == (0, 0) != (0, feature["scale"][0])
