import threading

import numpy as np
import pytest
import torch
from batches import DEVICE, Batch, launches

import weft_attn
from weft_attn import telemetry
from weft_attn.kernels.runtime import launch
from weft_attn.kernels.runtime.timer import BEGIN, END, LAUNCHES, RING_SIZE, SAVED_BYTES, SPLITS
from weft_attn.telemetry import _contained, _recorder
from weft_attn.telemetry._rings import Rings
from weft_attn.telemetry._series import Launches, SeriesTotals

SERIES = telemetry.Series("decode", "portable")


def test_each_launch_is_counted_once_and_idle_ones_are_not():
    def counts():
        return np.array([launches("plan"), launches("decode"), launches("prefill") + launches("prefill", "hopper")])

    before = counts()
    Batch("paged", [(1, 20), (30, 30)]).run()
    Batch("paged", [(30, 30)]).run()
    Batch("paged", [(1, 20)] * 12).run()
    assert (counts() - before).tolist() == [3, 2, 2]
    assert telemetry.snapshot().latencies[SERIES].mean > 0


def work(kernel):
    """The bytes, FLOPs and split-K parts so far, of both tiers."""
    telemetry.flush()
    tiers = [activity for series, activity in telemetry.snapshot().activity.items() if series.kernel == kernel]
    sizes = [measured for activity in tiers for measured in activity.sizes.values()]
    return np.array([sum(m.bytes for m in sizes), sum(m.flops for m in sizes), sum(a.split_parts for a in tiers)])


@pytest.mark.parametrize(
    ("kernel", "lengths", "options", "keys", "pairs"),
    [
        ("decode", [(1, 20), (2, 50)], {}, 70, 20 + 49 + 50),
        ("decode", [(1, 90)], {"window": (9, 0)}, 10, 10),
        ("prefill", [(30, 40)], {}, 40, sum(range(11, 41))),
    ],
)
def test_bytes_and_flops_follow_from_the_lengths(kernel, lengths, options, keys, pairs):
    heads, kv_heads, dim, tokens = 4, 2, 16, sum(queries for queries, _ in lengths)
    batch = Batch("paged", lengths, heads=heads, kv_heads=kv_heads, dim=dim, dtype=torch.float16)
    before = work(kernel)
    batch.run(causal=True, **options)
    moved, flops, _ = work(kernel) - before
    assert moved == 2 * dim * (2 * tokens * heads + 2 * keys * kv_heads)
    assert flops == 4 * dim * heads * pairs


@pytest.mark.parametrize(("splits", "parts"), [(1, 0), (2, 2)])
def test_split_parts_are_counted(splits, parts):
    before = work("decode")
    Batch("paged", [(1, 600)], heads=2, kv_heads=1).run(num_splits=splits)
    assert (work("decode") - before)[2] == parts


def totals_of(*samples, lost=0):
    totals = SeriesTotals()
    for sample in samples:
        totals.add(Launches(1, 0, 0, np.array(sample, dtype=float)[:, None]))
    totals.add(Launches(lost, 0, 0, np.empty((3, 0))))
    return totals


def test_a_sample_falls_in_the_first_bucket_that_holds_it():
    totals = totals_of((1e-6, 0, 0), (2e-6, 1, 0), (2.1e-6, 1e12, 0), (9.0, 0, 0), lost=3)
    histogram = totals.latency()
    assert (*histogram.counts[:2], histogram.counts[-1], histogram.count) == (2, 1, 1, 4)
    assert histogram.seconds == pytest.approx(9.0000051)
    assert (totals.dropped(), totals.activity().launches) == (3, 7)


@pytest.mark.parametrize(
    ("moved", "flops", "size"),
    [(0, 0, "unknown"), (1e7, 3e9, "small"), (2e7, 0, "medium"), (1, 4e10, "large"), (2e9, 1, "huge")],
)
def test_the_size_class_goes_by_the_larger_cost(moved, flops, size):
    totals = totals_of((1.0, moved, flops), (1.0, moved, flops))
    assert totals.activity().sizes == {size: (totals.latency(), 2 * moved, 2 * flops)}


