"""The table of private names and patches is whole, and patches come off in any order."""

import contextlib
import itertools
from pathlib import Path

import lowtide
import private_names
import pytest
import torch
from harness import pytorch_state
from lowtide._compat import patches, table


def test_this_pytorch_has_every_name():
    expected = {"CUDA": torch.backends.cuda.is_built(), "MPS": torch.backends.mps.is_built()}
    features = [it for it in table.FEATURES if expected.get(it.title, True)]
    assert {it.title: name for it in features if (name := it.first_missing())} == {}


def test_every_private_name_in_the_source_is_listed():
    names = [name for it in table.FEATURES for name in (it.names + " " + it.newer_names).split()]
    listed = [f"{table.dotted(name)}." for name in names]

    def is_listed(name):
        return any(it.startswith(f"{name}.") or name.startswith(it) for it in listed)

    assert {it for it in private_names.used() if not is_listed(it[0])} == set()


def test_the_support_page_lists_every_patch():
    rows = []
    for feature in (*table.FEATURES, *table.ESTIMATE_TRAINERS):
        for purpose, group in itertools.groupby(feature.patches, lambda patch: patch.purpose):
            names = dict.fromkeys(f"`{it.target.rpartition(':')[2]}`" for it in group)
            rows.append(f"| {feature.title} | {', '.join(names)} | {purpose} |\n")
    expected = f"| --- | --- | --- |\n{''.join(rows)}\n"
    assert expected in (Path(__file__).parents[1] / "docs/support.md").read_text(), expected


def test_features_that_patch_one_name_may_end_in_any_order():
    features, before = (table.ENGINE, table.UNHOOKED_PROFILE, table.ESTIMATE), pytorch_state()
    for order in itertools.permutations(range(3)):
        blocks = [contextlib.ExitStack() for _ in features]
        for block, feature in zip(blocks, features, strict=True):
            block.enter_context(patches.installed(feature))
        for index in order:
            assert pytorch_state() != before
            blocks[index].close()
        assert pytorch_state() == before


def test_another_librarys_patch_over_ours_stays_and_works(monkeypatch):
    real, calls = torch.autograd._engine_run_backward, []
    with lowtide.Budget():
        ours = torch.autograd._engine_run_backward
        theirs = lambda *args, **kwargs: calls.append(1) or ours(*args, **kwargs)  # noqa: E731
        monkeypatch.setattr(torch.autograd, "_engine_run_backward", theirs)
    with lowtide.Budget():
        torch.ones(1, requires_grad=True).sin().backward()
    assert (torch.autograd._engine_run_backward, calls) == (theirs, [1])
    monkeypatch.undo()
    with lowtide.Budget():
        pass
    assert torch.autograd._engine_run_backward is real


@pytest.mark.parametrize("parent", ["generic", "backend"])
def test_a_precision_that_was_inherited_is_still_inherited_after_a_replay(parent, monkeypatch):
    is_cuda = torch.get_default_device().type == "cuda"
    backend = torch.backends.cudnn if is_cuda else torch.backends.mkldnn
    matmul = (torch.backends.cuda if is_cuda else backend).matmul
    holder = torch.backends if parent == "generic" else backend
    monkeypatch.setenv("LOWTIDE_FORCE_REPLAY", "1")
    x = torch.randn(64, 64, requires_grad=True)
    try:
        with lowtide.Budget() as budget:
            matmul.fp32_precision = "ieee"
            loss = (x @ x).sin().sum()
            matmul.fp32_precision, holder.fp32_precision = "none", "tf32"
            loss.backward()
        assert budget.last.recomputed_ops > 0 and matmul.fp32_precision == "tf32"
    finally:
        holder.fp32_precision = "none"
    assert (backend.fp32_precision, matmul.fp32_precision) == ("none", "none")
