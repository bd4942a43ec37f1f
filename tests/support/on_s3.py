"""Runs commands against SeaweedFS's S3 server on loopback, in the folder that it is given."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import boto3
import botocore.exceptions
import pytest

import pipelines
from support import files

OPTIONS = {"label": "outcome", "client_column": "clinic", "unseen_clients": 0}
os.environ |= {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:8333",
    "AWS_MAX_ATTEMPTS": "1",
    "NO_PROXY": "127.0.0.1",
}


def create_bucket(s3):
    for _ in range(600):
        with contextlib.suppress(botocore.exceptions.BotoCoreError, s3.exceptions.ClientError):
            return s3.create_bucket(Bucket="bucket")
        time.sleep(0.2)
    raise TimeoutError("SeaweedFS did not start")


def check(s3, folder):
    def keys():
        return {item["Key"] for item in s3.list_objects_v2(Bucket="bucket")["Contents"]}

    header, *rows = files.clinic_rows(240)
    few = [row for row in rows if row[0] in (rows[0][0], rows[1][0])]
    table = files.write_csv(folder / "in.csv", [header, *few])
    content = {"mine/": b"", "mine/in.csv": table.read_bytes(), "new/": b""}
    for key, body in content.items():
        s3.put_object(Bucket="bucket", Key=key, Body=body)
    before, source = keys(), "s3://bucket/mine/in.csv"

    with pytest.raises(pipelines.InputError, match="is not a fedweave dataset"):
        pipelines.inspect("s3://bucket/mine")
    with pytest.raises(pipelines.InputError, match="holds files already"):
        pipelines.partition(source, "s3://bucket/mine", **OPTIONS)
    with pytest.raises(pipelines.InputError, match="leaves none to train"):
        pipelines.partition(source, "s3://bucket/new", **OPTIONS | {"unseen_clients": 2})
    assert {key for key in keys() - before if not key.endswith("/")} == set()
    assert keys() >= before

    local = pipelines.partition(table, folder / "local", **OPTIONS)
    pipelines.partition("s3://bucket/mine", "s3://bucket/new", **OPTIONS)
    written = {key for key in keys() - before if not key.endswith("/")}
    assert written == {f"new/{name}" for name in files.snapshot(local)}
    stored = pipelines.inspect("s3://bucket/new")
    assert stored["fingerprint"] == pipelines.inspect(local)["fingerprint"]

    os.environ["AWS_SECRET_ACCESS_KEY"] = "wrong"
    with pytest.raises(OSError, match="s3://bucket/other"):
        pipelines.partition(source, "s3://bucket/other", **OPTIONS)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    flags = ["-s3", "-ip=127.0.0.1", f"-dir={folder}", "-master.volumeSizeLimitMB=16"]
    flags += ["-master.telemetry=false", "-master.peers=none", "-volume.max=50"]
    with subprocess.Popen(["weed", "server", *flags], stderr=subprocess.DEVNULL) as server:
        try:
            s3 = boto3.client("s3")
            create_bucket(s3)
            check(s3, folder)
        finally:
            server.kill()
