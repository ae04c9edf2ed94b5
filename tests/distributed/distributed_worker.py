"""What each rank runs for test_distributed.py."""

import copy
import itertools
import os
import sys
import time
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
from chains import STAGES, chain
from helpers import (
    DTYPES,
    LAYOUTS,
    assert_close,
    assert_state_is,
    both,
    fused_activations,
    make_case,
    randomised,
    reference,
    state_of,
    to_layout,
    tolerance_for,
)
from models import Block, small_net
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

import mkldnn_bn
from mkldnn_bn._core.settings import recording
from mkldnn_bn._stages import dense, planning
from mkldnn_bn._stages.interface import Gain

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
TIMEOUT = timedelta(seconds=120)


def gathered(tensor, group=None):
    tensors = [torch.empty_like(tensor) for _ in range(distributed.get_world_size(group))]
    distributed.all_gather(tensors, tensor.detach(), group)
    return torch.stack(tensors)


def check_against_one_process(case, shapes, group=None):
    """`case` is the whole batch as (values, C), and each rank takes its rows in its own shape."""
    counts = [torch.Size(shape).numel() for shape in shapes]
    rank, channels = distributed.get_rank(group), case.input.shape[1]

    def mine(tensor):
        return tensor.split(counts)[rank].view(*shapes[rank], channels).movedim(-1, 1)

    layer = mkldnn_bn.SyncBatchNorm(
        channels, process_group=group, dtype=case.weight.dtype, activation=case.activation
    )
    names = ("weight", "bias", "running_mean", "running_var")
    layer.load_state_dict({name: getattr(case, name) for name in names})
    leaves = [mine(t).requires_grad_() for t in (case.input, case.residual) if t is not None]
    with recording() as records:
        y = mkldnn_bn.to_dense(layer(*(to_layout(leaf, case.layout) for leaf in leaves)))
        y.backward(mine(case.grad))
    assert [record.engine for record in records] == ["simd", "simd"]

    expected = reference(case)
    for name, actual in zip(
        ("output", "grad_input", "grad_residual"), (y, *(t.grad for t in leaves)), strict=False
    ):
        whole = expected[name].clone()
        mine(whole).copy_(actual.detach())
        assert_close(whole, expected[name], tolerance_for(actual.dtype), name)
    limit = tolerance_for(case.weight.dtype)
    for name in names[:2]:
        total = gathered(getattr(layer, name).grad, group).sum(0)
        assert_close(total, expected[f"grad_{name}"], limit, name)
    for name in names[2:]:
        assert gathered(getattr(layer, name), group).eq(getattr(layer, name)).all()
        assert_close(getattr(layer, name), expected[name], limit, name)
    assert layer.num_batches_tracked == 1


def whole_batch():
    splits = [
        [(4, 5, 5)] * 3,
        [(1, 1, 1), (3, 7, 9), (2, 4, 3)],
        [(0, 4, 4), (5, 3, 3), (0, 2, 2)],
        [(7,), (30,), (1,)],
    ]
    fusions = [{}, {"activation": "relu", "residual": True}, {"activation": "silu"}]
    for shapes, layout, dtype, fusion in itertools.product(splits, LAYOUTS, DTYPES, fusions):
        values = sum(torch.Size(shape).numel() for shape in shapes[:RANKS])
        case = make_case((values, 11), dtype=dtype, layout=layout, **fusion)
        check_against_one_process(case, shapes[:RANKS])
    case = make_case((RANKS * 40000, 3), mean=1000)
    for layout in ("contiguous", "mkldnn"):
        check_against_one_process(replace(case, layout=layout), [(4, 100, 100)] * RANKS)


def subgroups():
    group = distributed.new_group([0, RANKS - 1])
    case = make_case((30, 4))
    if RANK in (0, RANKS - 1):
        check_against_one_process(case, [(2, 3), (8, 3)], group)
    else:
        with pytest.raises(ValueError, match="belongs to"):
            mkldnn_bn.SyncBatchNorm(4, process_group=group)(case.input)


def check_step(parallel, ours, stock):
    x = torch.randn(RANKS * 2, 3, 4, 4, dtype=torch.float64)
    parallel(x.chunk(RANKS)[RANK]).square().mean().backward()
    stock(x).square().mean().backward()
    gradients = [torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (ours, stock)]
    assert_close(*gradients, "model")
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    return x


def data_parallel():
    stock = randomised(small_net())
    for_gpus = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(stock))
    ours = mkldnn_bn.convert(for_gpus, sync=True)
    fused = fused_activations(ours, torch.randn(2, 3, 5, 5).double())
    assert fused == ["silu", "relu", None, "relu"]  # the shortcut's layer runs last
    parallel = DistributedDataParallel(ours)
    x = check_step(parallel, ours, stock)
    assert type(mkldnn_bn.revert(ours)[1]) is nn.SyncBatchNorm

    unsynchronised = [mkldnn_bn.convert(copy.deepcopy(stock)), copy.deepcopy(stock)]
    for model in unsynchronised:
        parallel = DistributedDataParallel(model)
        parallel(x.chunk(RANKS)[RANK]).square().mean().backward()
    assert_close(*(model[1].weight.grad for model in unsynchronised), "model")


