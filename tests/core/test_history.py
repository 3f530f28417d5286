def test_history_is_bounded(watched):
    model, opt, watch = watched
    for _ in range(2500):
        opt.step()
    assert [record.step for record in watch._agent.recent()] == list(range(1477, 2501))
    steps = [record.step for record in watch._agent.timeline()]
    assert steps == sorted({*steps, *range(1, 2501, 4)}) and len(steps) <= 625 + 64
    assert model
