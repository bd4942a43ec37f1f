import gzip
import struct
import sys
import zipfile
import zlib

import numpy as np
import pytest

from pipelines.data.readers import tfrecord
from support import files, processes

TERABYTE = struct.pack("<Q", 2**40)
TEXTS = {
    "large.tfrecord": TERABYTE + tfrecord._checksum(TERABYTE),
    "in.csv": "code,a,y\n" + "".join(f"p{at},{at % 3},{at % 2}\n" for at in range(30)),
    "short.csv": "a,y\n1,0\n2\n",
    "list.json": '[\n{"a": 1,\n"y": 0}]',
    "cut.csv.gz": gzip.compress(b"a,y\n1,0\n" * 99)[:-9],
    "old.xls": b"\xd0\xcf\x11\xe0 and so on",
    "cut.xlsx": b"PK\x03\x04 and so on",
    "twice.csv": "code,client\np1,a\np1,b\n",
    "stranger.csv": "code,client\np1,a\nq7,b\n",
    "wide.csv": "row,code,client\n1,p1,a\n",
    "other/notes.txt": "!",
    "mixed/1.csv": "a,b,y\n1,2,0\n",
    "mixed/2.csv": "a,y\n1,0\n",
    "photos/cat/1.png": "!",
    "loose/1.png": "!",
}
BAD = {
    "large.tfrecord": "The limit is 67,108,864",
    "short.csv": "short.csv, line 3: the row has 1 cells",
    "list.json": "one object a line",
    "cut.csv.gz": "not a whole gzip file",
    "old.xls": "Save it as .xlsx",
    "cut.xlsx": "not a whole Excel workbook",
    "*.tsv": "No file is matched",
    "other": "no table with a known suffix",
    "mixed": "2.csv: 'b'",
    "photos": "1.png: the image is missing or damaged",
    "photos --client_column client": "no client folders",
    "loose": "no class folders",
    "nowhere://bucket/in.csv": "Beam can't reach",
    "in.csv --client_map twice.csv": "'p1' to both 'a' and 'b'",
    "in.csv --client_map stranger.csv": "'q7', which is not an example",
    "in.csv --client_map wide.csv": "needs two columns",
    "in.csv --client_map twice.csv --scheme iid": "don't go together",
    "in.csv --unseen_ids a": "Pass --client_column",
    "in.csv --time_column code": "line 2: the row's time is neither",
    "in.csv --numeric code": "line 2: 'p0' is not a finite number",
    "in.csv --numeric a --dates a": "two types",
    "in.csv --image_size 8": "resizes encoded images",
    "in.csv --image_size 9999x9999": "within the limit",
    "in.csv --scheme shards:50": "more shards",
}


@pytest.mark.parametrize("line", BAD)
def test_bad_data_gets_one_message_and_changes_nothing(line, tmp_path, refused):
    for name, content in TEXTS.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    assert BAD[line] in refused(f"partition --out new {line}")


def test_a_picture_overwrites_nothing(clinics, tmp_path, refused):
    (tmp_path / "mine.png").write_text("!")
    assert "mine.png exists" in refused(f"inspect {clinics} --picture mine.png")
    assert "Choose from: .png" in refused(f"inspect {clinics} --picture new.txt")


UNDER_A_CAP = """
import resource, sys
import pipelines, pipelines.data.job.stage
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
for path in sys.argv[1:]:
    try:
        pipelines.partition(path, "out")
    except pipelines.InputError as error:
        print(error)
"""


def test_input_past_a_limit_is_refused_within_a_gigabyte(tmp_path):
    (tmp_path / "columns.csv").write_text(("a," * 10**6 + "y\n") * 3)
    (tmp_path / "cell.csv").write_text(f"a,y\n{'x' * 200_000},1\n")
    (tmp_path / "cell.jsonl").write_text(f'{{"a": "{"x" * 200_000}", "y": 1}}')
    (tmp_path / "classes.csv").write_text(
        "a,y\n" + "".join(f"1,{at % 2001}\n" for at in range(9000))
    )
    (tmp_path / "bomb.csv.gz").write_bytes(gzip.compress(b"a,y\n" * 2**22) * 256)  # 4 GB
    for name in ("bomb.xlsx", "bomb.npz"):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr("x.npy", "!")
            archive.filelist[0].file_size = 2**31  # as its directory claims
    image = files.write_image(tmp_path / "pixels" / "a" / "1.png", np.zeros((1, 1), np.uint8))
    png = bytearray(image.read_bytes())
    png[16:24] = struct.pack(">II", 12_000, 12_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    image.write_bytes(png)

    paths = sorted(tmp_path.iterdir())
    done = processes.run(sys.executable, "-c", UNDER_A_CAP, *paths, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    for path, message in zip(paths, done.stdout.splitlines(), strict=True):
        assert str(path) in message and "limit" in message.replace(str(path), "")
