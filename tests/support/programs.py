"""Seeded random programs around norms, full of aliases, views and in-place writes.

    source = generate(seed)             # The text of a module, with a class `Program`.
    model = build(source, tmp_path)     # Imported from a real file, in float64.
    assert_same(run(changed(model)), run(build(source, tmp_path)), source)

Every variable is a tensor of shape SHAPE. A kind of statement is a function that takes a Writer.
To add kinds, pass `STATEMENTS | {function: weight}` to `generate`.
"""

import contextlib
import copy
import hashlib
import importlib.util
import random
import sys
import textwrap
from dataclasses import dataclass, field

import torch

from support import overwriting
from support.model_checks import randomize

SHAPE = (2, 4, 3, 3)
_HEADER = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n"


@dataclass(eq=False)
class Memory:
    """What aliases share. Backward raises after a write to memory that autograd has saved."""

    saved: bool = False


@dataclass(frozen=True)
class Value:
    """A variable or an expression."""

    text: str
    memory: Memory = field(default_factory=Memory)

    def __str__(self):
        return self.text

    def saved(self):
        self.memory.saved = True
        return self


class Writer:
    """Writes one nn.Module class. A child module's class takes a Writer of its own."""

    def __init__(self, rng, statements):
        self.rng, self.statements = rng, statements
        self.variables = [Value("x")]
        self.norms = []  # The norm layers that have been called.
        self.focus = []  # The operands of the block that is being interrupted.
        self.lines = []  # The body of forward, or of the method that is being written.
        self.members, self.methods, self.classes = [], [], []
        self.depth = 0  # How many statements enclose this one.
        self._names = 0

    def chance(self, probability):
        return self.rng.random() < probability

    def one_of(self, *options):
        return self.rng.choice(options)

    def name(self, stem):
        self._names += 1
        return f"{stem}{self._names}"

    def line(self, text):
        self.lines += text.split("\n")

    def member(self, stem, constructor):
        """Adds a child module, and returns the expression for it."""
        name = f"self.{self.name(stem)}"
        self.members.append(f"{name} = {constructor}")
        return name

    def assign(self, value, name=None):
        """Binds `value` to a new variable, or rebinds `name`."""
        variable = Value(name or self.name("v"), value.memory)
        self.line(f"{variable} = {value}")
        self.variables = [*(v for v in self.variables if v.text != name), variable]
        return variable

    def pick(self, allowed=lambda variable: True):
        """A variable, most often a recent one or one in focus. None if none is `allowed`."""
        variables = [v for v in self.variables if allowed(v)]
        focused = [v for v in variables if any(v.memory is f.memory for f in self.focus)]
        if focused and self.chance(0.7):
            return self.rng.choice(focused)
        return self.rng.choice(variables[-self.one_of(1, 2, 99) :]) if variables else None

    def pick_other(self, value):
        """A tensor that does not overlap `value`."""
        return self.pick(lambda v: v.memory is not value.memory) or Value(f"{value}.flip(0)")

    def may_write(self, value):
        return not value.memory.saved or self.chance(0.01)

    def pick_writable(self):
        return self.pick(self.may_write) or self.assign(Value(f"{self.pick()} * 0.5"))

    def pick_norm(self):
        """A norm layer that has been called, most often the last."""
        if not self.norms:
            self.assign(normalized(self, self.pick()))
        return self.rng.choice(self.norms[-self.one_of(1, 1, 99) :])

    def write(self, count):
        """Adds `count` random statements."""
        self.depth += 1
        kinds = self.statements if self.depth < 3 else SIMPLE_STATEMENTS
        for kind in self.rng.choices(list(kinds), list(kinds.values()), k=count):
            kind(self)
        self.depth -= 1

    @contextlib.contextmanager
    def suite(self, header, always_runs=True):
        """Indents what is written under `header`. A branch's new variables end with it."""
        outer, variables, self.lines = self.lines, self.variables, []
        yield
        self.lines = [*outer, header, *(f"    {line}" for line in self.lines or ["pass"])]
        if not always_runs:
            self.variables = variables

    @contextlib.contextmanager
    def method(self, *arguments):
        """Writes a method, which must end with a return. Yields the expression that calls it."""
        name, outer = self.name("method"), (self.lines, self.variables)
        self.lines, self.variables = [], [Value(self.name("a"), a.memory) for a in arguments]
        header = f"def {name}(self, {', '.join(map(str, self.variables))}):"
        yield f"self.{name}({', '.join(map(str, arguments))})"
        self.methods.append(_indented(header, self.lines))
        self.lines, self.variables = outer

    def class_source(self, name, returned):
        methods = [
            _indented("def __init__(self):", ["super().__init__()", *self.members]),
            *self.methods,
            _indented("def forward(self, x):", [*self.lines, f"return {returned}"]),
        ]
        own = _indented(f"class {name}(nn.Module):", ["\n\n".join(methods)])
        return "\n\n\n".join([*self.classes, own])


