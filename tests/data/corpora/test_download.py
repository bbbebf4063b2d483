import hashlib
import io
import random
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from asr_recipe.data.corpora import aishell, librispeech, sources
from asr_recipe.data.corpora.config import CorpusConfig
from asr_recipe.data.corpora.download import Archive, download, unpack
from asr_recipe.errors import UserError

DATA = random.Random(0).randbytes(50_000)


def md5(data):
    return hashlib.md5(data).hexdigest()


def tar_of(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(data, bytes):
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
            else:
                member.type, member.linkname = tarfile.SYMTYPE, str(data)
                archive.addfile(member)
    return buffer.getvalue()


class Mirror(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.ranges.append(self.headers["Range"])
        if self.path not in server.files:
            return self.send_error(404)
        data = server.files[self.path]
        start = int(self.headers["Range"][6:-1]) if self.headers["Range"] and server.honours_range else 0
        if start >= len(data):
            return self.send_error(416)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(data) - start))
        self.end_headers()
        return self.wfile.write(data[start:][: server.hangs_up_after])

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.files, server.ranges, server.honours_range, server.hangs_up_after = {"/a": DATA}, [], True, None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("honours_range", [True, False])
@pytest.mark.parametrize("have", [0, 1234, len(DATA)])
def test_a_download_continues(mirror, tmp_path, honours_range, have):
    mirror.honours_range = honours_range
    (tmp_path / "a").write_bytes(DATA[:have])
    download(f"{mirror.url}/a", tmp_path / "a", md5(DATA))
    assert (tmp_path / "a").read_bytes() == DATA
    assert mirror.ranges == [f"bytes={have}-" if have else None]


def test_dropped_connections_are_retried_while_they_get_further(mirror, tmp_path):
    mirror.hangs_up_after = 10_000
    download(f"{mirror.url}/a", tmp_path / "a", md5(DATA))
    assert (tmp_path / "a").read_bytes() == DATA and len(mirror.ranges) == 5
    mirror.honours_range = False
    with pytest.raises(UserError, match="closed the connection early"):
        download(f"{mirror.url}/a", tmp_path / "b", md5(DATA))


def test_a_wrong_checksum_or_address_is_an_error(mirror, tmp_path):
    with pytest.raises(UserError, match="checksum"):
        download(f"{mirror.url}/a", tmp_path / "a", md5(b"other"))
    assert not (tmp_path / "a").exists()
    with pytest.raises(UserError, match=r"404.*corpus\.mirror"):
        download(f"{mirror.url}/absent", tmp_path / "a", md5(DATA))


def test_archives_cannot_write_outside_their_folder(tmp_path):
    archive, outside = tmp_path / "a.tar.gz", tmp_path / "outside"
    outside.mkdir()
    for name in "../outside/file", str(outside / "file"):
        archive.write_bytes(tar_of({name: b"x"}))
        with pytest.raises(UserError, match="outside its folder"):
            unpack(archive, tmp_path / "out")
    archive.write_bytes(tar_of({"link": outside, "link/file": b"x"}))
    unpack(archive, tmp_path / "out")
    assert not list(outside.iterdir())


def test_a_truncated_archive_is_named(tmp_path):
    (tmp_path / "a.tar.gz").write_bytes(tar_of({"file": DATA})[:20_000])
    with pytest.raises(UserError, match=r"a\.tar\.gz: cannot be unpacked"):
        unpack(tmp_path / "a.tar.gz", tmp_path / "out")


def clip(space, name):
    space.audio(name)
    return (space.folder / name).read_bytes()


def test_librispeech_and_musan_are_downloaded_once(mirror, space, monkeypatch):
    parts = ["train-clean-100", "dev-clean", "test-other"]
    for speaker, part in enumerate(parts):
        prefix = f"LibriSpeech/{part}/{speaker}/1/{speaker}-1"
        files = {f"{prefix}-0.flac": clip(space, f"{part}.flac"), f"{prefix}.trans.txt": f"{speaker}-1-0 HI".encode()}
        data = mirror.files[f"/12/{part}.tar.gz"] = tar_of(files)
        monkeypatch.setitem(librispeech.MD5, part, md5(data))
    data = mirror.files["/17/musan.tar.gz"] = tar_of({"musan/noise/n.wav": clip(space, "n.wav"), "musan/README": b""})
    monkeypatch.setattr(sources, "MUSAN_ARCHIVE", Archive("17/musan.tar.gz", md5(data)))

    settings = {"name": "librispeech", "parts": parts, "noise": "musan", "mirror": mirror.url}
    sources.fetch_corpus(CorpusConfig(**settings), space.work)
    corpus = space.prepare(**settings)
    assert len(mirror.ranges) == 4 and not list(space.work.rglob("*.tar.gz"))
    assert (list(corpus.dev), list(corpus.test), corpus.missing_parts) == (["dev-clean"], ["test-other"], [])
    assert list(space.cuts(corpus.train[0])) == ["0-1-0"] and len(space.cuts(corpus.noise)) == 1


@pytest.mark.parametrize("downloaded", [True, False])
def test_aishell_with_nested_speaker_archives(mirror, space, monkeypatch, downloaded):
    files = {f"data_aishell/{aishell.TRANSCRIPT}": "U0 你好 世界\nU1 再见\nU2 谢谢\n".encode()}
    for n, part in enumerate(aishell.PARTS):
        files[f"data_aishell/wav/S{n}.tar.gz"] = tar_of({f"{part}/S{n}/U{n}.wav": clip(space, f"{n}.wav")})
    data = mirror.files["/33/data_aishell.tgz"] = tar_of(files)
    monkeypatch.setattr(aishell, "ARCHIVE", Archive("33/data_aishell.tgz", md5(data)))
    (space.folder / "all.tgz").write_bytes(data)
    unpack(space.folder / "all.tgz", space.folder)
    before = sorted(space.folder.rglob("*"))

    corpus = space.prepare(name="aishell", root=None if downloaded else str(space.folder), mirror=mirror.url)
    said = space.cuts(corpus.train[0])["U0"].supervisions[0]
    assert (said.text, said.speaker, corpus.missing_parts) == ("你好 世界", "S0", [])
    assert list(space.cuts(corpus.test["test"])) == ["U2"]
    assert sorted(space.folder.rglob("*")) == before and len(mirror.ranges) == downloaded
