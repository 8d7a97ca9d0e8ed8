"""``runs-0.2.0.zip`` is part of a ``BIASVAR_RUNS`` directory that release 0.2.0 wrote.

It holds the builtin profile's tables, one network, and an EMBER cache of generated records.
"""

import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from biasvar.datasets import ember
from biasvar.datasets.ember.generated import RecordGenerator
from biasvar.experiments import malware, single_pass
from biasvar.harness import store
from biasvar.harness.run import Run

RUN = Run("builtin")


@pytest.fixture(autouse=True)
def old_runs(tmp_path):
    """Extract the archive to ``BIASVAR_RUNS``, and check afterwards that nothing was recomputed."""
    with zipfile.ZipFile(Path(__file__).with_name("runs-0.2.0.zip")) as archive:
        archive.extractall(tmp_path / "runs")
        yield tmp_path / "runs"
        assert all(
            (tmp_path / "runs" / name).read_bytes() == archive.read(name) for name in archive.namelist()
        )


@pytest.mark.parametrize(
    ("name", "load_table"),
    [
        ("malware/scores", malware.load_scores),
        ("malware/variations", malware.load_variations),
        ("single-pass/digit-variances", single_pass.classifiers.load_digit_variances),
    ],
)
def test_old_table_has_current_columns_and_original_values(name, load_table):
    table, original = load_table(RUN), pd.read_csv(RUN.results_directory / f"{name}.csv")
    assert set(table) >= set(load_table(Run()))
    pd.testing.assert_frame_equal(table.set_axis(original.columns, axis=1), original)


def test_tables_of_sums_do_not_overwrite_old_tables_of_means():
    for name in ("mnist", "latent-space", "adversarial"):
        old, new = ({path.name for path in (r.results_directory / name).glob("*.csv")} for r in (RUN, Run()))
        assert old and new and old.isdisjoint(new)


def test_old_network_loads_without_training():
    weights = load_file(RUN.results_directory / "single-pass/narrow.safetensors")
    assert torch.equal(single_pass.cases.load_network(RUN, "narrow")[1].weight, weights["1.weight"].float())


def test_old_ember_cache_opens(old_runs, tmp_path):
    RecordGenerator(pool=2).write_release(tmp_path, train=6, test=2)
    expected = ember.vectorize(map(json.loads, (tmp_path / "test_features.jsonl").read_text().splitlines()))
    np.testing.assert_array_equal(ember.load("2017", old_runs / "ember").test.read(), expected)


def test_current_format_is_not_migrated():
    for value in (1, 2):
        table = store.load_or_compute_table(
            RUN, "malware/new", {"spread": 0}, lambda v=value: [{"spread": v}]
        )
        assert table.to_dict("records") == [{"spread": 1}]