def _indented(header, lines):
    return header + "\n" + textwrap.indent("\n".join(lines), "    ")


# Expressions. Each returns a Value, and writes no line.

# Each spelling, with the tensor that autograd saves for it. One that starts with `nn.` is a module.
ACTIVATIONS = {
    **dict.fromkeys(["nn.ReLU()", "F.relu({})", "torch.relu({})", "({}).relu()"], "output"),
    **dict.fromkeys(["F.relu(input={})", "torch.tanh({})"], "output"),
    **dict.fromkeys(["nn.ReLU6()", "F.relu6({})", "F.hardtanh({}, 0.0, 6.0)"], "input"),
    **dict.fromkeys(["nn.Hardtanh(0, 1)", "nn.LeakyReLU(0.2)", "F.leaky_relu({})"], "input"),
    **dict.fromkeys(["F.leaky_relu({}, negative_slope=-0.5)", "nn.SiLU()", "F.silu({})"], "input"),
    **dict.fromkeys(["nn.Hardswish()", "F.hardswish({})", "nn.GELU()", "F.gelu({})"], "input"),
    **dict.fromkeys(["nn.GELU('tanh')", "F.gelu({}, approximate='tanh')", "nn.Mish()"], "input"),
    **dict.fromkeys(["F.mish({})", "nn.ELU()", "F.elu({})", "F.elu({}, 2.0)"], "input"),
}
IN_PLACE_ACTIVATIONS = {
    **dict.fromkeys(["nn.ReLU(inplace=True)", "F.relu({}, inplace=True)"], "output"),
    **dict.fromkeys(["F.relu({}, True)", "torch.relu_({})", "({}).relu_()"], "output"),
    **dict.fromkeys(["nn.LeakyReLU(0.1, True)", "F.leaky_relu_({}, 0.3)"], "output"),
    **dict.fromkeys(["nn.ELU(inplace=True)", "F.elu_({})", "({}).sigmoid_()"], "output"),
    **dict.fromkeys(["nn.ReLU6(True)", "F.hardtanh_({}, 0, 6)", "nn.SiLU(True)"], None),
    **dict.fromkeys(["F.silu({}, inplace=True)", "nn.Hardswish(True)", "F.mish({}, True)"], None),
}
# Each has its operand's shape and memory. The last two copy it, or not, by its strides.
ALIASES = [
    *("{0}", "{0}[:]", "{0}.view_as({0})", "{0}.transpose(2, 3)", "{0}.detach()", "{0}.double()"),
    *("F.dropout({0}, 0.5, False)", "{0}.contiguous()", "{0}.flatten(1).view_as({0})"),
]
PARTS = ["{}[0]", "{}[:, 1:3]", "{}[..., ::2]", "{}.flatten(1)[:, :7]", "{}.permute(0, 2, 3, 1)[1]"]
BROADCAST = ["{}[:1]", "{}[:, :1]", "{}.mean((2, 3), keepdim=True)", "{}[:1].expand(2, -1, -1, -1)"]
CELLS = ["{}[:, :, :1, :1]", "{}.mean((2, 3), keepdim=True)", "{}[0, :, 1:2, :1]"]
GROUP_NORMS = [
    *("nn.GroupNorm(2, 4)", "nn.GroupNorm(1, 4, affine=False)", "nn.InstanceNorm2d(4)"),
    "nn.InstanceNorm2d(4, affine=True, track_running_stats=True)",
]


def convolved(w, value):
    arguments = w.one_of("4, 4, 1", "4, 4, 3, padding=1", "4, 4, 3, padding=1, groups=4")
    return Value(f"{w.member('conv', f'nn.Conv2d({arguments})')}({value.saved()})")


def normalized(w, value):
    if w.norms and w.chance(0.15):
        norm = w.pick_norm()
    elif w.chance(0.3):
        norm = Value(w.member("norm", w.one_of(*GROUP_NORMS)))
    else:
        options = w.one_of(*[""] * 6, ", affine=False", ", track_running_stats=False", ", eps=0.1")
        norm = Value(w.member("norm", f"nn.BatchNorm2d(4{options})"))
    w.norms.append(norm.saved())
    return Value(f"{norm}({value.saved()})")


