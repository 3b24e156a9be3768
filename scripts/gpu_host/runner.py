"""Runs steps against a deadline. Each result is written as it comes, and a later command goes on from there."""

import contextlib
import json
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

UNFINISHED = 3
_CORES_EACH = 4  # for the float64 reference of a step that shares the machine
_GRACE = 3.0  # seconds between SIGTERM, on which ninja ends its compilers, and SIGKILL
_LOG_BYTES = 200_000  # of each step, from its end


@dataclass(frozen=True)
class Step:
    name: str
    words: Sequence[str | Path]
    vital: bool = False  # nothing after it can work without it
    resumes: bool = False  # stopping it loses little, so it may take any time
    shares: bool = False  # it measures no time, so others may run beside it
    reports: bool = False  # it takes --json
    needs_peer: str | None = None

    @property
    def command(self) -> list[str]:
        return list(map(str, self.words))


@dataclass
class Result:
    command: list[str]
    seconds: float
    problem: str | None
    report: dict[str, Any] | None = None


@dataclass
class _Running:
    step: Step
    process: "subprocess.Popen[bytes]"
    started: float = field(default_factory=time.monotonic)

    def stop(self) -> None:
        for number in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(self.process.pid, number)
                self.process.wait(_GRACE)


class Runner:
    """`folder` keeps the state and each step's own files. `out` gets three files that hold everything."""

    def __init__(self, folder: Path, out: Path, environment: Mapping[str, str], seconds: float) -> None:
        self._folder, self._out, self._environment = folder, out, os.environ | dict(environment)
        self._deadline = time.monotonic() + seconds - min(4 * _GRACE, seconds / 10)
        self._longest = seconds * 2 / 3  # or a step that is too long would stop every command
        self._cores = (
            len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        )
        self._results: dict[str, Result] = {}

    def run(self, steps: Sequence[Step], sources: str) -> int:
        for each in (self._folder / "steps", self._out):
            each.mkdir(parents=True, exist_ok=True)
        self._steps, self._sources = steps, sources
        self._restore()
        waiting, running = [step for step in steps if step.name not in self._results], list[_Running]()
        try:
            while (waiting or running) and not self._halted and time.monotonic() < self._deadline:
                while waiting and self._has_room(waiting[0], running):
                    running.append(self._start(waiting.pop(0)))
                self._write(running)
                while time.monotonic() < self._deadline and not any(map(self._ended, running)):
                    time.sleep(0.05)
                for each in list(filter(self._ended, running)):
                    running.remove(each)
                    self._record(each)
        except KeyboardInterrupt:
            pass
        finally:
            for each in running:
                each.stop()
        self._write(running)
        print(self._ending, f"The reports are in {self._out}.")
        return self._status

    @property
    def _halted(self) -> bool:
        return any(self._results[step.name].problem for step in self._done if step.vital)

    @property
    def _done(self) -> list[Step]:
        return [step for step in self._steps if step.name in self._results]

    @property
    def _status(self) -> int:
        if len(self._done) < len(self._steps) and not self._halted:
            return UNFINISHED
        return int(any(result.problem for result in self._results.values()))

    @property
    def _ending(self) -> str:
        failed, left = (
            sum(bool(each.problem) for each in self._results.values()),
            len(self._steps) - len(self._done),
        )
        again = " Run the same command again to go on." * (self._status == UNFINISHED)
        return f"{len(self._done) - failed} ok, {failed} failed, {left} not run.{again}"

    def _restore(self) -> None:
        """Only from a report that was cut short, of the same code and the same commands."""
        with contextlib.suppress(OSError, ValueError):
            state = json.loads((self._folder / "results.json").read_text())
            if state["sources"] == self._sources and state["status"] == UNFINISHED:
                for step in self._steps:
                    if (stored := state["steps"].get(step.name)) and stored["command"] == step.command:
                        self._results[step.name] = Result(**stored)

    def _has_room(self, step: Step, running: Sequence[_Running]) -> bool:
        shared = step.shares and all(each.step.shares for each in running)
        return not running or (shared and len(running) < self._cores // _CORES_EACH)

    def _file(self, step: Step, suffix: str) -> Path:
        return self._folder / "steps" / f"{step.name}{suffix}"

    def _start(self, step: Step) -> _Running:
        self._file(step, ".json").unlink(missing_ok=True)
        words = step.command + ["--json", str(self._file(step, ".json"))] * step.reports
        threads = {"OMP_NUM_THREADS": str(min(self._cores, _CORES_EACH))} if step.shares else {}
        with self._file(step, ".txt").open("wb") as log:
            # Through env, so that a missing program is this step's failure.
            process = subprocess.Popen(
                ["env", *words],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=threads | self._environment,
                process_group=0,
            )
        return _Running(step, process)

    def _ended(self, running: _Running) -> bool:
        overdue = not running.step.resumes and time.monotonic() - running.started > self._longest
        return running.process.poll() is not None or overdue

    def _record(self, running: _Running) -> None:
        step, status, report = running.step, running.process.poll(), None
        running.stop()
        with contextlib.suppress(OSError, ValueError):
            report = json.loads(self._file(step, ".json").read_text())
        problem = "too slow for one command" if status is None else f"exit {status}" if status else None
        if not problem and step.reports and report is None:
            problem = "no report"
        if (
            not problem
            and report
            and step.needs_peer not in (None, *(each["name"] for each in _runtimes(report)))
        ):
            problem = f"{step.needs_peer} did not run"
        self._results[step.name] = Result(step.command, time.monotonic() - running.started, problem, report)
        print(self._line(step), flush=True)
        if problem:
            print(*(f"    {line[:200]}" for line in self._log(step).splitlines()[-8:]), sep="\n", flush=True)

    def _log(self, step: Step) -> str:
        return self._file(step, ".txt").read_bytes()[-_LOG_BYTES:].decode(errors="replace")

    def _line(self, step: Step) -> str:
        if (result := self._results.get(step.name)) is None:
            return f"not run {step.name}"
        verdict = f"FAILED ({result.problem})" if result.problem else "ok"
        return "; ".join(
            [f"{verdict} {step.name}", f"{result.seconds:.0f} s", *_findings(result.report or {})]
        )

    def _write(self, running: Sequence[_Running]) -> None:
        steps = {name: asdict(result) for name, result in self._results.items()}
        state = json.dumps({"sources": self._sources, "status": self._status, "steps": steps})
        logged = [*self._done, *(each.step for each in running)]
        files = {
            self._folder / "results.json": state,
            self._out / "results.json": state,
            self._out / "summary.txt": "\n".join([*map(self._line, self._steps), self._ending, ""]),
            self._out / "logs.txt": "".join(f"== {step.name}\n{self._log(step)}\n" for step in logged),
        }
        for path, text in files.items():
            (partial := path.with_suffix(".partial")).write_text(text)
            partial.replace(path)


def _runtimes(report: Mapping[str, Any]) -> list[dict[str, Any]]:
    return list(report.get("runtimes", []))


def _findings(report: Mapping[str, Any]) -> list[str]:
    found = [report["facts"]["precision"].split(",")[0]] if "precision" in report.get("facts", {}) else []
    for index, each in enumerate(_runtimes(report)):
        ratio = f", ours takes {each['ratio']:.2f} times that" * bool(index)
        found.append(f"{each['name']} {each['best'] * 1e3:.1f} ms{ratio}")
    return found
