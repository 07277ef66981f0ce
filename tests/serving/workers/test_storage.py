"""The storage tier on the real model. A new deployment of a runner stands in for a restart."""

import contextlib
import os
import shutil
from dataclasses import replace

import pytest

from experiments.client import wait_until
from kvstore.lineage import Invalidation
from kvstore.storage.format import PageName
from kvstore.storage.objects import ROOT
from serving.scheduler.commands import LookUpPages, ReadPages, WritePages
from tests.models import GLM52, assert_matches, cases, random_prompt
from tests.serving.workers.harness import (
    PAGE,
    Stall,
    as_case,
    cached_tokens,
    decode_runner,
    deploy,
    evict_device_tiers,
    is_idle,
    prefill_runner,
    together,
)

CASE = cases(GLM52)[300]
NUM_PAGES = 299 // PAGE
PATIENT = {"first_look_up": 600, "patience": 600, "read": 600, "write": 600}
slow = pytest.mark.slow
soak = pytest.mark.soak


@contextlib.contextmanager
def deploy_on(folder, prefill=None, decode=None, stalled=None, has_damage=False, **limits):
    """With `stalled`, the server's `stall` holds back the ends of that kind of command."""
    prefill = prefill or prefill_runner()
    prefill.open_storage(str(folder), 10**9)
    storage = prefill.storage
    assert storage.store.journal.wait_until_synced(600)
    storage.limits = replace(storage.limits, **PATIENT | limits)
    stall = stalled and Stall(prefill, stalled)
    with contextlib.closing(storage), deploy(prefill, decode, has_damage) as server:
        server.stall = stall
        yield server


def complete(server, **options):
    """Checks the reply, and gives how many pages were cached."""
    response = server.complete(CASE["prompt"], 4, **options)
    assert_matches(response, CASE)
    wait_until(lambda: is_idle(server))
    return cached_tokens(response) // PAGE


def complete_after_restart(folder, *runners, **options):
    with deploy_on(folder, *runners) as server:
        return complete(server, **options)


def page_files(folder):
    files = (folder / ROOT / "pages").glob("v*")
    by_name = {name: file for file in files if (name := PageName.parse(file.name))}
    return [by_name[name] for name in sorted(by_name, key=lambda name: name.page)]


def pages_of(server, series):
    return server.metric(series, "prefill") // PAGE


@pytest.fixture(scope="module")
def first_store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    assert complete_after_restart(folder) == 0
    return folder


@pytest.fixture
def store(first_store, tmp_path):
    """A folder that has the pages of `CASE`."""
    return shutil.copytree(first_store, tmp_path / "store")


def test_after_a_restart_requests_that_arrive_together_read_a_prompt_once(store):
    with deploy_on(store) as server:
        assert together(lambda _: complete(server), range(3)) == [NUM_PAGES] * 3
        assert pages_of(server, "storage_read_tokens_total") == NUM_PAGES
        assert pages_of(server, "storage_written_tokens_total") == 0
        assert server.metric("storage_errors_total", "prefill") == 0
        assert server.metric("compilations_after_ready_total", "prefill") == 0
        assert complete(server, cache_salt="another") == 0


@pytest.mark.parametrize(
    "options",
    [
        pytest.param(
            {"mesh": (2, 1), "chunked_prefill_size": 32, "layer_split": False}, marks=slow
        ),
        pytest.param({"mesh": (4, 1)}, marks=soak),
        pytest.param({"mesh": (2, 2)}, marks=soak),
    ],
    ids=str,
)
def test_pages_from_one_mesh_serve_another_both_ways(store, options):
    with deploy_on(store, prefill_runner(**options)) as server:
        assert complete(server) == NUM_PAGES
        assert complete(server, cache_salt="new") == 0
    assert complete_after_restart(store, cache_salt="new") == NUM_PAGES