def added(w, value, other):
    if w.chance(0.15):
        other = Value(w.one_of(*BROADCAST).format(other))
    left, right = w.rng.sample([value, other], 2)
    rare = ["torch.add({}, {}, alpha=2)", "({}).add({})", "torch.add({}, other={})"]
    return Value(w.one_of(*["{} + {}"] * 6, *["torch.add({}, {})"] * 2, *rare).format(left, right))


def modulated(w, value, other):
    """With a scale, a shift or both for each sample."""
    scale, shift = (w.one_of(*CELLS).format(other) for _ in range(2))
    text = w.one_of("{0} * {1} + {2}", "{2} + {1} * {0}", "{0} * (1 + {1})", "{0} + {2}")
    if "*" in text:
        value.saved(), other.saved()
    return Value(text.format(value, scale, shift))


def activated(w, value, in_place=False):
    table = IN_PLACE_ACTIVATIONS if in_place else ACTIVATIONS
    spelling, saves = w.rng.choice(list(table.items()))
    if spelling.startswith("nn."):
        spelling = w.member("act", spelling) + "({})"
    result = Value(spelling.format(value), value.memory if in_place else Memory())
    if saves:
        (value if saves == "input" else result).saved()
    return result


# Statements.


def convolution(w):
    w.assign(convolved(w, w.pick()))


def norm(w):
    w.assign(normalized(w, w.pick()))


def activation(w, value=None):
    value = value or w.pick()
    result = activated(w, value, in_place=w.chance(0.5) and w.may_write(value))
    if result.memory is value.memory and w.chance(0.3):
        w.line(result.text)
        return value
    return w.assign(result, w.one_of(None, value.text))


def add(w, value=None, other=None):
    value = value or w.pick()
    other = other or w.pick_other(value)
    total, addend = (value, other) if w.chance(0.7) else (other, value)
    if w.chance(0.5) or not (total in w.variables and w.may_write(total)):
        return w.assign(added(w, value, other), w.one_of(None, value.text))
    if w.chance(0.15):
        addend = w.one_of(*BROADCAST).format(addend)
    w.line(w.one_of("{} += {}", "{} += {}", "{}.add_({})").format(total, addend))
    return total


def alias(w):
    value = w.pick()
    w.assign(Value(w.one_of(*ALIASES).format(value), value.memory))


def write(w):
    value = w.pick_writable()
    other, part = w.pick_other(value), w.one_of(*PARTS)
    w.line(
        w.one_of(
            *("{v} *= 0.5", "{v} -= {o}", "{v}.clamp_(-0.5, 0.5)", "{v}.copy_({o})", "{v}[0] = 1"),
            *("{v}[:, 1] = {o}[:, 2]", "{v}[..., 0] += 1", "{part}.mul_(2)", "{part}.zero_()"),
            *("{part}.copy_({other_part})", "{v}.masked_fill_({o} > 0.3, 0.7)"),
            *("{v}[:, [0, 2]] = 0.5", "torch._foreach_mul_([{v}], 2.0)"),
            "if {v}.is_contiguous():\n    {v}.view(-1)[5:40].neg_()",
        ).format(v=value, o=other, part=part.format(value), other_part=part.format(other))
    )


def untracked_write(w):
    """A write that autograd does not record. Some advance no version counter either."""
    value = w.pick_writable()
    w.line(
        w.one_of(
            *("{v}.data.clamp_(-0.5, 0.5)", "{v}.data[0] = 1", "{v}.data.add_({o}.data)"),
            *("{v}.detach().mul_(2)", "torch._foreach_add_([{v}.data], 1.0)"),
            "torch.mul({o}.detach(), 2, out={v}.detach())",
            "with torch.no_grad():\n    torch.add({o}, 1, out={v})",
            "with torch.no_grad():\n    {v}[1].neg_()",
        ).format(v=value, o=w.pick_other(value))
    )


def write_input(w):
    value = w.pick(lambda variable: variable.text == "x")
    if value and w.may_write(value):
        w.line(w.one_of("x.mul_(0.5)", "x[0] += 1", "x.data.add_(1)"))


def write_state(w):
    """Changes a parameter or running statistic. Only through .data can backward still run."""
    layer, name = w.pick_norm(), w.one_of("weight", "bias", "running_mean", "running_var")
    with w.suite(f"if getattr({layer}, '{name}', None) is not None:"):
        if name == "bias" or w.chance(0.1):
            w.line(f"with torch.no_grad():\n    {layer}.{name}.mul_(1.5)")
        else:
            w.line(f"{layer}.{name}.data.mul_(1.5)")


def read_state(w):
    layer, name = w.pick_norm(), w.one_of("running_mean", "running_var", "num_batches_tracked")
    value, state = w.pick(), f"getattr({layer}, '{name}', None)"
    w.assign(Value(f"{value} + (0 if {state} is None else {state}.view(-1, 1, 1))"))


