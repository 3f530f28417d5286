from gradwatch.core.history import History
from gradwatch.profiles import FORWARD


def test_history_is_bounded(watched):
    model, opt, watch = watched
    for _ in range(2500):
        opt.step()
    assert [record.step for record in watch._agent.recent()] == list(range(1477, 2501))
    steps = [record.step for record in watch._agent.timeline()]
    assert steps == sorted({*steps, *range(1, 2501, 4)}) and len(steps) <= 625 + 64 + 2 * 64
    assert model


def test_a_long_run_keeps_few_samples_and_they_span_it():
    history = History()
    for step in range(1, 250_000):
        if step % 100 == 1:
            history.note_samples({"sampled_step": step}, ())
        history.add(step, 5, 1, [0.0, FORWARD, 1.0])
    lags = {record.sampled_step: record.step - record.sampled_step for record in history.timeline()}
    assert 64 < len(lags) < 200 and all(0 <= lag < 2500 for lag in lags.values())
