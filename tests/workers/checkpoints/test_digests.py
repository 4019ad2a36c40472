"""A large file is read for its digest once, and again whenever it may have changed."""

import hashlib
import os

from tokenspool.workers.checkpoints import digests


def test_a_digest_is_remembered_until_the_file_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(digests, "MIN_REMEMBERED_BYTES", 1)
    reads, read = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *own: reads.append(1) or read(*own))
    (file := tmp_path / "weights").write_bytes(b"old")
    for settled_seconds, count in (3600, 1), (-1, 2), (-1, 2):
        monkeypatch.setattr(digests, "SETTLED_SECONDS", settled_seconds)
        assert (digests.sha256(file), len(reads)) == (hashlib.sha256(b"old").hexdigest(), count)

    (other := tmp_path / "other").write_bytes(b"new")
    os.utime(other, ns=(0, file.stat().st_mtime_ns))
    assert digests.sha256(other.replace(file)) == hashlib.sha256(b"new").hexdigest()
