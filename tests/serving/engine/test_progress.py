from serving.engine.progress import Progress
from serving.scheduler.commands import Pull


class Step: ...


def test_only_a_command_that_stays_first_in_line_has_hung():
    progress = Progress()
    progress.issued(0, Pull.__new__(Pull), now=0)
    assert not progress.hung(1000, 60)
    for number in (1, 2, 3, 4):
        progress.issued(number, Step(), now=1000)
    for number, now in ((1, 1050), (2, 1100)):
        assert not progress.hung(now, 60)
        progress.ended(number, now)
    progress.ended(4, 1150)
    assert (progress.hung(1159, 60), progress.hung(1161, 60)) == (None, "Step")
    progress.ended(3, 1170)
    assert not progress.hung(9999, 60)
