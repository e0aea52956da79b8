"""A rank can be killed or frozen between any two of its changes to the store."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

from ranks_simulation import Server, simulate

FROZEN = "no answer from rank 0: killed or frozen"
HEARD = "rank 0 failed: ValueError: bad batch"


class FreezingServer(Server):
    """Takes `left` more changes from rank 0, its pulse aside, and then none at all."""

    def __init__(self):
        super().__init__()
        self.left = math.inf
        self.over = threading.Event()

    def admit(self, rank, key):
        if rank == 0:
            with self.lock:
                self.left -= "/pulse/" not in key
                frozen = self.left < 0
            if frozen:
                self.over.wait()
                raise RuntimeError("connection closed")


def what_the_others_hear(changes):
    """Rank 0 posts every kind of message, up to the verdict on an error of its own."""
    server = FreezingServer()
    others_done = threading.Barrier(2, server.over.set)

    def lead(team):
        server.left = changes
        team.raise_alarm()
        team.call_meeting()
        team.agree("topic", lambda: None, list, scatter=True)
        raise ValueError("bad batch")

    def follow(team):
        try:
            team.agree("topic", lambda: None, list, scatter=True)
            team.agree("never", lambda: None, list)
        finally:
            others_done.wait()

    def program(rank, rng):
        return follow(rank.team) if rank.team.rank else lead(rank.team)

    return simulate(3, program, server=server, silence_secs=3)[1:]


def test_whenever_a_rank_freezes_the_others_end_and_name_it():
    cases = range(44)
    with ThreadPoolExecutor(len(cases)) as pool:  # each spends its time waiting
        heard = list(pool.map(what_the_others_hear, cases))
    causes = [{str(each).split(". Before that")[0] for each in case} for case in heard]
    assert [(case, each) for case, each in enumerate(causes) if each not in ({FROZEN}, {HEARD})] == []
    assert causes[0] == {FROZEN}
    assert causes[-1] == {HEARD}, "the cases end before the verdict"


def test_the_verdict_gets_past_a_gap_left_during_the_roll_call():
    class Gapped(Server):
        def admit(self, rank, key):
            if key.endswith("/roll/0/answers"):
                with self.lock:
                    self.values[key.replace("roll/0/answers", "messages")] += 1

    def program(rank, rng):
        if rank.team.rank == 0:
            raise ValueError("bad batch")
        rank.team.agree("never", lambda: None, list)

    assert str(simulate(2, program, server=Gapped(), timeout_secs=30)[1]) == HEARD


def test_an_alarm_hurries_every_rank_although_the_first_to_raise_it_froze(monkeypatch):
    monkeypatch.setattr("stepkeeper._ranks._heartbeat.HURRIED_SECS", 4)
    server = FreezingServer()
    others_done = threading.Barrier(2, server.over.set)

    def program(rank, rng):
        if rank.team.rank == 0:
            server.left = 1  # enough to be counted as the first, and not to tell anybody
            return rank.team.raise_alarm()
        try:
            rank.team.agree("never", lambda: None, list)
        finally:
            others_done.wait()

    heard = simulate(3, program, server=server, silence_secs=30)[1:]
    assert list(map(str, heard)) == [f"{FROZEN}. Before that, rank 0 has been silent for 4 s"] * 2
