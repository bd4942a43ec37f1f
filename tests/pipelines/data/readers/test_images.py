import numpy as np
import pytest
from PIL import ExifTags, Image

import pipelines
from pipelines.data.dataset import SHARES, Dataset
from pipelines.data.readers import open_sources, pictures, tfrecord
from pipelines.data.readers.source import ARRAY, LABEL, Request, arrays_of
from pipelines.data.unlabelled import read_unlabelled
from support import files

GREY = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
COLOUR = np.stack([GREY] * 3, axis=-1)


def read(path, request=None):
    sources = open_sources(path, request or Request())
    blocks = [block for source in sources for block in source.good_blocks()]
    images = np.concatenate([arrays_of(b[ARRAY], sources[0].array_shape) for b in blocks])
    return images, [label for block in blocks for label in block[LABEL].to_pylist()], sources


def test_an_image_reads_the_same_however_it_was_saved(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # shown after a quarter turn clockwise
    saved = {
        "grey.png": (GREY, {}),
        "colour.BMP": (COLOUR, {}),
        "palette.gif": (GREY, {}),
        "opaque.png": (np.dstack([COLOUR, np.full_like(GREY, 255)]), {}),
        "ink on nothing.png": (np.dstack([0 * GREY, 255 - GREY]), {}),
        "sixteen.png": (GREY.astype(np.uint16) * 257, {}),
        "sixteen.TIF": (GREY.astype(np.uint16) * 257, {}),
        "turned.png": (np.rot90(GREY), {"exif": exif}),
        "turned.tiff": (np.rot90(GREY), {"exif": exif}),
    }
    for name, (pixels, settings) in saved.items():
        files.write_image(tmp_path / "cat" / name, pixels, **settings)
    for stray in ("cat/Thumbs.db", "cat/._grey.png", "notes.txt"):
        (tmp_path / stray).write_text("!")
    images, labels, (source,) = read(tmp_path)
    np.testing.assert_array_equal(images, [COLOUR] * len(saved))
    assert labels == ["cat"] * len(saved)
    assert "left out: 2" in source.notes[0]


def test_mixed_sizes_take_the_commonest_or_the_one_asked_for(tmp_path):
    for at, size in enumerate([(300, 150), (300, 150), (20, 20)]):
        files.write_image(tmp_path / "a" / f"{at}.jpg", np.full(size, 200, np.uint8))
    images, _, (source,) = read(tmp_path)
    assert (images.shape, images.min(), images.max()) == ((3, 128, 64, 1), 200, 200)
    assert "resized to 128×64" in source.notes[0]
    assert read(tmp_path / "*" / "*.jpg", Request(image_size=(8, 9, 3)))[0].shape == (3, 8, 9, 3)


def test_folders_give_the_split_the_clients_and_the_classes(tmp_path):
    for at in range(24):
        folder = (
            tmp_path / "in" / ("train" if at < 20 else "test") / f"site {at % 2}" / f"c{at % 3}"
        )
        files.write_image(folder / f"{at}.png", np.full((2, 2), at, np.uint8))
    (folder.parents[2] / "train" / "site 0" / "c0" / "=cut.png").write_bytes(b"\x89PNG")
    out = pipelines.partition(tmp_path / "in", tmp_path / "out", server_share=0, max_rejects=1)
    dataset = Dataset(out)
    assert ([c["id"] for c in dataset.clients], dataset.classes) == (
        ["site 0", "site 1"],
        ["c0", "c1", "c2"],
    )
    (test,) = dataset.pools["global_test"]["parts"]
    for part, expected in ((0, range(0, 20, 2)), (1, range(1, 20, 2)), (test, range(20, 24))):
        shares = [dataset.read(part, share=share) for share in SHARES]
        shades = np.concatenate([stored.inputs[ARRAY][:, 0, 0, 0] for stored in shares])
        assert sorted(shades) == list(expected)
        assert (np.concatenate([stored.labels for stored in shares]) == shades % 3).all()
    assert files.read_csv(out / "rejects.csv")[0]["file"].endswith("c0/=cut.png")


@pytest.mark.parametrize("suffix", [".parquet", ".tfrecord"])
def test_a_column_of_encoded_or_raw_images(suffix, tmp_path):
    for content, size in ((pictures.encode_png(COLOUR), ()), (COLOUR.tobytes(), (4, 6, 3))):
        path = files.write_table(
            tmp_path / f"in{suffix}", [["id", "png", "label"], [1, content, 5]]
        )
        images, labels, _ = read(path, Request(image_size=size))
        assert (images.tolist(), labels) == ([COLOUR.tolist()], ["5"])


def test_a_tfds_dataset_by_name_or_by_folder_with_a_feature_as_the_client(tmp_path, monkeypatch):
    library = tfrecord._library()  # with its look-ups switched off
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr(library.core.constants, "DATA_DIR", str(tmp_path / "tfds"))

    class WovenShades(library.core.GeneratorBasedBuilder):
        """Made here, so that preparing it downloads nothing."""

        VERSION = library.core.Version("1.0.0")

        def _info(self):
            features = {
                "image": library.features.Image(shape=(4, 6, 3)),
                "shade": library.features.ClassLabel(names=["light", "dark"]),
                "by": {"writer": library.features.Text()},
            }
            return library.core.DatasetInfo(
                builder=self,
                features=library.features.FeaturesDict(features),
                supervised_keys=("image", "shade"),
            )

        def _split_generators(self, _):
            return {"train": self._generate_examples(20), "test": self._generate_examples(4)}

        def _generate_examples(self, count):
            for at in range(count):
                yield (
                    at,
                    {"image": COLOUR + at % 2, "shade": at % 2, "by": {"writer": f"w{at % 3}"}},
                )

    dataset = Dataset(
        pipelines.partition("tfds:woven_shades", tmp_path / "out", client_column="by/writer")
    )
    assert (dataset.classes, [c["id"] for c in dataset.clients]) == (
        ["light", "dark"],
        ["w0", "w1", "w2"],
    )
    assert (dataset.manifest["examples"], dataset.pools["global_test"]["examples"]) == (24, 4)
    stored = dataset.read(0)
    np.testing.assert_array_equal(stored.inputs[ARRAY], COLOUR + stored.labels[:, None, None, None])
    for again in ("tfds:woven_shades", tmp_path / "tfds" / "woven_shades"):
        assert sorted(read(again)[1]) == ["dark"] * 12 + ["light"] * 12


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
def test_16_bit_files_keep_their_contrast_whatever_bits_they_use(bits, tmp_path):
    for name, pixels in (("bright", GREY), ("dim", GREY // 2)):
        files.write_image(tmp_path / "a" / f"{name}.png", pixels.astype(np.uint16) << bits - 8)
    np.testing.assert_array_equal(read(tmp_path)[0][..., 0], [GREY, GREY // 2])


def test_a_model_reads_new_images_with_the_bit_depth_of_its_training(tmp_path):
    for at in range(12):
        pixels = GREY.astype(np.uint16) << 2
        files.write_image(tmp_path / "in" / f"s{at % 2}" / f"c{at % 3}" / f"{at}.png", pixels)
    out = pipelines.partition(tmp_path / "in", tmp_path / "out", server_share=0, bit_depth=12)
    table, shape = read_unlabelled(tmp_path / "in" / "s0" / "c0", Dataset(out).manifest)
    np.testing.assert_array_equal(arrays_of(table[ARRAY], shape)[0, ..., 0], GREY >> 2)


def test_white_ink_on_nothing_is_put_on_black(tmp_path):
    files.write_image(tmp_path / "a" / "1.png", np.dstack([np.full_like(GREY, 255), GREY]))
    np.testing.assert_array_equal(read(tmp_path)[0][0, ..., 0], GREY)
