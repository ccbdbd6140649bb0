"""Runs seeded random programs, converted, against their unconverted selves in float64.

To the statements of `programs` it adds control flow, helper methods, child modules and hooks. It
also holds each model's `report` to what ran, and changes models between calls to test the replay.
"""

import argparse
import collections
import contextlib
import copy
import random
import tempfile
from pathlib import Path

import torch
from torch.testing import assert_close

import torch_dnnl_norm as dn
from torch_dnnl_norm._convert.running.executors import Executor
from torch_dnnl_norm._convert.running.starting import executed_by

from support import changes, programs, report_check
from support.programs import Value, Writer, activated, activation, add, convolved, normalized

CONDITIONS = [
    *("self.training", "not self.training", "{0}.shape[1] == 4", "{0}.dim() > 4", "len({0}) == 2"),
    *("{0} is not None", "{0}.sum() > 0.1", "isinstance({0}, torch.Tensor) and {0}.size(0) < 2"),
]
PASSES = [
    *(
        "nn.Identity()",
        "nn.Sequential()",
        "nn.Dropout(0.0)",
        "nn.Dropout(0.3)",
        "nn.Dropout2d(0.3)",
    ),
    *("nn.Dropout(0.3).eval()", "nn.Sequential(nn.Identity(), nn.Dropout2d(0.0, True))"),
]


def on_focus(w):
    """A statement that is likely to go for a waiting norm, and that binds no new name."""
    value = w.pick()
    step = w.one_of(activated, normalized, convolved, programs.added)
    result = step(w, value, w.pick()) if step is programs.added else step(w, value)
    w.assign(result, value.text)


def branch(w):
    with w.suite(f"if {w.one_of(*CONDITIONS).format(w.pick())}:", always_runs=False):
        w.one_of(on_focus, lambda w: w.write(1))(w)
    if w.chance(0.4):
        with w.suite("else:", always_runs=False):
            on_focus(w)


def conditional_expression(w):
    value = w.pick()
    condition = w.one_of(*CONDITIONS).format(w.pick())
    w.assign(Value(f"{activated(w, value)} if {condition} else {value}", value.memory), value.text)


def loop(w):
    index = w.name("i")
    header = w.one_of(
        "for {} in range(2):", "for {}, _ in enumerate((0, 1)):", "for {} in iter([0, 1]):"
    )
    with w.suite(header.format(index)):
        on_focus(w)
        if w.chance(0.3):
            w.line(f"if {index} == {w.one_of(0, 1)}:\n    {w.one_of('break', 'continue')}")
        on_focus(w)


def layer_list(w):
    layers = ["nn.Conv2d(4, 4, 1)", "nn.BatchNorm2d(4)", "nn.ReLU()", "nn.SiLU()", "nn.Identity()"]
    chosen = ", ".join(["nn.BatchNorm2d(4)", *w.rng.choices(layers, k=w.rng.randint(0, 3))])
    value = w.pick().saved()
    if w.chance(0.5):
        w.assign(Value(f"{w.member('seq', f'nn.Sequential({chosen})')}({value})").saved())
        return
    total = w.assign(value)
    with w.suite(f"for layer in {w.member('layers', f'nn.ModuleList([{chosen}])')}:"):
        w.assign(Value(f"layer({total})").saved(), total.text)


def passing(w):
    value = w.pick()
    passed = Value(f"{w.member('through', w.one_of(*PASSES))}({value})", value.memory)
    w.assign(passed, w.one_of(None, value.text))


def helper_method(w):
    first, second, focus = w.pick(), w.pick(), w.focus
    with w.method(first, second) as call:
        w.focus = []
        w.one_of(on_focus, activation, add, programs.norm, lambda w: w.write(2))(w)
        result = w.pick()
        w.line(f"return {result}")
    w.focus = focus
    if w.chance(0.2):
        w.line(call)
    else:
        w.assign(Value(call, result.memory), w.one_of(None, first.text))


def child_module(w):
    value, child, name = (
        w.pick(),
        Writer(w.rng, w.statements),
        w.name(f"Child{w.rng.getrandbits(24)}_"),
    )
    child.variables, child.depth = [Value("x", value.memory)], w.depth + 1
    w.one_of(on_focus, activation, programs.norm, lambda w: w.write(2))(child)
    result = child.variables[-1]
    w.classes.append(child.class_source(name, result))
    if w.chance(0.3):
        w.classes.append(
            f"class Sub{name}({name}):\n    def forward(self, x):\n"
            "        return super().forward(x)"
        )
        name = f"Sub{name}"
    w.assign(Value(f"{w.member('child', f'{name}()')}({value})", result.memory), value.text)


def captured(w):
    value, name = w.pick(), w.name("later")
    w.line(w.one_of("{} = lambda: {} * 2", "def {}():\n    return {} * 2").format(name, value))
    w.write(1)
    w.assign(Value(f"{name}()"))


def comprehension(w):
    value = w.pick()
    w.assign(Value(f"[{activated(w, normalized(w, value))} for _ in range(2)][1]"))


