"""A conversation stays on the dp rank that has its cache."""

import pytest

from tests.serving.scheduler.test_scenarios import finish, prompt, start


def next_turn(sim, last, new):
    history = [*last.engine_request.prompt, *last.output]
    return finish(sim, sim.submit([*history, *new], 4))


def test_conversations_with_one_system_prompt_keep_their_ranks_in_any_order():
    sim, _, _ = start(ranks=4)
    turns = [sim.submit([*prompt(0, 10), *prompt(number, 30)], 4) for number in range(1, 5)]
    finish(sim, *turns)
    homes = [turn.rank for turn in turns]
    assert sorted(homes) == [0, 1, 2, 3]
    for number in (3, 1, 1, 2, 0, 3, 2):
        turns[number] = next_turn(sim, turns[number], prompt(9, 10))
        assert turns[number].rank == homes[number]


@pytest.mark.parametrize(("others", "stays"), [(1, True), (2, False)])
def test_a_conversation_leaves_a_busy_rank_only_when_it_is_full(others, stays):
    sim, _, _ = start(ranks=2, running=4)
    first = finish(sim, sim.submit(prompt(0, 40), 4))
    earlier = [finish(sim, sim.submit(prompt(1 + number, 40), 4)) for number in range(others)]
    busy = [sim.submit([*call.engine_request.prompt, 0], 200) for call in earlier]
    sim.run_until(lambda: all(call.output for call in busy))
    assert {call.rank for call in busy} == {first.rank}
    assert (next_turn(sim, first, prompt(9, 100)).rank == first.rank) == stays


def test_a_long_system_prompt_does_not_draw_new_conversations_to_one_rank():
    sim, _, _ = start(ranks=4, running=64, decode_pages=2000)
    turns = []
    for number in range(12):
        turns.append(sim.submit([*prompt(0, 40), *prompt(number + 1, 4)], 350))
        sim.run_until(lambda: turns[-1].output)
    assert sorted(turn.rank for turn in turns) == sorted([0, 1, 2, 3] * 3)
