"""The planner's items, read back from its queues."""

import random
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import accumulate, pairwise, zip_longest

import pytest
import triton.language as tl
from batches import Batch, has_halves, ints, split_parts

import weft_attn
from weft_attn.kernels.planner import kernel
from weft_attn.kernels.planner.schedule import Capacity, Schedule, SubBatch
from weft_attn.kernels.tiles.band import Band
from weft_attn.kernels.tiles.config import Tiling
from weft_attn.kernels.tiles.items import BUSY_PROGRAMS, HEADER_SIZE, ITEM_SIZE, SMS, SPLIT_ITEMS, Item, Lengths, Queue

TILING = Tiling(kv_heads=2, group=4, rows=16, heads=4, keys=64)


def run_planner(lengths, schedules, left=None):
    """A queue for each schedule, with room for one item more than it claims, and the batch's capacity."""
    queries, keys = zip(*lengths, strict=True)
    capacity = Capacity(len(lengths), sum(queries), max(keys))
    queues = [
        Queue(ints([-7] * HEADER_SIZE.value), ints([[-7] * ITEM_SIZE.value] * (each.items(capacity) + 1)))
        for each in schedules
    ]
    plan = kernel.prepare(Band(left, 0, None, tl.constexpr(False)), schedules, False, None, False)
    offsets, buffers = ints([0, *accumulate(queries)]), [SubBatch(queue, None) for queue in queues]
    plan(len(keys), offsets, ints(keys), Lengths(), capacity, buffers)
    return queues, capacity


def programs_of(lengths, schedule, left=None, beside=None):
    """Each busy program's items, which must fit in the capacity that the schedule claims."""
    (*_, queue), capacity = run_planner(lengths, [beside, schedule] if beside else [schedule], left)
    items = queue.items
    assert (items[-1] == -7).all()
    busy = int(queue.header[BUSY_PROGRAMS.value])
    assert busy <= schedule.programs(capacity) or schedule.segment_programs
    table = [Item(*fields) for fields in items.tolist()]
    programs = [[item] for item in table[: min(busy, schedule.programs(capacity))]]
    for program in programs:
        while program[-1].successor:
            program.append(table[program[-1].successor])
    first_items = table[: int(queue.header[SPLIT_ITEMS.value])]
    assert all(item in first_items for program in programs for item in program if item.slot > item.first_slot)
    slots = [item.slot for program in programs for item in program if item.splits > 1]
    assert len(set(slots)) == len(slots)
    assert all(0 <= slot < schedule.slots(capacity) for slot in slots)
    return programs


def assert_covers(programs, lengths, tiling, left=None):
    """Every (token, KV head) belongs to one tile, whose splits hold all the keys that it sees, once."""
    tiles, covered = defaultdict(list), []
    for item in (item for program in programs for item in program):
        tiles[item.request, item.token, item.head].append(item)
    for (request, first, head), splits in tiles.items():
        queries, keys = lengths[request]
        splits.sort(key=lambda split: split.slot)
        assert [(split.splits, split.slot - split.first_slot) for split in splits] == [
            (len(splits), n) for n in range(len(splits))
        ]
        ranges = [(split.begin, split.end) for split in splits if split.begin < split.end] or [(0, 0)]
        assert all(one[1] == other[0] for one, other in pairwise(ranges))
        assert ranges[-1][1] <= keys
        for token in range(max(first, 0), min(first + tiling.tokens, splits[0].tokens)):
            covered.append((request, token, head))
            if (end := token + keys - queries + 1) > 0:
                assert ranges[0][0] <= (0 if left is None else max(0, end - 1 - left))
                assert ranges[-1][1] >= end
    wanted = [(b, token, head) for b, (queries, _) in enumerate(lengths) for token in range(queries) for head in (0, 4)]
    assert sorted(covered) == wanted


def draw_lengths(seed, count, queries):
    draw = random.Random(seed)
    return [(draw.choice(queries), int(draw.lognormvariate(6, 2)) * (draw.random() < 0.9)) for _ in range(count)]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(("programs", "head_swizzle"), [(5, 1), (264, 2)])
def test_stream_k_covers_every_key_once(seed, programs, head_swizzle):
    lengths, left = draw_lengths(seed, 1 + 2 * seed, [0, 1, 1, 4, 9]), [None, 100][seed % 2]
    schedule = Schedule(TILING, 1, 16, wave=programs, stream_programs=programs, head_swizzle=head_swizzle)
    assert_covers(programs_of(lengths, schedule, left), lengths, TILING, left)


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("aligned", [False, True])
def test_tiles_cover_every_key_once(splits, aligned):
    lengths = [*draw_lengths(0, 9, [0, 1, 33, 100]), (300, 40000)]
    tiling = Tiling(kv_heads=2, group=4, rows=128, heads=4, keys=64, aligned=aligned)
    assert_covers(programs_of(lengths, Schedule(tiling, 1, 300, splits)), lengths, tiling)


