"""The check of order between streams, on programs that are plain PyTorch."""

import mockcuda
import pytest
import torch


@pytest.fixture
def side():
    """A stream with nothing to wait for, and no cached block."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.Stream()


def on(stream, function, *args):
    with torch.cuda.stream(stream):
        return function(*args)


def settled(*shape):
    x = torch.ones(shape, device="cuda")
    torch.cuda.synchronize()
    return x


def poll(thing):
    while not thing.query():
        pass


def poll_while_working(stream):
    event, x = stream.record_event(), torch.ones(1, device="cuda")
    while not event.query():
        x.zero_()


def through_a_third_stream(stream):
    third = torch.cuda.Stream()
    third.wait_stream(stream)
    torch.cuda.current_stream().wait_stream(third)


def free_a_segment(stream):
    torch.empty(2**25, device="cuda")
    torch.cuda.empty_cache()


ORDERING = {
    "wait_stream": lambda side: torch.cuda.current_stream().wait_stream(side),
    "event.wait": lambda side: side.record_event().wait(),
    "event.synchronize": lambda side: side.record_event().synchronize(),
    "stream.synchronize": lambda side: side.synchronize(),
    "device synchronize": lambda side: torch.cuda.synchronize(),
    "item on that stream": lambda side: on(side, lambda: torch.ones(1, device="cuda").item()),
    "polling an event": lambda side: poll(side.record_event()),
    "polling the stream": poll,
    "polling while working": poll_while_working,
    "a third stream": through_a_third_stream,
    "cudaFree": free_a_segment,
}
NOT_ORDERING = {
    "nothing": lambda side: None,
    "the reverse wait": lambda side: side.wait_stream(torch.cuda.current_stream()),
    "an event that nobody waits for": lambda side: side.record_event(),
    "an event never recorded": lambda side: torch.cuda.Event().wait(),
    "one query of an event": lambda side: side.record_event().query(),
    "one query of the stream": lambda side: side.query(),
    "item on this stream": lambda side: torch.ones(1, device="cuda").item(),
    "cudaMalloc": lambda side: torch.empty(2**25, device="cuda"),
    "a sort on that stream": lambda side: on(side, lambda: torch.ones(9, device="cuda").sort()),
}


@pytest.mark.parametrize("between", [*ORDERING, *NOT_ORDERING])
def test_a_read_needs_a_wait_for_the_write(side, between):
    x = settled(8)
    made = on(side, torch.sin, x)
    (ORDERING | NOT_ORDERING)[between](side)
    made.cos()
    race = (
        "aten.cos.default reads on stream 0 what "
        f"aten.sin.default writes on stream {side.cuda_stream:#x}, with no wait"
    )
    assert mockcuda.take_races() == ([] if between in ORDERING else [race])


def test_an_event_covers_only_the_work_before_it(side):
    x = settled(8)
    early, event, late = on(side, torch.sin, x), side.record_event(), on(side, torch.tanh, x)
    event.wait()
    torch.add(early, late)
    (race,) = mockcuda.take_races()
    assert "aten.tanh.default" in race


def test_a_side_stream_does_not_wait_for_the_default_one(side):
    on(side, torch.cos, torch.ones(8, device="cuda"))
    assert len(mockcuda.take_races()) == 1


PAIRS = {
    "two reads": (torch.sin, torch.cos, False),
    "write after read": (torch.sin, torch.Tensor.zero_, True),
    "two writes": (torch.Tensor.zero_, torch.Tensor.zero_, True),
    "an out argument": (lambda x: torch.rand(x.shape, out=x), torch.sin, True),
    "a list": (lambda x: torch._foreach_neg_([x]), torch.sin, True),
    "a product": (torch.Tensor.zero_, lambda x: x @ x, True),
    "a copy on the device": (torch.Tensor.zero_, torch.clone, True),
    "a copy to the host": (torch.Tensor.zero_, torch.Tensor.cpu, True),
    "item": (torch.Tensor.zero_, lambda x: x[0, 0].item(), True),
    "a copy of the storage": (torch.Tensor.zero_, lambda x: x.untyped_storage().clone(), True),
    "a view": (torch.Tensor.zero_, lambda x: x.t()[1:], False),
    "other rows": (lambda x: x[:4].zero_(), lambda x: x[4:].sin(), False),
    "one shared row": (lambda x: x[:5].zero_(), lambda x: x[4:].sin(), True),
    "other columns": (lambda x: x[:, :4].zero_(), lambda x: x[:, 4:].sin(), False),
    "one shared column": (lambda x: x[1:, :5].zero_(), lambda x: x[:, 4:].sin(), True),
}


@pytest.mark.parametrize("pair", PAIRS)
def test_accesses_race_if_they_share_a_byte_and_one_writes(side, pair):
    first, second, races = PAIRS[pair]
    x = settled(8, 8)
    on(side, first, x)
    second(x)
    assert bool(mockcuda.take_races()) == races


@pytest.mark.parametrize("waits", [False, True])
def test_a_trip_through_pinned_memory(side, waits):
    x, pinned = settled(8), torch.zeros(8, device="cpu", pin_memory=True)
    on(side, pinned.copy_, x, True)
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    pinned.cuda(non_blocking=True)
    assert bool(mockcuda.take_races()) != waits


@pytest.mark.parametrize("cure", [None, "record_stream", "wait_stream"])
def test_a_block_that_is_handed_out_again(side, cure):
    x = settled(1024)
    address = x.data_ptr()
    on(side, torch.sin, x)
    if cure == "record_stream":
        x.record_stream(side)
    if cure == "wait_stream":
        torch.cuda.current_stream().wait_stream(side)
    del x
    others = [torch.ones(1024, device="cuda") for _ in range(200)]
    assert (address in {it.data_ptr() for it in others}) == (cure != "record_stream")
    assert len(mockcuda.take_races()) == (cure is None)


def test_the_allocators_own_queries_order_nothing(side):
    x = settled(8)
    made = on(side, torch.sin, x)
    x.record_stream(side)
    del x
    for _ in range(200):
        torch.ones(8, device="cuda")
    made.cos()
    assert len(mockcuda.take_races()) == 1


@pytest.mark.parametrize("missing", [None, "fork", "join"])
def test_two_towers_forward_and_backward(side, missing):
    main = torch.cuda.current_stream()
    left, right = (torch.nn.Linear(8, 8, device="cuda") for _ in range(2))
    for _ in range(3):
        x = torch.randn(4, 8, device="cuda")
        if missing != "fork":
            side.wait_stream(main)
        x.record_stream(side)
        a, b = on(side, lambda x: left(x).tanh(), x), right(x).tanh()
        if missing != "join":
            main.wait_stream(side)
        a.record_stream(main)
        (a * b).sum().backward()
        torch.optim.SGD([*left.parameters(), *right.parameters()]).step()
    assert bool(mockcuda.take_races()) == (missing is not None)
