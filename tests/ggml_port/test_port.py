"""The ggml port is right, and each of its faults and edits is what it claims to be."""

import functools
import re
import subprocess
from collections import Counter

import known_faults
import numpy as np
import pytest
from port import Port

from ggml_port import ARCHITECTURES, EDITED, EXCLUDED, PLACE_OF, Program, arch_of_edit, audio_for
from ggml_port.program import HERE, distance
from parity.faults.catalogue import CATALOGUE, KINDS

AGREEMENT = 4e-6  # of two ports in float32
TOKENS = np.random.default_rng(0).integers(0, 290, 40)
SEEDS = range(30)


@pytest.fixture(scope="module")
def program_of(gguf_of):
    @functools.cache
    def program(arch, type="f32"):
        return Program(
            gguf_of(arch, type), (lambda fault: TOKENS) if arch == "qwen3-embedding" else audio_for
        )

    return program


@pytest.fixture(scope="module")
def numpy_taps(program_of):
    @functools.cache
    def port(arch):
        return Port(program_of(arch).path)

    def taps(arch, fault=None):
        mistakes = [known_faults.mistake(fault)] if fault else []
        with np.errstate(all="ignore"):
            found = port(arch).taps(program_of(arch).source_for(fault), *mistakes)
        return {name: tap.reshape(-1, tap.shape[-1]) for name, tap in found.items()}

    return taps


def test_each_fault_of_the_catalogue_is_planted_or_excluded():
    assert sorted([*PLACE_OF, *EXCLUDED]) == sorted(fault.id for fault in CATALOGUE)
    assert set(EXCLUDED) <= {fault.id for fault in (*KINDS["front end"], *KINDS["precision"])}
    assert PLACE_OF.items() <= known_faults.PLACE_OF.items()


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_the_honest_port_equals_the_numpy_port(arch, program_of, numpy_taps):
    *_, expected = numpy_taps(arch).values()
    assert distance(program_of(arch).output(rounding=False), expected) < AGREEMENT


@pytest.mark.parametrize("arch", EDITED)
def test_the_honest_port_reads_f16_weights(arch, program_of):
    assert distance(program_of(arch, "f16").output(), program_of(arch).output()) < 0.01


@pytest.mark.parametrize("fault", PLACE_OF)
def test_a_fault_equals_the_numpy_ports(fault, program_of, numpy_taps):
    arch, tap = PLACE_OF[fault]
    program, expected = program_of(arch), numpy_taps(arch, fault)[tap]
    error = distance(program.output(fault, rounding=False, stop_at=tap), expected)
    assert error < (3e-5 if fault == "gelu-table" else AGREEMENT)  # a table's entry may round the other way
    honest = program.output(input_of=fault, rounding=False, stop_at=tap)
    assert error < distance(honest, expected) / 3


@pytest.mark.parametrize("fault", ["weight-transposed", "weight-scaled", "kernel-reversed", "wrong-weights"])
def test_a_fault_in_weights_can_be_made_in_a_quantized_file(fault, program_of):
    arch, tap = PLACE_OF[fault]
    quantized, exact = (program_of(arch, type).output(fault, stop_at=tap) for type in ("q8_0", "f32"))
    assert distance(quantized, exact) < 0.05
    assert distance(quantized, program_of(arch, "q8_0").output(stop_at=tap)) > 0


def test_a_fault_that_the_model_cannot_have_is_refused(program_of, capfd):
    with pytest.raises(subprocess.CalledProcessError):
        program_of("qwen3-asr").output("rope-base")
    assert "never came to rope-base" in capfd.readouterr().err


def test_an_edit_is_the_same_at_any_type_and_names_the_line_of_its_call(program_of):
    kinds = Counter()
    for seed in SEEDS:
        edit = program_of(arch_of_edit(seed)).truth(seed, rounding=False)
        assert program_of(arch_of_edit(seed), "q8_0").truth(seed) == edit
        file, line = edit.places[0].split(":")
        assert re.findall(r"NODE\((\w+),", (HERE / file).read_text().splitlines()[int(line) - 1]) == [
            edit.operation
        ]
        kinds[edit.kind] += 1
    assert list(kinds.values()) == [len(SEEDS) // 5] * 5


def test_another_operation_changes_the_output_and_a_sum_the_other_way_round_does_not(program_of):
    nothing = {"other operations": set(), "swapped sums": set()}
    for seed in range(45):
        program = program_of(arch_of_edit(seed))
        edit = program.truth(seed) if seed % 5 in (0, 4) else None
        if edit and edit.kind == "operation":
            nothing["other operations"].add(program.changes_nothing(seed))
        elif edit and edit.operation.startswith("ggml_add"):
            nothing["swapped sums"].add(program.changes_nothing(seed))
    assert nothing == {"other operations": {False}, "swapped sums": {True}}
