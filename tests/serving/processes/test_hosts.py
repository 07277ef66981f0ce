"""Workers of two processes each."""

import signal

import pytest

from experiments.client import Client, wait_until
from tests.models import GLM5, GLM52, assert_matches, cases, random_prompt
from tests.ports import free_port
from tests.serving.processes.conftest import LONGEST, PATIENCE
from tests.serving.processes.load import Load
from tests.serving.workers.harness import check_reference, decode_runner, deploy, prefill_runner
from tests.serving.workers.steered import all_tokens

slow = pytest.mark.slow
soak = pytest.mark.soak


def two_hosts(launch, modules, second=None, **flags):
    flags |= {"nnodes": 2, "dist_init_addr": f"127.0.0.1:{free_port()}"}
    return [
        launch.worker(modules[0], node_rank=0, **flags),
        launch.worker(modules[-1], node_rank=1, **flags | (second or {})),
    ]


def check_steered_requests(client, model):
    """A batch has requests on every rank, whose masks only that rank's hosts compute."""
    with deploy(prefill_runner(model), decode_runner(model)) as one_device:
        assert all_tokens(client) == all_tokens(one_device)


@pytest.mark.parametrize(
    ("model", "prefill_flags", "decode_flags"),
    [
        pytest.param(GLM52, {"cp_size": 2}, {"dp_size": 2}, id="glm52-cp2-dp2", marks=slow),
        pytest.param(GLM52, {"cp_size": 4}, {"dp_size": 2}, id="glm52-cp4-dp2", marks=soak),
        pytest.param(
            GLM5,
            {"cp_size": 2, "layer_split": False},
            {"dp_size": 1, "tp_size": 2},
            id="glm5-replicated-tp2",
            marks=soak,
        ),
    ],
)
def test_the_reference_matches_cold_and_from_both_tiers_with_one_slow_host(
    launch, model, prefill_flags, decode_flags
):
    prefill = two_hosts(
        launch,
        ["serving.prefill", "tests.serving.processes.slow_host"],
        model_path=model,
        **prefill_flags,
    )
    decode = two_hosts(launch, ["serving.decode"], model_path=model, **decode_flags)
    leaders = Client(prefill[0].ready()), Client(decode[0].ready())
    client = launch.gateway(*(leader.url for leader in leaders))
    reusable = [(length - 1) // 16 * 16 for length in cases(model, LONGEST)]

    def forget_on_decode():
        wait_until(lambda: not leaders[0].metric("kv_pages_in_use", "prefill"))
        leaders[1].http.post("/flush_cache").raise_for_status()

    assert not any(check_reference(client, model, batched=True, longest=LONGEST))
    forget_on_decode()
    assert check_reference(client, model, batched=True, longest=LONGEST) == reusable
    assert leaders[0].metric("load_back_tokens_total", "prefill") == 0

    client.complete(
        random_prompt(0, 632), 1
    ).raise_for_status()  # It takes every page on the device.
    forget_on_decode()
    assert check_reference(client, model, batched=True, longest=LONGEST) == reusable
    assert leaders[0].metric("load_back_tokens_total", "prefill") == sum(reusable)
    check_steered_requests(client, model)
    assert not any(
        leader.metric("compilations_after_ready_total", role)
        for leader, role in zip(leaders, ("prefill", "decode"), strict=True)
    )

    for host in (prefill[0], decode[1]):  # Any host's signal drains and stops its whole worker.
        host.signal(signal.SIGTERM)
    assert [hosts[0].popen.wait(PATIENCE) for hosts in (prefill, decode)] == [0, 0]
    for hosts in (prefill, decode):
        hosts[1].popen.wait(PATIENCE)


@pytest.mark.parametrize(
    ("model", "mesh"),
    [
        pytest.param(GLM52, {"cp_size": 2}, id="glm52-2x1", marks=soak),
        pytest.param(GLM5, {"dp_size": 2, "tp_size": 2}, id="glm5-2x2", marks=soak),
    ],
)
def test_colocated_on_two_hosts_the_reference_matches_cold_and_from_both_tiers(launch, model, mesh):
    modules = ["serving", "tests.serving.processes.slow_host"]
    leader, follower = two_hosts(launch, modules, model_path=model, colocate=True, **mesh)
    client = Client(leader.ready())
    reusable = [(length - 1) // 16 * 16 for length in cases(model, LONGEST)]

    assert not any(check_reference(client, model, batched=True, longest=LONGEST))
    assert check_reference(client, model, batched=True, longest=LONGEST) == reusable
    assert client.metric("load_back_tokens_total", "prefill") == 0

    wait_until(lambda: not client.metric("kv_pages_in_use", "prefill"))
    client.complete(random_prompt(0, 632), 1).raise_for_status()  # It takes all of prefill's pages.
    assert check_reference(client, model, batched=True, longest=LONGEST) == reusable
    assert client.metric("load_back_tokens_total", "prefill") == sum(reusable)
    check_steered_requests(client, model)
    assert client.metric("compilations_after_ready_total", "decode") == 0

    stream = client.stream([1], 200)
    next(stream)
    follower.signal(signal.SIGTERM)  # The leader drains: the stream still ends well.
    *_, last = stream
    assert last["usage"]["completion_tokens"] == 200
    assert leader.popen.wait(PATIENCE) == 0
    follower.popen.wait(PATIENCE)


@pytest.mark.parametrize(
    ("role", "lost", "number"),
    [
        pytest.param("decode", 1, signal.SIGKILL, marks=soak),
        pytest.param("prefill", 0, signal.SIGSTOP, marks=soak),
        pytest.param("prefill", 1, signal.SIGSTOP, marks=soak),
        pytest.param("decode", 0, signal.SIGKILL, marks=soak),
    ],
)
def test_losing_a_host_ends_its_worker_and_the_gateway_routes_around_it(launch, role, lost, number):
    hosts = two_hosts(launch, [f"serving.{role}"], cp_size=2, dp_size=2)
    workers = {name: [launch.worker(f"serving.{name}")] for name in ("prefill", "decode")}
    workers[role].insert(0, hosts[0])
    client = launch.gateway(
        *([worker.ready() for worker in of_role] for of_role in workers.values())
    )
    with Load(client) as load:
        wait_until(
            lambda: load.right >= 4 and Client(hosts[0].ready()).metric("num_running_reqs", role),
            PATIENCE,
        )
        hosts[lost].signal(number)
        assert hosts[1 - lost].popen.wait(PATIENCE) != 0
    # The leader also runs JAX's coordinator, whose client may be the first to say that it is gone.
    causes = (
        ["error: lost host 1"]
        if lost
        else ["error: lost the leader", "JAX distributed service detected fatal"]
    )
    assert any(cause in hosts[1 - lost].output for cause in causes)
    for case in cases(GLM52, LONGEST).values():
        assert_matches(client.complete(case["prompt"], 32), case)


@slow
@pytest.mark.parametrize("second", [{"page_size": 32}, {"fp8_activations": "false"}], ids=str)
def test_hosts_with_different_flags_refuse_to_start(launch, second):
    for host in two_hosts(launch, ["serving.decode"], second=second, dp_size=2):
        assert host.popen.wait(PATIENCE) != 0
        assert "different flags" in host.output


@pytest.mark.soak
def test_so_do_hosts_of_which_only_one_is_given_the_mesh(launch):
    for host in two_hosts(launch, ["serving.decode"], second={"tp_size": 1}):
        assert host.popen.wait(PATIENCE) != 0
        assert "different flags" in host.output