@pytest.mark.parametrize(("queries", "tiles"), [(18, 1), (47, 3), (300, 17), (1000, 56), (1024, 56)])
def test_a_request_packs_an_odd_group_where_that_takes_fewer_tiles(queries, tiles):
    tiling = Tiling(kv_heads=1, group=7, rows=128, heads=1, keys=64, aligned=True, packed_heads=7)
    assert len(programs_of([(queries, 4096 + queries)], Schedule(tiling, 1, 9999))) == tiles


@pytest.mark.parametrize("programs", [0, 264])
def test_more_requests_than_one_scan_holds(programs):
    lengths = draw_lengths(1, 270, [0, 0, 0, 1])
    schedule = Schedule(TILING, 1, 16, wave=programs, stream_programs=programs)
    assert_covers(programs_of(lengths, schedule), lengths, TILING)


@pytest.mark.parametrize(("slots", "split"), [(999, {0, 1, 3}), (30, {0, 3}), (22, {3}), (5, set())])
def test_the_longest_requests_get_the_slots_for_their_segments(slots, split):
    lengths = [(1, 1000), (2, 300), (1, 256), (1, 2500), (17, 3000)]
    tiling = Tiling(kv_heads=2, group=4, rows=16, heads=4, keys=64, segment=256)
    programs = programs_of(lengths, Schedule(tiling, 1, 100, segment_programs=7, segment_slots=slots))
    assert_covers(programs, lengths, tiling)
    splits = [item for program in programs for item in program if item.splits > 1]
    assert {item.request for item in splits} == split
    assert all(item.begin % 256 == 0 and item.end <= item.begin + 256 for item in splits)


TWO_ENDED = Schedule(
    replace(TILING, rows=128, segment=256), 1, 9999, wave=132, segment_programs=7, segment_slots=999, two_ended=True
)