def test_a_days_flops_do_not_overflow():
    assert totals_of(*[(1.0, 0, 2**62)] * 16).activity().sizes["huge"].flops == 2**66


def test_overrun_and_spoiled_samples_are_told_apart_from_measured_ones():
    rings, size = Rings(torch.device("cpu")), RING_SIZE.value
    state, ring = rings.timers[SERIES]
    ring[:], ring[5, 0] = torch.tensor([1000, 7, 8]), -1
    state[[LAUNCHES.value, BEGIN.value, END.value, SPLITS.value]] = torch.tensor([size + 10, 5000, 7000, 6])
    ((series, (total, parts, _, samples)),) = rings.take()
    assert (series, total, parts, samples.shape) == (SERIES, size + 10, 6, (3, size - 1))
    assert samples[:, -2:].tolist() == [[1e-6, 2e-6], [7, 7], [8, 8]]
    assert not list(rings.take())


def test_a_running_launch_is_taken_once_it_has_finished():
    rings = Rings(torch.device("cpu"))
    state, ring = rings.timers[SERIES]
    ring[:2] = torch.tensor([[1000, 1, 2], [0, 3, 4]])
    state[[LAUNCHES.value, BEGIN.value, END.value, SPLITS.value]] = torch.tensor([2, 5000, 4000, 6])
    ((_, first),) = rings.take()
    state[END.value], state[SPLITS.value] = 8000, 10
    ((_, second),) = rings.take()
    assert (first.total, first.split_parts, first.samples.T.tolist()) == (1, 6, [[1e-6, 1, 2]])
    assert (second.total, second.split_parts, second.samples.T.tolist()) == (1, 4, [[3e-6, 3, 4]])


@pytest.mark.parametrize("tier", ["portable", "hopper"])
def test_saved_bytes_are_added_up_once(monkeypatch, tier):
    device, series = torch.device("cpu"), telemetry.Series("decode", tier)
    monkeypatch.setattr(_recorder, "_rings", {device: Rings(device)})
    monkeypatch.setattr(_recorder, "_totals", _recorder.defaultdict(SeriesTotals))
    state, _ = _recorder.timer(device, *series)
    for count, saved in enumerate((5 << 32, 5 << 32, 7 << 32), start=1):
        state[LAUNCHES.value], state[SAVED_BYTES.value] = count, saved
        assert [telemetry.snapshot().activity[series].saved_bytes for _ in range(2)] == [saved, saved]


def test_a_process_that_nobody_reads_loses_no_sample(monkeypatch):
    device = torch.device("cpu")
    monkeypatch.setattr(_recorder, "_rings", {device: Rings(device)})
    monkeypatch.setattr(_recorder, "_totals", _recorder.defaultdict(SeriesTotals))
    monkeypatch.setattr(_recorder, "_DRAIN_SECONDS", -1)
    state, _ = _recorder.timer(device, *SERIES)
    for more in 1024, 3072, 1, 1023, 3072:
        state[LAUNCHES.value] += more
        _recorder.drain(device)
    snapshot = telemetry.snapshot()
    assert (snapshot.latencies[SERIES].count, snapshot.dropped) == (8192, 0)


@pytest.mark.parametrize("part", ["__init__", "backlog", "copy_out"])
def test_a_fault_in_the_rings_costs_one_warning_and_no_call(monkeypatch, caplog, part):
    def fail(*arguments):
        raise torch.OutOfMemoryError("planted")

    for name, fresh in {"_rings": {}, "_untimed": set(), "_DRAIN_SECONDS": -1}.items():
        monkeypatch.setattr(_recorder, name, fresh)
    monkeypatch.setattr(_contained, "_said", set())
    monkeypatch.setattr(Rings, part, fail)
    for _ in range(2):
        Batch("dense", [(1, 20)], heads=1, kv_heads=1).check()
    (message,) = caplog.messages
    assert message.startswith("Weft cannot") and message.endswith("OutOfMemoryError: planted")


