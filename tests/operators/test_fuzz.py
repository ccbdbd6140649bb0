"""A short run of the fuzzer. `make fuzz` is the long one."""

from support import fuzzer


def test_damaged_calls_are_right_or_refused():
    counts = fuzzer.fuzz(7000, seed=0)
    assert {"batch_norm", "lrn"} < set(fuzzer.OPERATORS)
    for name in fuzzer.OPERATORS:
        assert counts[name, True] > 30 and counts[name, False] > 30, name
