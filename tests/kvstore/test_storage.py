"""The storage tier's bytes, in a folder: names, privacy, damage, the journal and the size."""

import os
import stat
import subprocess
import sys
import threading
from dataclasses import replace

import pytest
import tensorstore as ts

from experiments.client import wait_until
from kvstore.lineage import Invalidation, Lineage
from kvstore.storage import format, journal, objects
from kvstore.storage.errors import ErrorLog
from kvstore.storage.eviction import Use, plan_eviction
from kvstore.storage.format import PageName, PageRun
from kvstore.storage.pages import PageReader, PageStore

BODY = 1000
PAGE = BODY + format.TRAILER_BYTES
PATIENT = 600
LINEAGE = Lineage.of(7, 0, 100)


@pytest.fixture
def open_store(tmp_path):
    """Each call is another worker on the same folder, or the same one after a restart."""
    stores = []

    def open_store(pages=1000, fingerprint="model", location=tmp_path):
        store = PageStore(str(location), pages * PAGE, fingerprint, BODY, ErrorLog())
        stores.append(store)
        assert store.journal.wait_until_synced(PATIENT)
        return store

    yield open_store
    for store in stores:
        store.close()


def run_of(prompt, num_pages, namespace="alice"):
    keys = tuple(f"{namespace} {prompt} {page}".encode() for page in range(num_pages))
    return PageRun(namespace, 0, b"", keys)


def write(store, run, lineage=LINEAGE, names=None):
    names = names or store.names(run)
    assert store.write(names, [key.ljust(BODY) for key in run.keys], lineage, PATIENT)


def found(store, run):
    return [page is not None for page in store.look_up(store.names(run), PATIENT)]


def page_files(folder):
    files = (folder / objects.ROOT / "pages").glob("v*")
    return [file for file in files if PageName.parse(file.name)]


def file_of(folder, name):
    return folder / objects.ROOT / "pages" / str(name)


def test_pages_come_back_after_a_restart_only_for_the_same_fingerprint(open_store, tmp_path):
    run = run_of("a", 3)
    write(open_store(), run)
    store = open_store()
    pages = store.look_up(store.names(run), PATIENT)
    assert [page.lineage for page in pages] == [Lineage.of(7, 0, stop) for stop in (1, 2, 3)]
    bodies = dict(PageReader(str(tmp_path), BODY, ErrorLog()).read(pages, PATIENT, PATIENT))
    assert [bytes(bodies[index]).strip() for index in range(3)] == list(run.keys)
    assert found(open_store(fingerprint="another model"), run) == [False] * 3


def test_a_bucket_gets_the_same_layout():
    spec = ts.KvStore.Spec(objects.spec_of("gs://bucket/cache/", "pages")).to_json()
    assert spec == {"driver": "gcs", "bucket": "bucket", "path": "cache/glm-jax-cache/pages/"}


def test_files_and_folders_are_private_whatever_the_umask(open_store, tmp_path):
    umask = os.umask(0)
    try:
        store = open_store(location=tmp_path / "new" / "folder")
        write(store, run_of("a", 2))
        store.sweeper.sweep()
        store.flush("bob")
        assert store.journal.wait_until_synced(PATIENT)
        store.close()
        wait_until(lambda: not any("storage" in thread.name for thread in threading.enumerate()))
    finally:
        os.umask(umask)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}


def another_version(contents, name):
    page = format.decode_trailer(name, contents[BODY:])
    return contents[:BODY] + format.encode_trailer(replace(page, version=format.VERSION + 1))


def another_page(contents, name):
    page = format.decode_trailer(name, contents[BODY:])
    return contents[:BODY] + format.encode_trailer(replace(page, name="v1.other"))


