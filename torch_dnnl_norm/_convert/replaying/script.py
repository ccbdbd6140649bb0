"""Collects the steps of a replay, and compiles them into one function."""

import builtins
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType, TracebackType
from typing import Any, NamedTuple

from ..._core.torch_private import never_compiled_alone
from .symbols import VARIABLE_NAME, Symbols, Variable

_INDENT = "    "
_FIRST_LINE_OF_BODY = 3  # In a function from `define`.
_GLOBALS = {"__name__": __name__, "__builtins__": vars(builtins)}


class Place(NamedTuple):
    """Where one frame of the program would be."""

    code: CodeType
    globals: dict[str, Any]
    line: int


class Line(NamedTuple):
    source: str
    stack: tuple[Place, ...]  # The outermost frame comes first.


@dataclasses.dataclass
class _Step:
    lines: Sequence[Line]
    outputs: Sequence[str]

    def variables(self) -> list[str]:
        return [name for line in self.lines for name in VARIABLE_NAME.findall(line.source)]


class Compiled(NamedTuple):
    function: Callable[..., Any]  # Takes the Run, and then the parameters.
    parameters: tuple[str, ...]


class Script:
    # Steps that have been put off, and that must come before any other.
    postponed: Callable[[], None] | None = None

    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols
        self._steps: list[_Step] = []
        self._stack: tuple[Place, ...] = ()

    def enter(self, function: FunctionType) -> None:
        self._stack += (
            Place(function.__code__, function.__globals__, function.__code__.co_firstlineno),
        )

    def leave(self) -> None:
        self._stack = self._stack[:-1]

    def move_to(self, line: int) -> None:
        self._stack = (*self._stack[:-1], self._stack[-1]._replace(line=line))

    def draft(self) -> "Script":
        """An empty script at the same place, for steps that may be thrown away."""
        draft = Script(self._symbols)
        draft._stack = self._stack
        return draft

    def accept(self, draft: "Script") -> None:
        for step in draft._steps:
            self.add(step.lines, step.outputs)

    def line(self, source: str) -> Line:
        """A statement at the program's present place."""
        return Line(source, self._stack)

    def add(self, lines: Sequence[Line], outputs: Sequence[str] = ()) -> None:
        if (postponed := self.postponed) is not None:
            self.postponed = None
            postponed()
        self._steps.append(_Step(lines, outputs))

    def do(self, statement: str) -> None:
        self.add([self.line(statement)])

    def assign(self, source: str, *, is_tensor: bool = False) -> Variable:
        name = self._symbols.new_name()
        self.add([self.line(f"{name} = {source}")], [name])
        return Variable(name, is_tensor)

    def unpack(self, source: str, count: int) -> list[Variable]:
        names = [self._symbols.new_name() for _ in range(count)]
        self.add([self.line(f"[{', '.join(names)}] = {source}")], names)
        return list(map(Variable, names))

    def compile(self, result: str) -> Compiled:
        """The function returns the expression `result`."""
        self.do(f"return {result}")
        last_use = {name: step for step in self._steps for name in step.variables()}
        made = {name for step in self._steps for name in step.outputs}
        lines: list[Line] = []
        for step in self._steps:
            lines += step.lines
            # Without this, every tensor would live until the function returns.
            dead = [name for name in step.variables() if name in made and last_use[name] is step]
            if dead and step is not self._steps[-1]:
                lines.append(Line(f"del {', '.join(dict.fromkeys(dead))}", ()))
        parameters = tuple(name for name in last_use if name not in made)
        restore = functools.partial(_with_programs_frames, [line.stack for line in lines])
        raised = f"{self._symbols.constant(restore)}(error)"
        function = define(
            self._symbols,
            "script",
            ["run", *parameters],
            [line.source for line in lines],
            f"except BaseException as error: raise {raised}",
        )
        return Compiled(never_compiled_alone(function), parameters)


def indented(lines: Sequence[Line]) -> list[Line]:
    return [Line(_INDENT + line.source, line.stack) for line in lines]


def define(
    symbols: Symbols, name: str, parameters: Sequence[str], body: Sequence[str], handler: str
) -> FunctionType:
    """A function that runs `body` in a ``try`` statement with the clause `handler`.

    Its constants are the defaults of further parameters, which Python reads more quickly than
    globals. Blocks that are alike then differ only in those, and share their code.
    """
    statements = "".join(f"{2 * _INDENT}{line}\n" for line in body)
    text = f"{_INDENT}try:\n{statements}{_INDENT}{handler}"
    constants = symbols.constants_in(text)
    code = _compile(f"def {name}({', '.join([*parameters, *constants])}):\n{text}")
    return FunctionType(code, _GLOBALS, None, tuple(constants.values()))


@functools.lru_cache(maxsize=512)
def _compile(definition: str) -> CodeType:
    module = compile(definition, "<torch_dnnl_norm's replay>", "exec")
    return next(each for each in module.co_consts if isinstance(each, CodeType))


def _with_programs_frames(stacks: list[tuple[Place, ...]], error: BaseException) -> BaseException:
    """Gives an error from a script the traceback that the program's own code would have given."""
    in_script = error.__traceback__
    assert in_script is not None
    traceback = in_script.tb_next
    for original, space, line in reversed(stacks[in_script.tb_lineno - _FIRST_LINE_OF_BODY]):
        place = {name: getattr(original, name) for name in _PLACE_OF_CODE}
        # A generator that has not started is the one frame that can be had without running it.
        generator = FunctionType(_empty_generator.__code__.replace(**place), space)()
        traceback = TracebackType(traceback, generator.gi_frame, -1, line)
    return error.with_traceback(traceback)


_PLACE_OF_CODE = "co_name", "co_filename", "co_firstlineno"


def _empty_generator() -> Iterator[None]:
    yield