@pytest.mark.parametrize(("seed", "count"), [(0, 1), (1, 3), (2, 9), (3, 20), (4, 270)])
@pytest.mark.parametrize("queries", [[1, 16], [17, 70], [0, 1, 1, 1, 4, 70]])
def test_a_two_ended_queue_has_prefills_at_its_front_and_decodes_at_its_back(seed, count, queries):
    lengths = draw_lengths(seed, count, queries + [0] * (count // 10))
    programs = programs_of(lengths, TWO_ENDED)
    assert_covers(programs, lengths, TWO_ENDED.tiling)
    are_decodes = [item.tokens <= 16 for turn in zip_longest(*programs) for item in turn if item]
    assert are_decodes == sorted(are_decodes)


@pytest.mark.parametrize(
    ("lengths", "sms"),
    [
        ([(1, 4096)] * 8, 0),
        ([(8192, 8192)], 132),
        ([(1, 4096)] * 64 + [(40, 32768)], 4),  # each row tile starts at once
        ([(1, 4096)] * 256 + [(8192, 16384)], 103),  # five whole waves
    ],
)
def test_a_two_ended_queue_divides_the_sms(lengths, sms):
    (queue,), _ = run_planner(lengths, [TWO_ENDED])
    assert queue.header[SMS.value] == sms


def test_stream_k_evens_out_a_skewed_batch():
    lengths = [(1, 65536)] + [(1, 512)] * 20
    programs = programs_of(lengths, Schedule(TILING, 1, 16, wave=64, stream_programs=64))
    loads = [sum(item.end - item.begin for item in program) for program in programs]
    assert max(loads) <= 1.05 * 2 * sum(keys for _, keys in lengths) / 64


@pytest.mark.parametrize(
    ("lengths", "splits"),
    [
        ([(64, 32768)], [32]),
        ([(64, 32768), (32, 40), (20, 8192)], [26, 1, 7]),
        ([(2048, 32768)], [1]),
        ([(256, 2400)], [6]),
        ([(64, 512)], [1]),
        ([(512, 512)], [1]),
    ],
)
def test_long_row_tiles_split_their_keys_if_the_chip_has_room(lengths, splits):
    tiling = Tiling(kv_heads=2, group=4, rows=128, heads=4, keys=64, aligned=True)
    schedule = Schedule(tiling, 17, 9999, wave=132, chunk_slots=528)
    programs = programs_of(lengths, schedule, beside=Schedule(TILING, 1, 16))
    assert_covers(programs, lengths, tiling)
    assert {(item.request, item.splits) for (item,) in programs} == set(enumerate(splits))


@pytest.mark.parametrize(
    ("lengths", "items"),
    [
        ([(2560, 32768)], {1: 132, 9: 9 * 28}),
        ([(2816, 30000), (2816, 32768)], {1: 264, 3: 3 * 88}),
        ([(4096, 32768)], {1: 256}),  # the last wave is nearly full
        ([(2560, 2560)], {1: 160}),  # short tiles fill its gaps
        ([(32, 512)] * 67, {1: 134}),
    ],
)
def test_a_last_partial_wave_splits_its_keys(lengths, items):
    tiling = Tiling(kv_heads=2, group=4, rows=128, heads=4, keys=64, aligned=True)
    programs = programs_of(lengths, Schedule(tiling, 1, 9999, wave=132, chunk_slots=528))
    assert_covers(programs, lengths, tiling)
    splits = [item.splits for (item,) in programs]
    assert splits == sorted(splits) and Counter(splits) == items


def test_the_portable_kernel_merges_the_splits_of_a_last_wave(plan_for_hopper):
    plan_for_hopper(sms=4)
    batch = Batch("paged", [(96, 2100), (60, 2000)], 4, 1, padding=2)
    before = split_parts("prefill")
    batch.check(causal=True)
    assert split_parts("prefill") == before + 4


@pytest.mark.parametrize(
    ("lengths", "height"),
    [
        ([(138, 358), (105, 550), (1, 300)], 16),
        ([(1000, 1000)], 16),  # the last tiles are the limit, and the first fill the gaps
        ([(1500, 1500), (1500, 1500)], 32),  # the chip is full
        ([(32, 1000)] * 48, 32),  # halves would take two waves
        ([(64, 32768)], 32),  # splits gain more
    ],
)
@pytest.mark.parametrize("left", [None, 5000])
def test_short_row_tiles_are_halved_if_the_chip_has_room(lengths, height, left):
    tiling = Tiling(kv_heads=2, group=4, rows=128, heads=4, keys=128, aligned=True)
    programs = programs_of(lengths, Schedule(tiling, 1, 9999, wave=132, chunk_slots=528, halves=True), left)
    assert max(min(item.tokens - item.token, tiling.tokens) for (item,) in programs) == height
    assert_covers(programs, lengths, tiling, left)


@pytest.mark.parametrize(
    ("heads", "options"),
    [(4, {"causal": True}), (7, {"window": (3000, 9)}), (2, {"window": (300, 0), "leading_keys": 4}), (5, {})],
)
def test_the_portable_kernel_runs_a_small_mixed_batch_in_halves(plan_for_hopper, heads, options):
    plan_for_hopper(sms=132)
    batch = Batch("paged", [(138, 358), (1, 300), (0, 9), (75, 510), (2, 0)], heads, 1, padding=2)
    plan = weft_attn.plan_attention(*batch.arguments, **options)
    assert has_halves(plan)
    batch.check(batch.run(plan=plan, **options), **options)


def headers_side_by_side(lengths):
    """Of a decode and of a prefill on 132 SMs, and the decode's grid."""
    decode = Schedule(TILING, 1, 8, wave=16, stream_programs=64, head_swizzle=2, tile_nanoseconds=700)
    prefill = Schedule(replace(TILING, rows=128, aligned=True), 9, 9999, wave=132, tile_nanoseconds=800)
    queues, capacity = run_planner(lengths, [decode, prefill])
    return *(queue.header.tolist() for queue in queues), decode.programs(capacity)


@pytest.mark.parametrize("keys", [64, 300, 700, 1280, 9000])
def test_a_decode_beside_a_prefill_has_a_grid_for_all_its_shares_and_few_more(keys):
    decode, _, grid = headers_side_by_side([(8, keys)] * 4 + [(9, 9)])
    assert decode[BUSY_PROGRAMS] <= grid <= 2 * decode[BUSY_PROGRAMS]


def test_whole_prompts_keep_the_sms_that_even_waves_would_leave_idle():
    """Both have 288 row tiles, which take three waves on 96 SMs as on 132, unless their lengths differ."""
    decodes = [(1, 2000)] * 6
    assert headers_side_by_side([*decodes, (2304, 2304), (2304, 2304)])[1][SMS] == 132
    assert headers_side_by_side([*decodes, *[(32, 1152)] * 144])[1][SMS] == 96


def test_longest_tiles_come_first():
    tiling = Tiling(kv_heads=2, group=4, rows=128, heads=4, keys=64)
    programs = programs_of([(64, 64), (96, 960)], Schedule(tiling, 1, 100))
    assert [item.end for (item,) in programs] == [960, 960, 928, 928, 896, 896, 64, 64, 32, 32]
