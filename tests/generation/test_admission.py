from app.generation.admission import Admission, Ledger
from app.settings import Settings


def test_front_ends_are_ready_only_together():
    settings, ledger = Settings(api_server_count=2), Ledger(2, 0)
    first, second = Admission(settings, ledger, 0), Admission(settings, ledger, 1)
    first.note_attached(True)
    assert not first.all_attached
    second.note_attached(True)
    assert first.all_attached and second.all_attached
    second.note_attached(False)
    assert not first.all_attached