@soak
def test_an_fp8_cache_has_pages_of_its_own(store):
    replies = []
    for _ in range(2):
        runners = [make(kv_cache_dtype="fp8") for make in (prefill_runner, decode_runner)]
        with deploy_on(store, *runners) as server:
            replies.append(server.complete(CASE["prompt"], 32))
    assert [cached_tokens(reply) // PAGE for reply in replies] == [0, NUM_PAGES]
    assert_matches(replies[1], as_case(replies[0]))


@slow
def test_stored_tokens_do_not_count_against_the_prefill_timeout(store):
    with deploy_on(store) as server:
        server.prefill.scheduler._pace.is_too_slow = lambda tokens, *_, **__: tokens > PAGE
        assert complete(server) == NUM_PAGES
        assert server.complete(CASE["prompt"], 1, cache_salt="new").status_code == 503


@slow
def test_the_store_is_the_next_source_for_a_page_that_the_host_tier_has_damaged(store):
    with deploy_on(store, has_damage=True) as server:
        complete(server)
        evict_device_tiers(server)
        server.prefill_executor.host_pool._arrays[0, "latent"][0] = 1
        assert complete(server) == NUM_PAGES
        assert server.metric("kv_checksum_failures_total", "prefill", tier="host") == NUM_PAGES
        assert server.metric("kv_checksum_failures_total", "prefill", tier="storage") == 0


def flip_a_bit(contents, _):
    return contents[:3] + bytes([contents[3] ^ 0x40]) + contents[4:]


def take_another_pages_body(contents, other):
    body_bytes = contents.rindex(b'{"name"') - 4
    return other[:body_bytes] + contents[body_bytes:]


@pytest.mark.parametrize("damage", [flip_a_bit, pytest.param(take_another_pages_body, marks=slow)])
def test_a_damaged_page_is_counted_and_alone_is_written_again(store, damage):
    files = page_files(store)
    files[5].write_bytes(damage(files[5].read_bytes(), files[6].read_bytes()))
    with deploy_on(store, has_damage=True) as server:
        assert complete(server) == 5
        assert server.metric("kv_checksum_failures_total", "prefill") == 1
        assert server.metric("kv_checksum_failures_total", "prefill", tier="storage") == 1
        assert pages_of(server, "storage_written_tokens_total") == 1
    assert complete_after_restart(store) == NUM_PAGES


@slow
def test_a_hung_store_is_a_miss(store):
    first = page_files(store)[0]
    first.unlink()
    os.mkfifo(first)  # Opening it waits for a writer.
    with deploy_on(store, first_look_up=0.05, write=0.05) as server:
        assert complete(server) == 0
        assert server.metric("storage_errors_total", "prefill", operation="read") > 0
    os.close(os.open(first, os.O_RDWR))


@slow
@pytest.mark.parametrize("kind", [ReadPages, WritePages])
def test_a_slow_store_holds_no_device_page_and_delays_no_other_request(store, kind):
    with deploy_on(store, stalled=kind) as server:

        def send(index):
            if index == 0:
                return complete(server, cache_salt="new" if kind is WritePages else "")
            wait_until(lambda: server.stall.commands)
            server.complete(random_prompt(1, 100), 4).raise_for_status()
            wait_until(lambda: server.metric("kv_pages_in_use", "prefill") == 0)
            wait_until(lambda: server.prefill._parts.progress.hung(float("inf"), 0) is None)
            server.stall.resume()

        cached_pages, _ = together(send, range(2))
        assert cached_pages == (NUM_PAGES if kind is ReadPages else 0)


@slow
def test_a_flush_outlives_the_worker(store):
    with deploy_on(store) as server:
        server.http.post("/flush_cache").raise_for_status()
        wait_until(lambda: not page_files(store))
    assert complete_after_restart(store) == 0
    assert complete_after_restart(store) == NUM_PAGES


def test_a_prompt_from_before_a_flush_is_not_stored_after_it(tmp_path):
    with deploy_on(tmp_path, stalled=LookUpPages) as server:
        server.on_loop(server.prefill.scheduler.storage.fetcher._pause.failed)  # It looks up none.
        server.complete(CASE["prompt"], 1).raise_for_status()
        namespace = server.stall.commands[0].run.namespace
        server.on_loop(lambda: server.prefill.scheduler.flush(namespace))
        wait_until(lambda: not server.prefill.scheduler.storage.is_removing)
        server.stall.resume()
    assert page_files(tmp_path) == []


@slow
def test_invalidated_pages_leave_the_store(store):
    with deploy_on(store) as server:
        complete(server)
        tree = server.prefill.scheduler.tree
        (computation,) = tree.lineage(next(iter(tree._shared))).spans
        invalidations = [Invalidation(computation, page=7, corrupt=True)]
        server.on_loop(lambda: server.prefill.scheduler._invalidate(invalidations))
        wait_until(lambda: len(page_files(store)) == 7)
    assert complete_after_restart(store) == 7


@slow
def test_a_store_that_was_emptied_is_filled_again_from_memory(store):
    with deploy_on(store) as server:
        complete(server)
        shutil.rmtree(store / ROOT / "pages")
        complete(server)
    assert complete_after_restart(store) == NUM_PAGES
