"""The default input reaches what a model does only on long inputs."""

import llama_files
import numpy as np
import pytest
import torch
import transformers

import parity
from dumps import Dump
from dumps.traced import arrays
from parity.engines.base import Engine
from parity.settings.job import Job

DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}


def default_input(folder, **flags):
    job = Job.of({"arch": "transformers", "model": str(folder), "dump": "unread.npz"} | flags)
    return arrays.arguments(job.clips(job.reference())[0].source)


def judged(folder, given, flags=None, **otherwise):
    """transformers itself is the engine, with these settings changed."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **otherwise)
    logits = model(**{name: torch.from_numpy(each) for name, each in given.items()}).logits.detach()
    return parity.run(
        arch="transformers", model=str(folder), dump={"output": logits}, cause_budget=0, **flags or {}
    )


@pytest.mark.parametrize(
    ("family", "settings", "without"),
    [
        ("mistral", {"sliding_window": 200}, {"sliding_window": None}),
        (
            "llama",
            {"rope_parameters": DYNAMIC, "max_position_embeddings": 2048},
            {"max_position_embeddings": 8192},
        ),
    ],
)
def test_an_engine_without_the_feature_fails(tmp_path, family, settings, without):
    given = default_input(llama_files.seeded_model(tmp_path, family, **settings))
    assert given["input_ids"].size < 250 and ("position_ids" in given) == (family == "llama")
    assert judged(tmp_path, given).passed and not judged(tmp_path, given, **without).passed


def test_a_window_out_of_reach_is_inconclusive_and_says_what_would_reach_it(tmp_path):
    given = default_input(llama_files.seeded_model(tmp_path, "mistral", sliding_window=4096))
    with pytest.raises(parity.ParityError, match="--signal tokens:4104"):
        judged(tmp_path, given)
    assert "left out: sliding-window" in str(judged(tmp_path, given, {"leave_out": "sliding-window"}))


def test_a_sweep_finds_the_shortest_input_that_shows_a_lost_window(tmp_path):
    folder = llama_files.seeded_model(tmp_path, "mistral", sliding_window=20)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, sliding_window=None)

    class Windowless(Engine):
        def run(self, sources, *, tapped=True):
            ids = (torch.from_numpy(arrays.arguments(each)["input_ids"]) for each in sources)
            return [Dump({"output": np.asarray(model(each).logits.detach()[0])}) for each in ids]

    report = parity.run(
        arch="transformers",
        model=str(folder),
        engine=Windowless(),
        sweep=True,
        signal="tokens:5",
        cause_budget=0,
    )
    assert "shortest input found to show it: tokens:21" in str(report)