@pytest.mark.gpu
def test_a_reader_fetches_the_last_launches_and_disturbs_no_capture(monkeypatch):
    arguments = Batch("dense", [(1, 20)]).arguments
    weft_attn.attention(*arguments)
    before = launches("decode")
    monkeypatch.setattr(_recorder, "_DRAIN_SECONDS", np.inf)
    monkeypatch.setattr(_recorder, "_IDLE_SECONDS", -1)
    for _ in range(3):
        weft_attn.attention(*arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = weft_attn.attention(*arguments)
        reader = threading.Thread(target=_recorder.catch_up)
        reader.start()
        reader.join()
    torch.cuda.synchronize()
    assert telemetry.snapshot().activity[SERIES].launches == before + 3
    graph.replay()
    assert torch.equal(out, weft_attn.attention(*arguments))


def test_peaks_are_known_only_for_one_model_of_gpu(monkeypatch):
    def peaks(*of_devices):
        devices = {index: Rings(torch.device("cpu")) for index in range(len(of_devices))}
        for rings, known in zip(devices.values(), of_devices, strict=True):
            rings.peaks = known
        monkeypatch.setattr(_recorder, "_rings", devices)
        return telemetry.snapshot().peaks

    one, other = telemetry.Peaks(1, 2), telemetry.Peaks(3, 4)
    assert [peaks(), peaks(one, one), peaks(one, other), peaks(one, None)] == [None, one, None, None]


def test_the_recorder_listens_for_compilations_once(monkeypatch):
    monkeypatch.setattr(launch, "compile_listeners", [])
    for _ in range(2):
        monkeypatch.setattr(_recorder, "_rings", {})
        _recorder.timer(torch.device(DEVICE), "decode")
    assert launch.compile_listeners == [_recorder.count_compilation]


def test_metrics_can_be_turned_off(monkeypatch):
    monkeypatch.setattr(_recorder, "_rings", {})
    monkeypatch.setattr(_recorder, "enabled", lambda: False)
    before = launches("decode")
    Batch("dense", [(1, 20)]).check()
    assert launches("decode") == before
    assert _recorder.timer(torch.device(DEVICE), "decode") is None


def test_compilations_are_told_apart_by_readiness(monkeypatch, caplog):
    monkeypatch.setattr(_recorder, "_compilations", {})
    monkeypatch.setattr(_recorder, "_ready", False)
    _recorder.count_compilation("decode", 1.5)
    _recorder.count_compilation("decode", 0.5)
    telemetry.mark_ready()
    _recorder.count_compilation("decode", 4.0)
    assert telemetry.snapshot().compilations == {("decode", "warmup"): (2, 2.0), ("decode", "serving"): (1, 4.0)}
    assert caplog.messages == ["Requests waited 4.0 s for Weft to compile a variant of decode that warm-up missed"]


def test_scratch_is_released_with_its_owner(monkeypatch):
    class Owner: ...

    monkeypatch.setattr(_recorder, "_scratch", _recorder.WeakKeyDictionary())
    first, second = Owner(), Owner()
    _recorder.track_scratch(first, 100)
    _recorder.track_scratch(second, 20)
    assert telemetry.snapshot().scratch_bytes == 120
    with _recorder._lock:  # the collector may run at any time
        del first
    assert telemetry.snapshot().scratch_bytes == 20


def test_layers(monkeypatch):
    monkeypatch.setattr(_recorder, "_layers", None)
    telemetry.set_layers(served=3, total=4)
    with pytest.raises(ValueError, match="served=5 and total=4"):
        telemetry.set_layers(5, 4)
    assert telemetry.snapshot().layers == (3, 4)
