from types import SimpleNamespace

from gradwatch.core.history import History
from gradwatch.profiles import FORWARD


def test_history_is_bounded(watched):
    model, opt, watch = watched
    for _ in range(2500):
        opt.step()
    assert [record.step for record in watch._agent.recent()] == list(range(1477, 2501))
    steps = [record.step for record in watch._agent.timeline()]
    assert steps == sorted({*steps, *range(1, 2501, 4)}) and len(steps) <= 625 + 64 + 3 * 2 * 64
    assert model


def test_a_long_run_keeps_few_samples_and_they_span_it():
    history = History()
    for step in range(1, 250_000):
        if step % 100 == 1:
            history.note_samples({"sampled_step": step}, ())
        history.add(step, 5, 1, [0.0, FORWARD, 1.0])
    lags = {record.sampled_step: record.step - record.sampled_step for record in history.timeline()}
    assert 64 < len(lags) < 330 and all(0 <= lag < 2500 for lag in lags.values())


def test_thinning_keeps_a_quick_step_and_a_short_rise_of_host_memory():
    history = History()
    for step in range(1, 30_000):
        if step % 10 == 3:
            fields = {"host": SimpleNamespace(used_bytes=900 if step == 5003 else 100)}
            history.note_samples(fields, ())
            history.add_to_row(fields)
        history.add(step, 5, 1, [0.0, FORWARD, 0.5 if step == 7003 else 1.0])
    timeline = history.timeline()
    assert min(timeline, key=lambda record: record.seconds).step == 7003
    assert max(record.host.used_bytes for record in timeline if record.host) == 900
