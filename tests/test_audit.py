"""An audit of a healthy step finds nothing and changes nothing, alone or with other tools."""

import contextlib
import copy
import gc
import json
import threading

import lowtide
import pytest
import torch
import torch.nn.functional as F
from audit_faults import gradients, planted, scaled
from harness import MIB, Tower, inside, peak_of, replay_forced, state_of
from torch import nn

pytestmark = pytest.mark.cpu


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2), nn.Dropout(0.1)
        )
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
        self.rnn, self.table = nn.GRU(8, 8, batch_first=True), nn.Embedding(9, 8)

    def forward(self, images, labels):
        x = F.interpolate(self.stem(images), scale_factor=1.5, mode="bilinear")
        x = self.rnn(self.encoder(x.flatten(2).mT[:, :9] + self.table.weight))[0]
        return F.cross_entropy(x[:, -1] @ self.table(torch.arange(9)).T, labels)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_a_healthy_step_has_no_finding_and_the_plain_results(autocast, options):
    def train(block):
        torch.manual_seed(0)
        model = Mixed()
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        with block:
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                loss = model(torch.randn(4, 3, 12, 12), torch.randint(9, (4,)))
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        return state_of(model), torch.get_rng_state()

    audit = lowtide.audit()
    torch.testing.assert_close(train(audit), train(contextlib.nullcontext()))
    assert audit.findings == [] and audit.checked > 300
    assert audit.unchecked["aten.bernoulli_.float"] == 5


def test_a_model_can_be_exported_under_an_audit():
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    with lowtide.audit() as audit:
        assert torch.equal(torch.export.export(layer, (x,)).module()(x), layer(x))
    assert audit.findings == [] and audit.checked > 0


ILL_CONDITIONED = {
    "a sum that cancels": lambda x: torch.cat([x, -x.flip(0)]).mul(1e4).sum(0),
    "a large mean": lambda x: F.layer_norm(x + 1e4, (64,)),
    "a threshold that rounds": lambda x: x.clamp(min=0.1) == 0.1,
    "ties": lambda x: x.relu().round().topk(9).indices,
    "a saturated tail": lambda x: F.gelu(x / 9 - 6),
    "confident logits": lambda x: (x * 50).log_softmax(-1),
    "equal terms": lambda x: x[0].index_add(
        0, torch.zeros(10**5).long(), torch.full((10**5,), 0.1)
    ),
    "overflow": lambda x: (x * 1e25).norm() + (x * 1e25).exp(),
    "masks": lambda x: x.masked_fill(x > -1, torch.finfo().min).mul(2).softmax(-1),
    "NaNs": lambda x: (x.log() @ x.T).max(-1),
    "a singular system": lambda x: torch.linalg.solve(x[:, :8] @ x[:8], x),
}


@pytest.mark.parametrize("name", ILL_CONDITIONED)
def test_bad_conditioning_is_not_the_kernels_fault(name):
    x = torch.randn(64, 64)
    with lowtide.audit() as audit:
        ILL_CONDITIONED[name](x)
    assert audit.findings == [] and audit.checked