DAMAGE = {
    "empty": lambda contents, _: b"",
    "truncated body": lambda contents, _: contents[: BODY // 2],
    "truncated trailer": lambda contents, _: contents[:-1],
    "longer": lambda contents, _: b"0" + contents,
    "garbage": lambda contents, _: os.urandom(len(contents)),
    "another lineage": lambda contents, _: contents.replace(b'"7"', b'"8"'),
    "another version": another_version,
    "another page": another_page,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_object_is_a_miss_until_it_is_written_again(open_store, tmp_path, damage):
    store = open_store()
    run = run_of("a", 3)
    write(store, run)
    file = file_of(tmp_path, store.names(run)[1])
    file.write_bytes(DAMAGE[damage](file.read_bytes(), file.name))
    assert found(store, run) == [True, False, True]
    write(store, run)
    assert found(store, run) == [True] * 3


def test_a_copy_that_was_replaced_after_its_look_up_is_neither_read_nor_deleted(
    open_store, tmp_path
):
    store = open_store()
    run = run_of("a", 1)
    write(store, run)
    (earlier,) = store.look_up(store.names(run), PATIENT)
    write(store, run)
    assert list(PageReader(str(tmp_path), BODY, ErrorLog()).read([earlier], PATIENT, PATIENT)) == []
    store.delete([earlier], PATIENT)
    (later,) = store.look_up(store.names(run), PATIENT)
    store.delete([later], PATIENT)
    assert page_files(tmp_path) == []


def test_a_read_that_hangs_ends_at_its_time_limit(open_store, tmp_path):
    store = open_store()
    run = run_of("a", 1)
    write(store, run)
    (file,) = page_files(tmp_path)
    file.unlink()
    os.mkfifo(file)  # Opening it waits for a writer.
    assert store.look_up(store.names(run), seconds=0.05) is None
    os.close(os.open(file, os.O_RDWR))


def test_a_store_that_takes_no_writes_counts_errors_and_raises_none(tmp_path):
    (tmp_path / objects.ROOT).write_text("not a folder")
    errors = ErrorLog()
    store = PageStore(str(tmp_path), 100 * PAGE, "model", BODY, errors)
    names = format.names_of(run_of("a", 1), "model", 0, BODY)
    assert not store.write(names, [bytes(BODY)], LINEAGE, seconds=0.1)
    assert store.look_up(names, PATIENT) == [None]
    assert errors.counts["write"] == 1
    store.close()


@pytest.mark.parametrize("namespace", ["alice", None])
def test_a_flush_holds_for_writes_in_flight_other_workers_and_restarts(
    open_store, tmp_path, namespace
):
    store = open_store()
    other_worker = open_store()
    stored = run_of("a", 2)
    in_flight = run_of("b", 2)
    bobs = run_of("a", 2, "bob")
    write(store, stored)
    write(store, bobs)
    names_before = store.names(in_flight)
    store.flush(namespace)
    assert store.journal.wait_until_synced(PATIENT)
    write(store, in_flight, names=names_before)
    other_worker.journal.sync()
    for worker in (store, other_worker, open_store()):
        assert found(worker, stored) + found(worker, in_flight) == [False] * 4
        assert found(worker, bobs) == [namespace is not None] * 2
    wait_until(lambda: len(page_files(tmp_path)) == (2 if namespace else 0))
    write(store, stored)
    assert found(open_store(), stored) == [True] * 2


def test_a_flush_that_the_store_refuses_holds_at_once_and_is_recorded_later(
    open_store, tmp_path, monkeypatch
):
    monkeypatch.setattr(journal, "SYNC_EVERY_SECONDS", 0.01)
    store = open_store()
    run = run_of("a", 1)
    write(store, run)
    obstacle = tmp_path / objects.ROOT / "journal"
    obstacle.write_text("not a folder")
    store.flush("alice")
    assert not store.journal.wait_until_synced(0.05)
    assert store.names(run) is None
    obstacle.unlink()
    assert store.journal.wait_until_synced(PATIENT)
    assert found(open_store(), run) == [False]


def test_invalidated_pages_are_deleted_and_never_come_back(open_store, tmp_path):
    store = open_store()
    run = run_of("a", 4)
    unrelated = run_of("b", 4)
    write(store, run)
    write(store, unrelated, Lineage.of(8, 0, 4))
    copies = {file: file.read_bytes() for file in page_files(tmp_path)}
    store.invalidate([Invalidation(7, page=2, corrupt=True)])
    wait_until(lambda: len(page_files(tmp_path)) == 6)

    restarted = open_store()
    write(restarted, run)
    assert len(page_files(tmp_path)) == 6
    for file, contents in copies.items():  # As a worker that has not heard of it would.
        (tmp_path / "copy").write_bytes(contents)
        (tmp_path / "copy").replace(file)
    assert found(restarted, run) == [True, True, False, False]
    assert found(restarted, unrelated) == [True] * 4


def test_the_journal_keeps_only_the_latest_invalidations(open_store, tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "KEPT_INVALIDATIONS", 2)
    store = open_store()
    for computation in range(4):
        store.invalidate([Invalidation(computation, page=0, corrupt=False)])
        assert store.journal.wait_until_synced(PATIENT)
    store.journal.sync()
    store.sweeper.purge()
    entries = (tmp_path / objects.ROOT / "journal").iterdir()
    assert sorted(entry.name.split(".")[1] for entry in entries) == ["2", "3"]


def test_the_size_holds_across_restarts_and_fingerprints_and_spares_other_files(
    open_store, tmp_path
):
    others = [tmp_path / "notes.txt", file_of(tmp_path, "v1.notes")]
    others[1].parent.mkdir(parents=True)
    others.append(file_of(tmp_path, f"notes_1{objects.TEMPORARY_SUFFIX}"))
    (name,) = format.names_of(run_of("z", 1), "old", 0, BODY)
    abandoned = file_of(tmp_path, f"{name}_e0e0909e290dea58{objects.TEMPORARY_SUFFIX}")
    for file in (*others, abandoned):
        file.write_text("text")
        os.utime(file, (0, 0))
    for fingerprint in ("old", "new", "newer"):
        store = open_store(pages=10, fingerprint=fingerprint)
        for prompt in "ab":
            run = run_of(prompt, 4)
            write(store, run)
            assert len(page_files(tmp_path)) <= 10
            assert found(store, run) == [True] * 4
        store.close()
    assert all(file.exists() for file in others)
    assert not abandoned.exists()


def test_workers_that_write_together_overshoot_by_their_headroom_and_then_sweep(
    open_store, tmp_path
):
    workers = [open_store(pages=32) for _ in range(3)]
    for prompt in range(30):
        write(workers[prompt % 3], run_of(prompt, 3))
        assert len(page_files(tmp_path)) <= 32 + 2 * 32 / 16
    wait_until(lambda: len(page_files(tmp_path)) <= 32)


def test_a_process_exits_while_its_store_hangs(tmp_path):
    os.makedirs(tmp_path / objects.ROOT / "pages")
    os.mkfifo(file_of(tmp_path, "hung"))
    program = f"""
import threading, time
from kvstore.storage.objects import Objects
read = Objects({str(tmp_path)!r}, "pages").read(["hung"], seconds=1e6)
threading.Thread(target=list, args=[read], daemon=True).start()
time.sleep(0.1)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=PATIENT)


def test_eviction_takes_the_least_recently_used_prompt_from_its_end():
    def names(*keys):
        return format.names_of(PageRun("", 0, b"", keys), "model", 0, BODY)

    old = names(b"shared", b"a1", b"a2", b"a3")
    new = names(b"shared", b"b1")
    pages = {*old, *new}
    uses = [Use(old[3].id, 1), Use(new[0].id, 2), Use(new[1].id, 3)]
    eviction = plan_eviction(pages, uses, 3 * PAGE, now=9)
    assert eviction.evicted == [old[3], old[2]]
    assert eviction.uses == {Use(old[1].id, 1), Use(new[1].id, 3)}
    assert plan_eviction(pages, uses, PAGE, now=9).evicted == [old[3], old[2], old[1], new[1]]


def test_a_purge_keeps_the_pages_that_it_cannot_read(open_store, tmp_path, monkeypatch):
    store = open_store()
    write(store, run_of("a", 5))
    monkeypatch.setattr(objects, "_contents", lambda _: OSError("try again"))
    with pytest.raises(OSError, match="try again"):
        store.sweeper.purge()
    assert len(page_files(tmp_path)) == 5