def read(w):
    value = w.pick()
    reader = w.one_of(
        *("{0} * 2", "{0}.flip(1)", "{0}.cumsum(2)", "torch.cat([{0}[1:], {0}[:1]])"),
        *("{0}.clone()", "{0} - F.adaptive_avg_pool2d({0}, 1)", "{0} + {0}.stride(1)"),
    )
    w.assign(Value(reader.format(value)))


def one_line_block(w):
    value = w.pick()
    result = normalized(w, convolved(w, value) if w.chance(0.7) else value)
    if w.chance(0.5):
        other = w.pick() if w.chance(0.7) else normalized(w, w.pick())
        result = added(w, result, other)
    w.assign(activated(w, result, in_place=w.chance(0.5)))


def block(w):
    """Norm, add and activation, with statements in between that go for their operands."""
    outer, value, residual = w.focus, w.pick(), w.pick()
    if w.chance(0.7):
        value = w.assign(convolved(w, value))
    result = w.assign(normalized(w, value))
    w.focus = [value, result, residual]
    if "BatchNorm" not in w.members[-1] and w.chance(0.5):
        result = w.assign(modulated(w, result, residual), w.one_of(None, result.text))
        w.focus.append(result)
    w.write(w.one_of(0, 0, 1, 2))
    if w.chance(0.6):
        result = add(w, result, residual)
        w.focus.append(result)
        w.write(w.one_of(0, 0, 1))
    w.focus.append(activation(w, result))
    w.write(w.one_of(0, 1))
    w.focus = outer


def learned_block(w):
    """A norm whose scale, residual or slopes may need a gradient when its own input needs none."""

    def learned():
        return Value(f"{w.member('table', 'nn.Embedding(2, 36)')}.weight.view{SHAPE}").saved()

    result = normalized(w, w.one_of(w.pick(), w.variables[0], learned()))
    if w.chance(0.3):
        result = modulated(w, result, learned())
    if w.chance(0.5):
        result = added(w, result, learned())
    if w.chance(0.4):
        w.assign(Value(f"{w.member('act', w.one_of('nn.PReLU()', 'nn.PReLU(4)'))}({result})"))
    else:
        w.assign(activated(w, result, in_place=w.chance(0.5)))


def grad_mode(w):
    with w.suite(f"with torch.{w.one_of('no_grad()', 'no_grad()', 'enable_grad()')}:"):
        w.one_of(norm, add, activation, one_line_block, untracked_write)(w)


def layer_mode(w):
    w.line(f"{w.pick_norm()}.{w.one_of('eval()', 'train()')}")


# Each kind with its weight. The simple ones hold no other statement, and so end the nesting.
SIMPLE_STATEMENTS = {
    **{convolution: 2, norm: 2, activation: 2, add: 2, one_line_block: 3, alias: 3, read: 2},
    **{write: 4, untracked_write: 3, write_input: 1, write_state: 1, read_state: 1},
    **{grad_mode: 1, layer_mode: 0.5},
}
STATEMENTS = SIMPLE_STATEMENTS | {block: 6}
FOR_OVERWRITING = {learned_block: 25}  # To add to those, for `check_overwriting`.


def generate(seed, statements=STATEMENTS):
    """The source of a module whose class `Program` maps a tensor to a tuple of tensors."""
    w = Writer(random.Random(seed), statements)
    w.write(w.rng.randint(0, 2))
    block(w)
    w.write(w.rng.randint(0, 3))
    returned = [v for v in w.variables if v is w.variables[-1] or w.chance(0.25)]
    returned = f"({', '.join(map(str, returned))},)"
    return f"{_HEADER}\n\n{w.class_source('Program', returned)}\n"


def build(source, folder):
    """A float64 instance of `source`'s Program, with the same weights each time."""
    name = f"program_{hashlib.sha1(f'{folder}{source}'.encode()).hexdigest()[:16]}"
    if name not in sys.modules:
        (path := folder / f"{name}.py").write_text(source)
        spec = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    torch.manual_seed(0)
    return randomize(sys.modules[name].Program().double())


@dataclass
class Outcome:
    """All that can be seen of one step."""

    tensors: dict = field(default_factory=dict)  # Outputs, input, state and random state, by name.
    facts: dict = field(default_factory=dict)  # The outputs' strides and requires_grad.
    gradients: dict = field(default_factory=dict)
    error: Exception | None = None
    backward_error: Exception | None = None