def compiled():
    ours, stock = both(nn.Sequential(Block(3, 4)), sync=True)
    parallel = DistributedDataParallel(ours)
    for model in (parallel, torch.compile(parallel, backend="aot_eager")):
        check_step(model, ours, stock)


def hook_on_one_rank():
    for hooked in ("0.bn2", "0.conv2", "0.relu", "1.bn2"):
        ours, stock = both(nn.Sequential(Block(3, 4), Block(4, 4)), sync=True)
        if RANK == 0:
            ours.get_submodule(hooked).register_forward_hook(lambda *_: None)
        # From the second step on, each parameter's all-reduce lies between the layers' collectives.
        parallel = DistributedDataParallel(ours, bucket_cap_mb=1e-6)
        for _ in range(2):
            check_step(parallel, ours, stock)


def other_collectives():
    """DistributedDataParallel starts its own at different times, if ranks use different modules."""
    stock, x = randomised(nn.BatchNorm1d(3)), torch.randn(RANKS, 2, 3).double()
    subgroup = distributed.new_group([0, 1], timeout=TIMEOUT)
    for group in (None, subgroup) if RANK < 2 else (None,):
        ours = mkldnn_bn.convert(copy.deepcopy(stock), sync=True, process_group=group)
        total, x = torch.ones(1), x[: distributed.get_world_size(group)]
        with torch.inference_mode():
            early = RANK == 0 and distributed.all_reduce(total, group=group, async_op=True)
            output = ours(x[RANK])
            (early or distributed.all_reduce(total, group=group, async_op=True)).wait()
        assert total == len(x)
        assert_close(output, stock(x.flatten(0, 1)).view_as(x)[RANK], "model")


def changed_timeout():
    group = distributed.new_group(timeout=TIMEOUT)
    layer = mkldnn_bn.SyncBatchNorm(3, process_group=group)
    layer(torch.randn(4, 3))
    group.set_timeout(timedelta(seconds=0.25))
    if RANK == 0:
        with pytest.raises(RuntimeError, match="250ms"):
            layer(torch.randn(4, 3))
    distributed.barrier()


def group_of_one_rank():
    """torch wants every rank to call `new_group`, but some programs get by without."""
    if RANK == 0:
        distributed.new_group([0])
    output = mkldnn_bn.SyncBatchNorm(1)(torch.full((2, 1), float(RANK)))
    assert_close(output, torch.full((2, 1), 2.0 * RANK - 1) / (1 + 4e-5) ** 0.5, "simd")


def collectives():
    def sizes(action):
        with torch.profiler.profile(record_shapes=True) as profile:
            action()
        return [e.input_shapes[0] for e in profile.events() if e.name.startswith("gloo:")]

    layer, x = mkldnn_bn.SyncBatchNorm(5), torch.randn(8, 5, 20, 20, requires_grad=True)
    assert sizes(lambda: layer(x).sum().backward()) == [[RANKS, 2052]] * 2
    assert len(sizes(lambda: layer(x.detach()).sum().backward())) == 1
    # One rank's need for an input gradient brings the others into the second collective.
    assert len(sizes(lambda: layer(x if RANK else x.detach()).sum().backward())) == 2
    assert sizes(lambda: layer.eval()(x).sum().backward()) == []
    assert sizes(lambda: mkldnn_bn.freeze(layer).train()(x).sum().backward()) == []


def refusals():
    layer = mkldnn_bn.SyncBatchNorm(3, skip_nonfinite=True)
    x, before = torch.randn(4, 3, requires_grad=True), state_of(layer)
    layer(x / RANK)
    with pytest.raises(ValueError, match="more than 1 value"):
        layer(x[: int(RANK == 0)])
    with pytest.raises(NotImplementedError, match="SyncBatchNorm"):
        torch.func.jvp(layer, (x,), (x,))
    with pytest.raises(RuntimeError, match="cannot run"), mkldnn_bn.engine("onednn"):
        layer(x[:RANK])
    mkldnn_bn.explain(layer, x) if RANK == 0 else None
    with mkldnn_bn.no_stats_update(), pytest.raises(NotImplementedError, match="first derivatives"):
        torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    assert_state_is(layer, before)
    layer(x[:0]).sum().backward()
    assert layer.running_var.tolist() == [1, 1, 1]
    assert not layer.weight.grad.any()