def growing_list(w):
    value, name = w.pick(), w.name("items")
    w.line(f"{name} = " + w.one_of("[{}]", "list({}.unsqueeze(0).unbind())").format(value))
    step = activated(w, normalized(w, Value(f"{name}[-1]", value.memory)))
    w.line(w.one_of("{}.append({})", "{}.extend({} for _ in range(2))").format(name, step))
    w.assign(Value(w.one_of("{}[-1]", "torch.stack({}).sum(0)").format(name)).saved())


def failure(w):
    """Raises or returns early, perhaps within a handler's reach."""
    value = w.pick()
    wrong = f"{w.member('wrong', w.one_of('nn.BatchNorm2d(5)', 'nn.Conv2d(5, 4, 1)'))}({value})"
    line = w.one_of(
        "raise ValueError('stop')", "assert x is None", wrong, f"{value} + {value}[0, 0, :2]"
    )
    if w.chance(0.85):
        with w.suite("try:", always_runs=False):
            on_focus(w)
            w.line(line)
        with w.suite("except (ValueError, AssertionError, RuntimeError):", always_runs=False):
            on_focus(w)
    else:
        w.line(line)


def hook(w):
    """Keeps what a layer saw, in the state dict. A later overwrite then shows."""
    layers = [line.split(" = ")[0] for line in w.members if " = " in line]
    if layers:
        keep = f"lambda m, i, o: m.register_buffer('seen', {w.one_of('o', 'i[0]')}.detach())"
        w.line(f"{w.rng.choice(layers)}.register_forward_hook({keep})")
    else:
        programs.norm(w)


STATEMENTS = programs.STATEMENTS | {
    **{branch: 2, conditional_expression: 1, loop: 1.5, layer_list: 1.5, passing: 2, on_focus: 4},
    **{helper_method: 3, child_module: 3, captured: 0.7, comprehension: 0.3, failure: 1, hook: 0.5},
}
# Most programs of these have only what a replay can hold.
REPLAYABLE = {
    **{programs.convolution: 1, programs.norm: 2, activation: 2, add: 2, programs.alias: 1},
    **{programs.one_line_block: 3, programs.block: 2, programs.read: 1, programs.read_state: 0.5},
    **{branch: 1, loop: 1, layer_list: 2, passing: 1, on_focus: 3, helper_method: 2},
    **{child_module: 4, programs.write: 0.5, comprehension: 0.5, growing_list: 1},
}
# Why a run's disagreement with stock may be set aside, and for what share of the runs at most.
SET_ASIDE = {"corrupt gradients": 0.015, "rounding noise": 0.002}
MODES = {
    "training": (True, torch.enable_grad),
    "eval": (False, torch.enable_grad),
    "inference": (False, torch.inference_mode),
}


def corrupts_its_gradient(stock, outcome, **options):
    """Whether the program changed, unseen by autograd, something that stock's backward reads."""
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
        return programs.difference(programs.run(stock, **options), outcome) is not None


