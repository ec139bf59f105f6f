import time

from node_train import waiting


def test_a_long_wait_is_named_again_and_again_and_not_after_it_has_ended(monkeypatch, capsys):
    monkeypatch.setattr(waiting, "_INTERVAL_S", 0.02)
    with waiting.waiting("compiling", is_shown=True):
        time.sleep(0.3)
    time.sleep(0.1)
    first, *later = capsys.readouterr().err.splitlines()
    assert first == "Compiling." and len(later) > 1 and later[0].startswith("Still compiling")
    with waiting.waiting("compiling", is_shown=False):
        time.sleep(0.1)
    assert not capsys.readouterr().err
