"""A Beam file system, `mock://`, that is an object store in memory: no folders, no local paths."""

import io

from apache_beam.io.filesystem import FileMetadata, FileSystem
from apache_beam.io.filesystemio import Downloader, DownloaderStream, Uploader, UploaderStream

OBJECTS = {}


class _Download(Downloader):
    def __init__(self, path):
        self._content = OBJECTS[path]

    @property
    def size(self):
        return len(self._content)

    def get_range(self, start, end):
        return self._content[start:end]


class _Upload(Uploader):
    def __init__(self, path):
        self._path, self._content = path, b""

    def put(self, data):
        self._content += bytes(data)

    def finish(self):
        OBJECTS[self._path] = self._content


class MockFileSystem(FileSystem):
    """Its streams are those of Beam's file systems for Google Cloud Storage and S3."""

    join = split = mkdirs = copy = rename = size = last_updated = checksum = None

    @classmethod
    def scheme(cls):
        return "mock"

    def has_dirs(self):
        return False

    def _list(self, prefix):
        return [self.metadata(path) for path in list(OBJECTS) if path.startswith(prefix)]

    def metadata(self, path):
        return FileMetadata(path, len(OBJECTS[path]))

    def exists(self, path):
        return path in OBJECTS

    def create(self, path, mime_type=None, compression_type=None):
        return io.BufferedWriter(UploaderStream(_Upload(path)))

    def open(self, path, mime_type=None, compression_type=None):
        return io.BufferedReader(DownloaderStream(_Download(path)))

    def delete(self, paths):
        for path in paths:
            del OBJECTS[path]
