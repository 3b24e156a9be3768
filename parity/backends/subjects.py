"""What `parity kernels` is asked to check."""

import collections
import math
import platform
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dumps.upstream import TextInput
from parity import flags
from parity.backends.examination import Examination, examine
from parity.backends.report import KernelReport
from parity.capture.program import Captured, can_capture
from parity.engines.base import DEVICE, FLASH, THREADS, Task
from parity.engines.child import Child
from parity.engines.ggml import KERNELS
from parity.engines.recorded_graphs import Ggml
from parity.engines.recording import RECORDING
from parity.engines.template import Template
from parity.errors import ParityError
from parity.flags import Flag, Spelling, as_flag, by_name
from parity.graph.kernels import Finding
from parity.inputs import audio
from parity.inputs.kinds import Recordings
from parity.progress import log
from parity.recordings.graph import Recorded
from parity.recordings.one_node import write_node
from parity.recordings.recorder import record
from parity.recordings.recording import Recording
from parity.reports.files import check_writable
from parity.settings.job import Job

CAPTURE = Flag("capture", "a command that runs any ggml program; {audio} is filled in", metavar="TEMPLATE")
AUDIO = Flag("audio", "the input (default: bundled speech)", Path, metavar="FILE")
GRAPHS = Flag("graphs", "end the program after so many graphs", int, metavar="N", bounds=(1, math.inf))
TIMEOUT = Flag("timeout", "for each run (default: 3600)", float, 3600.0, "SECONDS", bounds=(0.001, math.inf))
_FILE = Flag(
    "file", "a model file: to check an engine on, or the one that a recording refers to", Path, metavar="FILE"
)
_ENGINE = Flag("engine", "with --file: ours (default), or one that `parity run` knows", metavar="NAME")
_OF_AN_ENGINE = (_ENGINE, DEVICE, KERNELS, FLASH, THREADS)
_BAD_NODE = Flag(
    "bad_node", "write a small recording of the first bad node, for a bug report", Path, metavar="FILE"
)
FLAGS = by_name([RECORDING, _BAD_NODE, CAPTURE, _FILE, *_OF_AN_ENGINE, AUDIO, GRAPHS, TIMEOUT])
INPUTS = ("recording", "file", "audio")  # the flags that name files to read
_TOKENS = 96  # any vocabulary has so many


def check(given: Mapping[str, Any], spell: Spelling = as_flag) -> KernelReport:
    settings = flags.checked(FLAGS, given, spell)
    check_writable([settings.get("bad_node")], [settings[each] for each in INPUTS if each in settings])
    if "recording" in settings:
        _refuse(settings, spell, "a recording", CAPTURE, AUDIO, _ENGINE, KERNELS, FLASH, THREADS)
        return _of_a_recording(settings, given.get("device"))
    if "capture" in settings:
        _refuse(given, spell, spell("capture"), _FILE, *_OF_AN_ENGINE)
        return KernelReport(settings["capture"], _examined(command(settings, spell), settings))
    if "file" in settings:
        return _of_an_engine(settings, spell)
    raise ParityError(
        f"there is nothing to check.\nPass a recording, a program as {spell('capture')}, or a model file as {spell('file')}. "
        "For example: parity kernels --capture 'whisper-cli -m MODEL -f a.wav'"
    )


def _refuse(settings: Mapping[str, Any], spell: Spelling, beside: str, *strays: Flag) -> None:
    if stray := next((each.name for each in strays if settings.get(each.name) is not None), None):
        raise ParityError(f"{spell(stray)} does not apply to {beside}.\nLeave it out.")


def command(settings: Mapping[str, Any], spell: Spelling = as_flag) -> Captured:
    template = Template(settings["capture"], spell("capture"))
    if not template.filled({}) or template.needs_file:
        raise ParityError(
            f"{spell('capture')} needs the whole command.\nWrite the model file's path into it."
        )
    if "audio" not in template.used:
        _refuse(settings, spell, "a command with no {audio}", AUDIO)
    samples = audio.decode(settings.get("audio", audio.SPEECH)) if "audio" in template.used else None

    def words(folder: Path) -> list[str]:
        return template.filled({} if samples is None else Recordings.files(samples, folder, template.used))

    return Captured(words, Path(), settings.get("timeout", TIMEOUT.default))


def _examined(captured: Captured, settings: Mapping[str, Any]) -> Examination:
    with tempfile.TemporaryDirectory(prefix="parity-") as folder:
        if not (can_capture() or isinstance(captured, Recording)):
            captured = Recording.at(record(captured, Path(folder, "recording"), settings.get("graphs")).path)
        machine = captured.file.machine if isinstance(captured, Recording) else platform.machine()
        found = examine(captured, settings.get("graphs"), machine)
        if "bad_node" in settings and found.kernels.findings:
            _keep(found.kernels.findings[0], captured, machine, settings["bad_node"])
        return found


def _keep(finding: Finding, captured: Captured, machine: str, path: Path) -> None:
    if finding.node.parts or finding.kind not in ("wrong", "varies"):
        log(f"{path} is not written, as no stock node shows this fault alone; use `parity record`")
        return
    with (replace(captured, fill=0) if isinstance(captured, Recording) else captured).running() as program:
        live = next(each for each in program.graphs() if program.count - 1 == finding.node.graph)
        write_node(live, finding.node.index, machine, path)
    log(
        f"{path} has that node alone, in {path.stat().st_size / 1e6:.1f} MB; it holds parts of the program's input"
    )


def _of_a_recording(settings: Mapping[str, Any], device: str | None) -> KernelReport:
    path, model = settings["recording"], settings.get("file")
    recording = Recording.at(path, model)
    with recording.distrusted():
        if device is None:
            return KernelReport(f"the recording {path}", _examined(recording, settings))
        for listing in recording.file.passes[
            0
        ].values():  # so that no fault of the file is laid to the device
            collections.deque(Recorded(recording.file, listing).leaves(), 0)
    with Child(Ggml, device, timeout=600) as child:
        child.call("require", path)
        device = child.call("device")
    words = [sys.executable, "-P", "-m", Ggml.__module__, device, *map(str, filter(None, (path, model)))]
    found = _examined(Captured(lambda _: words, Path(), settings.get("timeout", TIMEOUT.default)), settings)
    if not (found.kernels.devices[device] or found.kernels.findings):
        found.lacking = f"{device} can run none of these nodes, so the CPU did.\nPass another device."
    return KernelReport(f"the graphs of {path}, run again on {device}", found)


def _of_an_engine(settings: Mapping[str, Any], spell: Spelling) -> KernelReport:
    job = Job.of(
        {name: each for name, each in settings.items() if name not in ("graphs", "bad_node")}, spell=spell
    )
    if isinstance(job.architecture.input, TextInput):
        source = np.arange(_TOKENS)
    else:
        clip = Recordings(job.architecture, lambda: job.reference().checkpoint).clips(*job.inputs)[0]
        source = clip.windows(job.architecture)[0].source
    with job.engine().started(Task(job.architecture, job.options, job.given_file, f16_sums=True)) as engine:
        if not engine.info.has_graph:
            raise ParityError(
                f"{engine.name} is no ggml engine, so it has no kernels to check.\nUse `parity run`."
            )
        found = _examined(engine.captured(source), settings)
        engine.require_its_device(found.kernels.devices)
        return KernelReport(f"{job.path} on the engine {engine.info.name}", found)
