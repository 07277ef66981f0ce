"""A simulated process: its clock, its ordered executor and its link to the other role."""

from collections import deque

from serving.scheduler.commands import (
    DecodeCommand,
)
from serving.scheduler.timeshare import Timeshare

TICK = 0.25
NUM_LAYERS = 3
USUAL_MESSAGE_DELAY = 0.005


class Node:
    """A process with one worker, or with both if they are colocated.

    Its workers crash and freeze together.
    """

    def __init__(self, sim):
        self.sim = sim
        self.workers = {}  # By role.
        self.dead = False
        self.frozen_until = 0
        self.executor = Timeshare(self, self, NUM_LAYERS) if sim.setup.colocated else self
        self._busy_until = 0
        self._commands = deque()
        self._inbox = deque()
        self.later(TICK, self._tick, counted=False)

    def now(self):
        return self.sim.time

    def random_id(self):
        return self.sim.random.getrandbits(63)

    def later(self, delay, action, counted=True):
        """Runs `action` in this process, and then has each scheduler plan."""

        def happen():
            if self.sim.time < self.frozen_until:
                self.sim.at(self.frozen_until, happen, counted=False)
            elif not self.dead:
                action()
                for worker in self.workers.values():
                    worker.scheduler.plan()
                    worker.check()

        self.sim.at(self.sim.time + delay, happen, counted)

    def submit(self, command, on_done):
        """Commands run one at a time, in order. A copy that one starts ends whenever it likes."""
        self.sim.counts[type(command).__name__] += 1
        worker = self.workers["decode" if isinstance(command, DecodeCommand) else "prefill"]
        start = max(self._busy_until, self.sim.time, self.frozen_until)
        self._busy_until = start + worker.cost(command)
        self._commands.append((worker, command, on_done))
        self.later(self._busy_until - self.sim.time, self._run_next_command)

    def send(self, sender, peer, message):
        self.sim.counts[type(message).__name__] += 1
        if self.sim.setup.colocated:
            self._send_within_process(sender, peer, message)
        else:
            self._send_over_network(sender, peer, message)

    def _run_next_command(self):
        worker, command, on_done = self._commands.popleft()
        worker.run(command, on_done)

    def _send_within_process(self, sender, peer, message):
        """Every message arrives once, soon, and in order."""
        (receiver,) = (worker for worker in self.workers.values() if worker.name == peer)
        self._inbox.append((receiver, sender, message))
        self.later(self.sim.random.uniform(0, USUAL_MESSAGE_DELAY), self._deliver_next_message)

    def _deliver_next_message(self):
        receiver, sender, message = self._inbox.popleft()
        receiver.scheduler.receive(sender, message)

    def _send_over_network(self, sender, peer, message):
        sim = self.sim
        if isinstance(message, sim.setup.always_lose) or sim.happens(sim.setup.lose):
            sim.troubled_tickets.add(message.ticket)
            return

        def arrive():
            receiver = sim.workers[peer]  # It may have restarted since the message was sent.
            receiver.node.later(0, lambda: receiver.scheduler.receive(sender, message))

        copies = 2 if sim.happens(sim.setup.repeat) else 1
        for _ in range(copies):
            delay = sim.duration(USUAL_MESSAGE_DELAY, sim.setup.delay, longest=12)
            if delay > USUAL_MESSAGE_DELAY:
                sim.troubled_tickets.add(message.ticket)
            sim.at(sim.time + delay, arrive, counted=False)

    def _tick(self):
        for worker in self.workers.values():
            worker.scheduler.tick()
        self.later(TICK, self._tick, counted=False)
