"""Which precisions a golden holds floors for, and which of them an engine is judged at.

An engine declares a precision that depends on its processor, device and kernels, so a golden holds every
one that its weights allow. What is allowed is fixed by `freeze`: the file under test has no say in it.
"""

from parity.engines import EngineInfo
from parity.gates.golden import Golden
from parity.jobs.job import Job
from parity.verdict.limits import PRECISIONS, Precision, coarsest

_ON_A_GPU = "f16"  # what a GPU rounds even f32 products to


def to_freeze(job: Job, allowed: str) -> list[Precision]:
    if job.precision:
        return [Precision(), *[Precision(job.precision, stored=True)] * (job.precision != "f32")]
    last = Precision(coarsest([allowed, _ON_A_GPU]))
    return [*last.finer(), last]


def to_judge_at(job: Job, info: EngineInfo, golden: Golden) -> Precision:
    if info.exact and golden.allowed == "f32":  # our engine on the CPU, as in `parity run`
        return Precision()
    if job.precision:
        return Precision(job.precision, stored=True)
    on_cpu = info.device.lower().startswith("cpu")
    most = golden.allowed if on_cpu else coarsest([golden.allowed, _ON_A_GPU])
    return Precision(min(info.precision or "f32", most, key=PRECISIONS.index))