def mismatches():
    for channels in (4, 2000):
        layer = mkldnn_bn.SyncBatchNorm(channels + RANK)
        before = state_of(layer)
        with pytest.raises(RuntimeError, match=f"forward with {channels + 1} channels"):
            layer(torch.randn(4, channels + RANK))
        assert_state_is(layer, before)
    torch.manual_seed(0)
    check_against_one_process(make_case((RANKS * 3, 2000)), [(3,)] * RANKS)
    layer, x = mkldnn_bn.SyncBatchNorm(3), torch.randn(4, 3, requires_grad=True)
    y, before = layer(x), state_of(layer)
    with pytest.raises(RuntimeError, match="backward with 3 channels"):
        y.sum().backward() if RANK else layer(x)
    assert_state_is(layer, before)


def other_code():
    class Tagged(torch.Tensor):
        pass

    group = distributed.new_group()
    ours, stock = both(small_net(), sync=True, process_group=group)
    assert torch.optim.swa_utils.AveragedModel(ours).module[1].process_group is group
    parallel = DistributedDataParallel(ours)
    x = check_step(lambda x: parallel(x.as_subclass(Tagged)), ours, stock)
    if RANK == 0:
        assert len(mkldnn_bn.explain(parallel, x)) == 4
        assert mkldnn_bn.compare(parallel, x, seconds=0).rows[0].timing is not None
    with (
        pytest.raises(RuntimeError, match="exhausted"),
        parallel.join(throw_on_early_termination=True),
    ):
        [parallel(x).sum().backward() for _ in range(1 + RANK)]


def stages():
    planning.least_gain, dense.HANDICAP = Gain.WITH_NORM, 1e-3
    for stage, save_memory in itertools.product(STAGES, [False, True]):
        model = chain(stage, 16)
        stock = randomised(model.append(nn.Conv2d(model[2].out_channels, 4, 2)))
        ours = mkldnn_bn.convert(copy.deepcopy(stock).float(), sync=True, save_memory=save_memory)
        if RANK == 0:
            ours[2].register_forward_hook(lambda *_: None)
        parallel = DistributedDataParallel(ours, bucket_cap_mb=1e-6)
        # In the last step, one rank has an empty batch.
        for sizes in ([4] * RANKS, [4] * RANKS, [4] * (RANKS - 1) + [0]):
            x = torch.randn(sum(sizes), 16, 14, 14)
            mine, whole = x.split(sizes)[RANK].requires_grad_(), x.double().requires_grad_()
            ours.zero_grad(), stock.zero_grad()
            with recording() as records:
                parallel(mine).sin().sum().backward()
            stock(whole).sin().sum().backward()
            fused = any(r.is_stage and r.engine == stage and r.layer[1] is ours[2] for r in records)
            assert fused == (RANK > 0 and sizes[RANK] > 0)
            if sizes[RANK]:
                assert_close(mine.grad, whole.grad.split(sizes)[RANK], "simd")
            gradients = [
                torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (ours, stock)
            ]
            assert_close(gradients[0] * RANKS, gradients[1], "simd")
            assert_close(
                *(torch.cat([t.flatten() for t in m.buffers()]) for m in (ours, stock)), "simd"
            )


def masks():
    for lengths in ([5, 2, 1], [0, 4, 0]):
        layer = randomised(mkldnn_bn.SyncBatchNorm(3, activation="silu"))
        whole = mkldnn_bn.BatchNorm1d(3, activation="silu", dtype=torch.float64)
        whole.load_state_dict(layer.state_dict())
        mask = torch.arange(5) < torch.tensor(lengths[:RANKS])[:, None]
        x = (
            torch.randn(RANKS, 3, 5)
            .double()
            .masked_fill(~mask[:, None], torch.nan)
            .requires_grad_()
        )
        mine, expected = layer(x[RANK, None], mask=mask[RANK, None]), whole(x, mask=mask)
        assert_close(gathered(mine[0]), expected, "float64")
        actual, wanted = (torch.autograd.grad(y.sin().sum(), x)[0] for y in (mine, expected))
        assert_close(gathered(actual).sum(0), wanted, "float64")
        torch.testing.assert_close(layer.state_dict(), whole.state_dict())


def lost_rank():
    group = distributed.new_group(timeout=timedelta(seconds=3))
    layer = mkldnn_bn.SyncBatchNorm(3, process_group=group)
    layer(torch.randn(4, 3))
    distributed.barrier()
    if RANK == 1:
        os._exit(0)
    before, start = state_of(layer), time.monotonic()
    with pytest.raises(RuntimeError):
        layer(torch.randn(4, 3))
    assert time.monotonic() - start < 30
    assert_state_is(layer, before)


if __name__ == "__main__":
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", timeout=TIMEOUT)
    for name in sys.argv[1:]:
        torch.manual_seed(0)
        globals()[name]()
        os.write(1, f"passed {name}\n".encode())
    os._exit(0)  # a group that lost a rank cannot shut down in order
