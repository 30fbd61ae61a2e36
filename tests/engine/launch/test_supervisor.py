from app.engine.launch.supervisor import _back_off


def test_the_first_restart_is_immediate_and_then_the_pause_doubles():
    assert [_back_off(failures) for failures in range(9)] == [0, 0, 1, 2, 4, 8, 16, 30, 30]
