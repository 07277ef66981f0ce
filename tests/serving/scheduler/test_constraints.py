"""How constrained requests are admitted, on the simulated workers."""

from serving.scheduler.commands import FirstMask, StartConstraint
from tests.serving.scheduler.steering import OPTIONS
from tests.serving.scheduler.test_scenarios import finish, prompt, start


def holding_compilations(decode):
    """Gives the list of their callbacks. No compilation ends by itself."""
    held = []
    run = decode.run

    def hold(command, on_done):
        if isinstance(command, StartConstraint):
            held.append(on_done)
            run(command, lambda _: None)
        else:
            run(command, on_done)

    decode.run = hold
    return held


def test_a_request_whose_grammar_compiles_holds_no_page_and_nobody_waits_for_it():
    sim, _, decode = start()
    held = holding_compilations(decode)
    slow = sim.submit(prompt(0, 20), 5, **OPTIONS)
    sim.run_until(lambda: held)
    finish(sim, sim.submit(prompt(1, 20), 5))
    assert decode.scheduler.queue == [slow.request] and slow.request.cache is None


def test_only_as_many_matchers_are_made_as_requests_can_run():
    sim, _, decode = start(running=2)
    calls = [sim.submit(prompt(i, 20), 30, **OPTIONS) for i in range(12)]
    most = 0
    while not all(call.ending for call in calls):
        sim.run_for(0.01)
        most = max(most, len(decode.matchers))
    assert 2 < most <= 5  # Two run, two wait, and one is about to be dropped.
    finish(sim, *calls)
    sim.settle()


def test_a_grammar_that_is_refused_ends_its_request_with_a_400_and_frees_its_matcher():
    sim, _, decode = start()
    held = holding_compilations(decode)
    errors = []
    call = sim.submit(prompt(0, 20), 5, **OPTIONS)
    sim.run_until(lambda: held)
    call.request.emit = errors.append
    held[0](FirstMask(error="the grammar is not valid"))
    sim.run_for(0.1)
    assert [(error.status, error.message) for error in errors] == [
        (400, "the grammar is not valid")
    ]
    assert decode.is_idle()