def run(model, call=None, *, mode=torch.enable_grad, layout=torch.contiguous_format):
    """One forward of `call`, which defaults to `model`, under `mode`. Then backward, if any."""
    torch.manual_seed(1)
    leaf = (2 * torch.randn(SHAPE, dtype=torch.float64)).contiguous(memory_format=layout)
    outcome, outputs = Outcome(), ()
    with mode():
        x = leaf.requires_grad_().clone()  # Not a leaf, so that the program may write to it.
        try:
            outputs = (model if call is None else call)(x)
        except Exception as error:
            outcome.error = error
    named = {f"output {index}": y for index, y in enumerate(outputs)}
    outcome.facts = {name: (y.stride(), y.requires_grad) for name, y in named.items()}
    named |= {"input": x, "random state": torch.get_rng_state(), **model.state_dict()}
    outcome.tensors = {name: tensor.detach().clone() for name, tensor in named.items()}

    if roots := [y for y in (*outputs, x) if y.requires_grad]:
        leaves = {"input": leaf} | {n: p for n, p in model.named_parameters() if p.requires_grad}
        seeds = [torch.randn(y.shape, dtype=y.dtype) for y in roots]
        try:
            gradients = torch.autograd.grad(
                roots, [*leaves.values()], seeds, materialize_grads=True
            )
            outcome.gradients = {
                f"{n}'s gradient": g for n, g in zip(leaves, gradients, strict=True)
            }
        except RuntimeError as error:
            outcome.backward_error = error
    return outcome


def check_overwriting(seed, source, folder, wrap, compiler=None):
    """Holds `wrap(model)` to stock's gradients, after all that stock has not saved is overwritten.

    The seed chooses what needs a gradient, and the route of the writes. `compiler` is how stock is
    compiled, if `wrap` compiles. Returns whether the program could be judged: stock itself must
    run it, must not corrupt its own gradients, and must give the same ones when compiled.
    """
    if compiler is not None:
        torch.compiler.reset()
    rng, original = random.Random(seed), build(source, folder)
    share = rng.choice([0.0, 0.3, 0.7, 1.0])
    for parameter in original.train(rng.random() < 0.7).parameters():
        parameter.requires_grad_(rng.random() < share)
    trains_input, route = rng.random() < 0.4, rng.choice(list(overwriting.ROUTES))

    def forward(wrap=lambda model: model):
        model = copy.deepcopy(original)
        leaf = (2 * torch.randn(SHAPE, dtype=torch.float64)).requires_grad_(trains_input)
        x = leaf.clone()
        return overwriting.step_of(model, wrap(model)(x), x=x, leaf=leaf)

    def on_copies():
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
            return forward()

    also = [] if compiler is None else [lambda: forward(compiler)]
    try:
        plain, *others = map(overwriting.gradients, (forward, on_copies, *also))
    except (RuntimeError, ValueError, AssertionError, NameError):  # Stock cannot run it.
        return False
    if not all(agree(each[name], plain[name]) for each in others for name in plain):
        return False

    def compare(actual, expected):
        assert agree(actual, expected, 1e-6), f"off by {(actual - expected).abs().max():.3g}"

    try:
        overwriting.check(
            forward, lambda: forward(wrap), also=also, routes=[route], compare=compare
        )
    except AssertionError as error:
        raise AssertionError(f"{error}, in\n\n# Seed {seed}\n{source}") from error
    return True


def agree(got, wanted, relative=1e-8):
    # A norm of a constant channel multiplies rounding errors by 1 / sqrt(eps).
    tolerance = relative * max([1.0, *wanted.double().nan_to_num().abs().flatten().tolist()])
    return torch.allclose(got.double(), wanted.double(), 0, tolerance, equal_nan=True)


def difference(actual, expected):
    """The first way in which two Outcomes differ, or None.

    Where the expected backward raises, because the program overwrote what it saved, any will do.
    """
    if repr(actual.error) != repr(expected.error):
        return f"forward raised {actual.error!r}, not {expected.error!r}"
    if actual.facts != expected.facts:
        return f"strides and requires_grad are {actual.facts}, not {expected.facts}"
    if actual.backward_error and not expected.backward_error:
        return f"backward raised {actual.backward_error!r}"
    got = actual.tensors | actual.gradients
    for name, wanted in (expected.tensors | expected.gradients).items():
        if name not in got or (got[name].shape, got[name].dtype) != (wanted.shape, wanted.dtype):
            return f"{name} is missing, or has another shape or dtype"
        if not agree(got[name], wanted):
            return f"{name} is off by {(got[name].double() - wanted.double()).abs().max():.3g}"
    return None


def assert_same(actual, expected, source):
    found = difference(actual, expected)
    assert found is None, f"{found}, in\n\n{source}"