def test_what_has_no_reference_is_never_counted_as_passed():
    calls = []

    @torch.library.custom_op("audit_test::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x * 2

    x, wide = torch.ones(4), torch.ones(4, dtype=torch.float64)
    with lowtide.audit() as audit:
        double(x), torch.rand(4), wide.exp(), x.to_sparse()
    assert (audit.checked, sum(audit.unchecked.values()), calls) == (0, 4, [1])
    reasons = {it["op"]: it["reason"] for it in json.loads(audit.to_json())["unchecked"]}
    assert reasons["aten.rand.default"] == "random"


def test_memory_grows_by_one_op_not_by_the_step():
    def growth(depth):
        model, x = Tower(depth), torch.randn(1024, 64)
        model.train_on(x)
        audited = peak_of(inside(lowtide.audit(), model.train_on, x))
        return audited - peak_of(lambda: model.train_on(x))

    # The largest op has three tensors of 1 MiB. They are copied in float64, and it runs twice.
    assert growth(8) <= growth(2) + MIB < 10 * MIB


def test_a_whole_models_update_is_checked_a_few_tensors_at_a_time():
    weights, steps = ([torch.ones(2**22) for _ in range(6)] for _ in range(2))
    audit = lowtide.audit()
    all_in_float64 = 2 * sum(it.nbytes for it in weights + steps)
    assert peak_of(inside(audit, torch._foreach_add_, weights, steps)) < 0.6 * all_in_float64
    assert audit.checked == 3 and all(weight.eq(2).all() for weight in weights)


@pytest.mark.parametrize("order", ["audit first", "budget first", "attached"])
def test_under_a_budget_replays_are_repaired_and_copies_are_not_charged(order):
    model, x = Tower(6, dropout=0), torch.randn(512, 64)
    healthy = copy.deepcopy(model)
    limit = int(0.6 * peak_of(lambda: healthy.train_on(x)))
    only = None if order == "audit first" else "aten.gelu"
    audit, budget = lowtide.audit(repair=True, only=only), lowtide.Budget(extra=limit)
    blocks = {"audit first": [audit, budget], "budget first": [budget, audit], "attached": [audit]}
    with planted("gelu", scaled(1.01)), contextlib.ExitStack() as stack:
        if order == "attached":
            stack.callback(budget.attach(model).remove)
        for block in blocks[order]:
            stack.enter_context(block)
        model.train_on(x)
    assert budget.last.recomputed_ops > 0 and budget.last.peak_bytes <= limit
    assert [it.op for it in audit.findings] == ["aten.gelu.default"]
    assert audit.findings[0].count > 6
    torch.testing.assert_close(state_of(model), state_of(healthy), rtol=1e-4, atol=1e-7)


def test_a_module_checkpoint_under_a_budget_is_no_finding():
    model, x = Tower(2), torch.randn(64, 64, requires_grad=True)
    with replay_forced(), lowtide.audit() as audit, lowtide.Budget(extra="min"):
        for is_reentrant in (False, True):
            torch.utils.checkpoint.checkpoint(model, x.sin(), use_reentrant=is_reentrant).backward()
    assert audit.findings == []


def test_one_block_around_a_loop_audits_every_nth_update():
    layer, costs = nn.Linear(4, 4), []
    optimizer = torch.optim.SGD(layer.parameters())
    with lowtide.audit(every=3) as audit:
        for _ in range(8):
            layer(torch.ones(4)).sum().backward()
            optimizer.step()
            costs.append(audit.checked - sum(costs))
    assert [cost > 0 for cost in costs] == [True, True, False, False, True, False, False, True]


def test_a_long_audit_keeps_no_graph_alive():
    def regions():
        return sum(type(it).__name__ == "Followed" for it in gc.get_objects())

    x = torch.randn(4, requires_grad=True)
    with lowtide.audit():
        for is_reentrant in (False, True) * 5:
            torch.utils.checkpoint.checkpoint(
                torch.sin, x, use_reentrant=is_reentrant
            ).sum().backward()
        assert regions() == 0


def test_findings_are_printed_once(capsys):
    audit = lowtide.audit()
    for is_faulty in (False, False, True, True):
        with planted("mm", scaled(2 if is_faulty else 1)), audit:
            gradients(4)
    first, second, *finding = capsys.readouterr().err.splitlines()
    assert first.startswith("lowtide audit: no findings;")
    assert second.startswith("lowtide audit: 1 finding;") and len(finding) <= 5


def test_other_threads_are_left_alone():
    with planted("mm", scaled(2)), lowtide.audit() as audit:
        (thread := threading.Thread(target=gradients, args=(4,))).start()
        thread.join()
    assert (audit.findings, audit.checked) == ([], 0)


def test_an_exception_passes_through_and_the_hooks_come_off():
    def hooks():
        module, context = torch.utils.checkpoint, torch.autograd.function.BackwardCFunction
        owners = (
            module._checkpoint_hook,
            module._recomputation_hook,
            module.CheckpointFunction,
            context,
        )
        return [dict(vars(owner)) for owner in owners]

    before = hooks()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"), lowtide.audit():
        torch.utils.checkpoint.checkpoint(torch.mm, *torch.ones(2, 2, 3), use_reentrant=False)
    assert hooks() == before


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"repair": nn.ReLU()}, "takes no model"),
        ({"every": 0}, "from 1 up"),
        ({"every": 2.5}, "whole number"),
        ({"only": "aten.matmull"}, "no op or autograd Function called 'aten.matmull'"),
        ({"ignore": [nn.ReLU]}, "ignore takes ops, Function classes"),
    ],
)
def test_bad_options_are_explained(options, words):
    with pytest.raises((TypeError, ValueError), match=f"(?s)(?=.*help:).*{words}"):
        lowtide.audit(**options)


def test_an_audit_cannot_be_entered_twice_at_once():
    with lowtide.audit() as audit, pytest.raises(RuntimeError, match="already open"), audit:
        pass
