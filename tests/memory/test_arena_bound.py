"""The bounds that the manual gives for the arena's memory and mappings."""

import pytest
from measuring import MEASURING
from processes import run_forked


def run(code, *arguments):
    return run_forked(MEASURING + code, *arguments).stdout


@pytest.mark.parametrize("seed", range(3))
def test_resident_memory_follows_the_recent_peak_in_any_pattern(seed):
    code = """
        draw, KIB = random.Random(int(sys.argv[1])), 1024
        patterns = [
            lambda i, unit: 128 + i * unit,
            lambda i, unit: 128 + (150 - i) * unit,
            lambda i, unit: 128 + (i % 2) * 150 * unit,
            lambda i, unit: 128 + draw.randrange(150 * unit),
        ]
        mkldnn_bn.enable()
        block(1)
        start, peak, kept = megabytes("RssAnon"), 0, []
        def make(kibibytes):
            global peak
            tensor = torch.ones(kibibytes * KIB, dtype=torch.uint8)
            live, idle, _ = mkldnn_bn.cache_info()
            peak = max(peak, live)
            assert live + idle <= 1.25 * peak + (16 << 20)
            return tensor
        for pattern in draw.sample(patterns, 4):
            unit, survival, recent = draw.choice([30, 100]), draw.choice([0.3, 1]), []
            for i in range(150):
                recent = [make(pattern(i, unit)), *recent[: draw.randrange(3)]]
                if draw.random() < survival:
                    kept.append(make(draw.randint(128, 200)))
                assert megabytes("RssAnon") - start <= 1.25 * peak / 2**20 + 16 + 4
            kept = draw.sample(kept, len(kept) // 2)
    """
    run(code, seed)


def test_loop_that_gathers_its_outputs():
    code = """
        mkldnn_bn.enable()
        start, total, batch, kept = megabytes("RssAnon"), torch.ones(0), torch.ones(25 << 10), []
        for _ in range(300):
            total = torch.cat([total, batch])
            kept.append(torch.ones(35 << 10))
        print(megabytes("RssAnon") - start)
    """
    peak = 300 * (2 * 100 + 140) / 1024
    assert float(run(code)) < 1.25 * peak + 16 + 4


def test_peak_is_forgotten_while_long_lived_tensors_pile_up():
    code = """
        mkldnn_bn.enable()
        blocks = [block(20) for _ in range(20)]
        del blocks
        kept = [[torch.empty(32 << 10) for _ in range(4)][0] for _ in range(400)]
        print(mkldnn_bn.cache_info().idle_bytes >> 20)
    """
    assert int(run(code)) < 16


def test_idle_memory_goes_back_while_only_small_tensors_are_made():
    code = """
        mkldnn_bn.enable()
        def idle_after(small_tensors):
            blocks = [block(20) for _ in range(10)]
            del blocks
            for _ in range(small_tensors):
                torch.empty(100)
            return mkldnn_bn.cache_info().idle_bytes >> 20
        print(idle_after(3000), idle_after(5000), idle_after(5000), idle_after(9000))
    """
    # The first lull turned out to be part of a step, so the next must be longer.
    assert run(code).split() == ["200", "0", "200", "0"]


@pytest.mark.parametrize("event", ["fork()", "pass"])
def test_mappings_stay_few(event):
    code = f"""
        def mappings():
            return len(open("/proc/self/maps").readlines())
        def fork():
            if os.fork() == 0:
                os._exit(int(mappings() > before + 300))
            assert os.wait()[1] == 0
        torch.set_num_threads(1)
        mkldnn_bn.enable()
        before, start = mappings(), megabytes("RssAnon")
        images = [torch.full((3, 224, 224), i % 251, dtype=torch.uint8) for i in range(4000)]
        {event}
        del images[::2]
        fork()
        mkldnn_bn.empty_cache()
        assert mappings() < before + 300
        assert megabytes("RssAnon") - start < 2000 * 148 / 1024 + 16
        others = [torch.zeros(3, 224, 224, dtype=torch.uint8) for _ in range(3000)]
        assert all(image.eq((2 * i + 1) % 251).all() for i, image in enumerate(images))
        del images, others
        mkldnn_bn.empty_cache()
        assert mappings() < before + 10
    """
    run(code)


def test_large_buffer_that_fills_slowly_takes_what_it_takes_in_stock():
    code = """
        if sys.argv[1] == "ours":
            mkldnn_bn.enable()
        start, buffer = megabytes("RssAnon"), torch.empty(256, 10000, 64)
        for t in range(100):
            buffer[:, t] = 1
        print(megabytes("RssAnon") - start)
    """
    assert float(run(code, "ours")) < float(run(code, "stock")) + 4
