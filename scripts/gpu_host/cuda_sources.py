"""Cuts a copy of ggml's CUDA backend down to the kernels that our graphs can reach.

What is left out becomes a function that aborts with its own name, so a wrong cut cannot give a wrong number.
"""

import re
import subprocess
from pathlib import Path

STAND_INS = "left-out.cu"
# Operations that no graph of ours has. A file that is not named here stays.
_UNUSED = """
    acc add-id arange argmax argsort col2im-1d conv-transpose-1d conv2d conv2d-transpose conv3d count-equal
    cross-entropy-loss cumsum diag diagmask dsv4-hc gated-delta-net-mma gated_delta_net gla lightning-indexer mean
    moe-weighted-reduction opt-step-adamw opt-step-sgd out-prod pad_reflect_1d pool1d rope set set-rows snake softcap
    solve_tri ssm-conv ssm-scan sum top-k top-k-mask tri tsembd upscale wkv
""".split()  # noqa: SIM905
# Of the templates: flash attention on tensor cores (Turing and later), for heads of 64 and 128 with up to four query
# heads to a key head; products of floats; and products of q8_0.
_NEEDED = re.compile(
    r"""DECL_FATTN_MMA_F16_CASE\((64,\ 64|128,\ 128),\ \d+,\ [124]\)
      | DECL_MMF_CASE
      | DECL_MMQ\w*\(GGML_TYPE_Q8_0\b""",
    re.VERBOSE,
)


def trim(backend: Path) -> None:
    """`backend` is src/ggml-cuda."""
    for name in _UNUSED:
        (backend / f"{name}.cu").unlink(missing_ok=True)
    for path in (backend / "template-instances").glob("*.cu"):
        lines = path.read_text().splitlines(keepends=True)
        kept = [line for line in lines if not line.startswith("DECL_") or _NEEDED.match(line)]
        if any(map(_NEEDED.match, kept)):
            path.write_text("".join(kept))
        elif path.name.startswith("fattn-vec"):  # CMake lists these by name
            path.write_text("")
        else:
            path.unlink()
    (backend / STAND_INS).write_text("")


def write_stand_ins(backend: Path, library: Path) -> None:
    """Define the C++ functions of ggml's that the trimmed `library` calls and lacks."""
    listing = subprocess.run(
        ["nm", "-D", "--undefined-only", library], check=True, capture_output=True, text=True
    )
    lines = [
        f'extern "C" void {name}() {{ ggml_abort(__FILE__, __LINE__, "gpu-report left out {name}"); }}\n'
        for name in re.findall(r"\b_Z\w*ggml_backend_cuda_context\w*", listing.stdout)
    ]
    if lines:
        (backend / STAND_INS).write_text('#include "ggml.h"\n' + "".join(lines))
