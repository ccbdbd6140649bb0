"""The random programs are worth comparing on: they are valid, and a wrong result shows."""

from torch import nn

from support import programs


def test_most_programs_run_forward_and_backward(tmp_path):
    sources = [programs.generate(seed) for seed in range(100)]
    assert sources[:5] == [programs.generate(seed) for seed in range(5)]
    outcomes = [programs.run(programs.build(source, tmp_path)) for source in sources]
    assert sum(outcome.error is None for outcome in outcomes) >= 90
    assert sum(bool(outcome.gradients) for outcome in outcomes) >= 75


def test_a_changed_model_is_told_apart(tmp_path):
    for seed in range(10):
        source = programs.generate(seed)
        stock, same, changed = (programs.build(source, tmp_path) for _ in range(3))
        for module in changed.modules():
            if isinstance(module, nn.BatchNorm2d | nn.GroupNorm | nn.InstanceNorm2d):
                module.momentum, module.eps = 0.1001, module.eps + 1e-4
        expected = programs.run(stock)
        programs.assert_same(programs.run(same), expected, source)
        assert programs.difference(programs.run(changed), expected), source
