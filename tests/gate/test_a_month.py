"""A team's first month with a gate, which is red exactly when it should be."""

import shutil

import pytest
import soundfile
from gates import CASE, PORT
from port import MISTAKES, Mistake

TANH = Mistake(MISTAKES["tanh-gelu"])
GAIN = Mistake({"output": lambda x: x * 1.01}, at="ln_post_out")
BUG = Mistake({"output": lambda x: x * 1.002}, at="proj_out")


@pytest.mark.slow
def test_a_month(project, engine, computed, speech, gguf_of):
    case = CASE | {"command": PORT, "cause_budget": 0}

    def change(**keys):
        case.update(keys)
        project.write(case)

    def frozen(*flags):
        computed.clear()
        outcome = project.freeze(*flags)
        assert outcome.status == 0, outcome.out + outcome.err
        assert project.gate().status == 0
        return outcome.out

    # Freeze.
    shutil.rmtree(project.folder / "parity.goldens")
    change()
    assert project.gate().status == 2
    assert "a new case" in frozen()

    # Add a clip: the first is still judged, and only the second is computed.
    for name, length in (("b.wav", 9000), ("c.wav", 7000)):
        soundfile.write(project.folder / name, speech[-length - 20_000 : -20_000], 16_000)
    change(audio=["a.wav", "b.wav"])
    outcome = project.gate()
    assert outcome.status == 2
    assert [each["verdict"] for each in outcome.report["cases"]] == ["pass", "inconclusive"]
    assert "added b.wav" in frozen() and computed == [9000]

    # Reorder.
    before = project.goldens()
    change(audio=["b.wav", "a.wav"])
    assert project.gate().status == 0
    assert "asr: unchanged" in frozen() and computed == [] and project.goldens() == before

    # The engine takes a faster GELU, and the team allows it.
    engine.mistakes = [TANH]
    assert project.gate().status == 1
    assert "unchanged" in project.freeze().out and project.gate().status == 1
    change(allow=["tanh-gelu"])
    assert project.gate().status == 2
    assert "allow has changed from none to ['tanh-gelu']" in frozen()

    # It takes a gain, which they accept; then they reword the reason.
    engine.mistakes = [TANH, GAIN]
    assert project.gate().case["first_bad"] == "ln_post_out"
    change(accept={"tap": "ln_post_out", "reason": "a gain"})
    assert "deviated in ln_post_out)" in frozen()
    before = project.goldens()
    change(accept={"tap": "ln_post_out", "reason": "a gain that the decoder undoes"})
    outcome = project.gate()
    assert outcome.status == 0 and "a gain that the decoder undoes" in outcome.out
    assert "unchanged" in frozen() and project.goldens() == before

    # A bug comes in after the accepted tap. Refreezing for a new clip does not bless it.
    engine.mistakes = [TANH, GAIN, BUG]
    change(audio=["b.wav", "a.wav", "c.wav"])
    assert (project.gate().status, project.gate().case["first_bad"]) == (1, "proj_out")
    outcome = project.freeze()
    assert outcome.status == 1 and "first bad tap proj_out" in outcome.out
    assert project.goldens() == before and project.gate().status == 1
    engine.mistakes = [TANH, GAIN]
    assert "added c.wav" in frozen() and computed == [7000]

    # Requantize. The engine's own output moves with the weights, which takes the flag.
    shutil.copy(gguf_of("qwen3-asr", "q8_0"), project.folder / "model.gguf")
    assert (project.gate().status, project.freeze().status) == (1, 1)
    said = frozen("--accept-changes")
    assert "as q8_0, not f32" in said and "took in a change of the engine's own output" in said
    engine.mistakes = [TANH, GAIN, BUG]
    assert project.gate().case["first_bad"] == "proj_out"
