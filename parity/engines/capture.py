"""An unmodified ggml program, whose tensors are recorded as it runs and matched to the taps by value."""

import contextlib
import math
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from dumps import Dump
from dumps.decoders.speech import Asked
from dumps.format import Array
from parity.capture.candidates import Candidate, Shape, View
from parity.capture.guides import Guide
from parity.capture.matching import Matcher
from parity.capture.notes import matching_notes, sources_of
from parity.capture.pieces import by_node, joined
from parity.capture.program import WITH_BRANCHES, Program, library
from parity.engines.base import THREADS, TIMEOUT, Engine, EngineInfo, Launch, all_cores
from parity.engines.template import Template
from parity.errors import EngineCrash, ParityError
from parity.flags import Flag
from parity.inputs.kinds import Recordings
from parity.inputs.registry import kind_of
from parity.models.file import weight_types
from parity.verdict.precision import Declared, called_for

CAPTURE = Flag(
    "capture", "judge an unmodified ggml program; {file} and {audio} are filled in", metavar="TEMPLATE"
)

_MOST_FINER_BYTES = 1 << 30
_GRAPHS_BEYOND = 1  # after that of the last match, if the output has none


def _in_pieces(candidates: Sequence[Candidate], guide: Guide) -> Matcher:
    matcher = Matcher(guide, ordered=True)
    matcher.add([whole for pieces in by_node(candidates) for whole in joined(pieces)])
    return matcher


class Capture(Engine):
    name = "capture"
    flags: ClassVar[tuple[Flag, ...]] = (CAPTURE, THREADS, TIMEOUT)
    chosen_by: ClassVar[Flag | None] = CAPTURE
    shows_decoder = True
    run_to_the_end: ClassVar[bool] = False  # only then is it known how many pieces the input was cut into

    @property
    def template(self) -> Template:
        return Template(self.settings["capture"], "--capture")

    @property
    def needs_file(self) -> bool:
        return self.template.needs_file

    def open(self) -> EngineInfo:
        library()
        template, threads = self.template, self.settings["threads"] or all_cores()
        template.require(kind_of(self.task.architecture).placeholders)
        self._values = {"threads": str(threads)} | template.files(self.task)
        self._notes: list[str] = []
        self._sources: dict[str, str] = {}
        self._output: tuple[Array, View] | None = None  # an input, and where its output was found
        return EngineInfo(
            f"capture {template.text}",
            declared=Declared(called_for(weight_types(self.task.file))),
            selects_taps=True,
            threads=threads if "threads" in template.used else None,
        )

    def run(self, sources: Sequence[Array], *, tapped: bool = True) -> list[Dump]:
        (source,) = sources
        guide = self.guide(source)
        if not tapped and self._output and self._output[0] is source:
            return [self._output_alone(source, guide, self._output[1])]
        return [self._all_taps(source, guide)]

    def decoding(self, samples: Array, asked: Asked, folder: Path) -> Launch:
        return Launch(self._filled(self.template, samples, folder), told=False)

    def _filled(self, template: Template, samples: Array, folder: Path) -> list[str]:
        return template.filled(self._values | {"audio": str(Recordings.write(samples, folder))})

    def notes(self) -> list[str]:
        return self._notes

    def matches(self) -> dict[str, str]:
        return self._sources

    def finer(self, source: Array) -> Callable[[Collection[Shape]], Sequence[Candidate]]:
        last, steps = self._graphs, len(self.guide(source).shapes)

        def tensors(shapes: Collection[Shape]) -> Sequence[Candidate]:
            """The program runs once more. Every block gives tensors of these shapes, so there may be too many."""
            found = list[Candidate]()
            if 4 * steps * sum(map(math.prod, shapes)) > _MOST_FINER_BYTES:
                return found
            with self._program(source, [*shapes] * steps, WITH_BRANCHES) as program:
                for candidates in program.graphs():
                    found += candidates
                    if candidates[0].graphs[0] >= last:
                        break
            return found

        return tensors

    def _all_taps(self, source: Array, guide: Guide) -> Dump:
        self._output = None
        # Where a value passes around several steps, they all look like one branch.
        how = WITH_BRANCHES if guide.table and guide.table.passes_around else None
        with self._program(source, list(guide.shapes.values()), how) as program:
            matcher = self._matched(program, guide)
            if not matcher.found:
                raise ParityError(
                    f"{program.name} ran {program.trace.graphs} ggml graphs, and none holds a tap of this model on "
                    "this input.\nCheck that the command loads {file} and encodes the whole input."
                )
            tensors, self._sources, self._notes = (
                matcher.tensors(),
                sources_of(matcher),
                matching_notes(matcher),
            )
            self._graphs = max(max(match.view.candidate.graphs) for match in matcher.found.values())
            self._graphs += _GRAPHS_BEYOND * (matcher.output not in matcher.found)
            if program.trace.stopped:
                self._notes.append(
                    "the program was stopped, as it had given many times the bytes of all taps"
                )
            if last := matcher.found.get(matcher.output):
                self._output = source, last.view
        return Dump(tensors)

    def _matched(self, program: Program, guide: Guide) -> Matcher:
        """The program is left waiting once it has given the output, and so never reaches its decoder."""
        matcher, seen = Matcher(guide, ordered=True), list[Candidate]()
        size = math.prod(guide.shapes[matcher.output])
        for candidates in program.graphs():
            seen += candidates
            if self.run_to_the_end:
                continue
            matcher.add(candidates)
            if matcher.output in matcher.found:
                return matcher
            sizes = (
                [each.value.size for each in pieces] for pieces in by_node(seen) if pieces[-1] in candidates
            )
            completed = any(sum(each[:-1]) < size <= sum(each) for each in sizes if len(each) > 1)
            if completed and (whole := _in_pieces(seen, guide)).output in whole.found:
                return whole
        self._require_an_orderly_end(program)
        return _in_pieces(seen, guide) if self.run_to_the_end else matcher

    def _output_alone(self, source: Array, guide: Guide, view: View) -> Dump:
        """The same node, in a run that nothing else interrupts."""
        first, pieces = view.candidate, list[Candidate]()
        with self._program(source, list(guide.shapes.values()), first.node) as program:
            for candidates in program.graphs():
                pieces += [
                    each for each in candidates if each.node == first.node and each.graphs[0] in first.graphs
                ]
                for again in joined(pieces) if len(pieces) == len(first.graphs) else ():
                    if again.value.shape == first.value.shape:
                        return Dump(
                            {list(guide.shapes)[-1]: replace(view, candidate=again).tensor(cropped=False)}
                        )
            self._require_an_orderly_end(program)
        raise EngineCrash(f"did not compute {view.candidate.name} again when only that was read")

    @contextlib.contextmanager
    def _program(
        self, source: Array, shapes: Sequence[Shape], only: tuple[int, int] | None = None
    ) -> Iterator[Program]:
        inputs = kind_of(self.task.architecture)
        with tempfile.TemporaryDirectory(prefix="parity-") as name:
            folder = Path(name)
            words = self.template.filled(self._values | inputs.files(source, folder, self.template.used))
            program = Program(words, self.task.folder, folder, shapes, only, self.timeout([source]))
            with program.process:
                yield program

    @staticmethod
    def _require_an_orderly_end(program: Program) -> None:
        if program.process.status and program.trace.loaded:
            raise program.process.failure()
        if not program.trace.graphs:
            raise program.why_no_graph()