class OtherRounding(torch.overrides.TorchFunctionMode):
    """Moves each value that a norm reads by up to one unit in the last place."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in report_check.NORMS:
            x, *others = args
            units = torch.empty_like(x).random_(-1, 2, generator=torch.Generator().manual_seed(0))
            args = (x * (1 + torch.finfo(x.dtype).eps * units), *others)
        return function(*args, **kwargs or {})


def drop_rounding_noise(stock, outcome, **options):
    """Removes what stock itself cannot reproduce, as after norms in a row on a constant channel.

    Returns how many results that was.
    """
    with OtherRounding():
        again = programs.run(stock, **options)
    dropped = 0
    for results, others in (outcome.tensors, again.tensors), (outcome.gradients, again.gradients):
        for name in results.keys() & others.keys():
            if not programs.agree(others[name], results[name]):
                del results[name]
                dropped += 1
    return dropped


def check_report(report, ours, calls, run_stock, counts):
    """Returns the rows that are untrue."""
    rows = list(report_check.decided_rows(report, ours, calls))
    traceable = sum(report_check.key_of(ours.get_submodule(r.name)) is not None for r in report)
    counts.update({"report rows": traceable, "report rows checked": len(rows)})
    untrue = [row for row, is_true in rows if not is_true]
    if not untrue:
        return []
    with report_check.StockNorms() as norms:
        stock = run_stock()
    keys = {row: report_check.key_of(stock.get_submodule(row.name)) for row in untrue}
    reached = [row for row in untrue if norms.has_run(keys[row])]
    counts["report rows not reached"] += len(untrue) - len(reached)
    untrue = [row for row in reached if keys[row] not in norms.broadcast]
    counts["report rows with a broadcast residual"] += len(reached) - len(untrue)
    return untrue


def check_mode(original, converted, training, options, description, counts):
    def copied(model):
        return copy.deepcopy(model).train(training)

    def run_stock():
        programs.run(stock := copied(original), **options)
        return stock

    ours = copied(converted)
    report = dn.report(ours)
    expected = programs.run(copied(original), **options)
    with report_check.recording() as calls:
        actual = programs.run(ours, **options)
    counts["runs"] += 1
    for _, activation_name, residual, overwrote in calls:
        fused = activation_name is not None
        counts.update(norms=1, activations=fused, residuals=residual, overwrites=overwrote)

    if programs.difference(actual, expected) and corrupts_its_gradient(
        copied(original), expected, **options
    ):
        expected.gradients = {}
        counts["corrupt gradients"] += 1
    if programs.difference(actual, expected):
        counts["rounding noise"] += drop_rounding_noise(copied(original), expected, **options) > 0
    programs.assert_same(actual, expected, description)

    # A report holds for the present hooks, and for a call that reaches its end.
    if actual.error is None and "register_forward_hook" not in description:
        untrue = check_report(report, ours, calls, run_stock, counts)
        assert not untrue, f"the report is untrue in {untrue}, for\n\n{description}"


def check_changes(seed, folder, counts):
    """Calls one model again and again, and changes it and its stock twin alike in between."""
    source, rng = programs.generate(seed, REPLAYABLE), random.Random(seed)
    stock = programs.build(source, folder)
    ours, history = dn.convert(copy.deepcopy(stock)), []
    for _ in range(4):
        change, choices = rng.choice(changes.ALL), rng.random()
        mode = rng.choice([torch.enable_grad, torch.no_grad])
        layout = rng.choice([torch.contiguous_format, torch.channels_last])
        history.append(f"{change.__name__}, {mode.__name__}, {layout}")
        description = f"# Seed {seed}, after {history}\n{source}"
        for made in (changes.nothing, change):
            outcomes, before = [], copy.deepcopy(stock)
            for model in stock, ours:
                with made(model, random.Random(choices)) as call, changes.replays() as replays:
                    outcomes.append(programs.run(model, call, mode=mode, layout=layout))
            counts.update({"calls between changes": 1, "of them replayed": bool(replays)})
            expected, actual = outcomes
            if programs.difference(actual, expected):
                # Stock's own gradients are wrong if the program overwrites what stock has saved,
                # and for InstanceNorm on one channels-last sample. Then this run is the reference.
                twin = copy.deepcopy(before)
                copying = torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t)
                with made(twin, random.Random(choices)) as call, copying:
                    sound = programs.run(twin, call, mode=mode)
                if sound.gradients.keys() == expected.gradients.keys() and all(
                    programs.agree(actual.gradients[name], each)
                    for name, each in sound.gradients.items()
                ):
                    expected.gradients = sound.gradients
            if programs.difference(actual, expected):
                with made(before, random.Random(choices)) as call:
                    if drop_rounding_noise(before, expected, call=call, mode=mode, layout=layout):
                        counts["rounding noise"] += 1
                        return  # The two models' statistics may differ from here on.
            programs.assert_same(actual, expected, description)
    assert_replay_fuses_as_derived_code(ours, description)


def assert_replay_fuses_as_derived_code(model, description):
    results = []
    for context in contextlib.nullcontext(), executed_by(Executor()):
        with context, report_check.recording() as calls:
            outcome = programs.run(copy.deepcopy(model), mode=torch.no_grad)
        results.append(([call[1:3] for call in calls], outcome.tensors))
    assert results[0][0] == results[1][0], description
    assert_close(results[0][1], results[1][1], rtol=0, atol=0, equal_nan=True, msg=description)


def check_program(seed, folder, counts):
    source = programs.generate(seed, STATEMENTS)
    layout = random.Random(seed).choice([torch.contiguous_format, torch.channels_last])
    original = programs.build(source, folder)
    converted = dn.convert(copy.deepcopy(original))
    for name, (training, mode) in MODES.items():
        description = f"# Seed {seed}, {name}, {layout}\n{source}"
        options = {"mode": mode, "layout": layout}
        check_mode(original, converted, training, options, description, counts)
    source = programs.generate(seed, STATEMENTS | programs.FOR_OVERWRITING)
    counts["overwritten"] += programs.check_overwriting(seed, source, folder, dn.convert)


def fuzz(seeds):
    """Prints and returns how the norms ran, how many rows were checked, and what was set aside."""
    counts = collections.Counter(dict.fromkeys(SET_ASIDE, 0))
    with tempfile.TemporaryDirectory() as folder:
        for seed in seeds:
            check_program(seed, Path(folder), counts)
            if seed % 2:
                check_changes(seed, Path(folder), counts)
    print(f"{len(seeds)} programs:", ", ".join(f"{n} {kind}" for kind, n in counts.items()))
    for kind, share in SET_ASIDE.items():
        assert counts[kind] <= 5 + share * counts["runs"], f"too many runs set aside for {kind}"
    assert counts["of them replayed"] >= 0.4 * counts["calls between changes"] - 20
    return counts


def main(fuzz, description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--programs", type=int, default=20_000)
    parser.add_argument("--first", type=int, default=1000, help="the first seed")
    args = parser.parse_args()
    torch.set_num_threads(1)
    fuzz(range(args.first, args.first + args.programs))


if __name__ == "__main__":
    main(fuzz, __doc__)
