"""DDP's features, and what torch builds on a group, against one process that does all the work."""

import copy
import itertools
import pickle
import tempfile
from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, quantization_hooks
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local_sgd
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power_sgd
from torch.distributed.algorithms.model_averaging import averagers, hierarchical_model_averager
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_ranks import DEVICE, empty, on_ranks, raises, same, total, values

# Each matrix fills a bucket, so that several calls are in flight.
DDP = partial(DistributedDataParallel, bucket_cap_mb=1 / 1024)
SGD = partial(torch.optim.SGD, lr=0.05, momentum=0.5)


class Net(nn.Module):
    def __init__(self, seed=0, reentrant=None):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(4)).to(DEVICE)
        self.reentrant = reentrant

    def forward(self, rank, step, path=range(4)):
        x = values(rank, (3, 16), salt=step).requires_grad_()
        for layer in (self.layers[index] for index in path):
            if self.reentrant is not None:
                layer = partial(checkpoint, layer, use_reentrant=self.reentrant)
            x = layer(x).tanh()
        return x.square().sum()


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def weights(model):
    return list(model.parameters())


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def check_steps(model, rank, size, path=lambda rank, step: range(4), case=""):
    """DDP rebuilds its buckets after the first step, or after the second with a static graph."""
    alone = Net()
    optimizers = SGD(model.parameters()), SGD(alone.parameters())
    for step in range(4):
        descend(optimizers[0], model(rank, step, path(rank, step)))
        descend(optimizers[1], sum(alone(it, step, path(it, step)) for it in range(size)) / size)
        assert_close(gradients(model), gradients(alone), msg=lambda text: f"{case}: {text}")


@on_ranks(3)
def test_unused_parameters_static_graphs_and_checkpoints(rank, size):
    search, static = {"find_unused_parameters": True}, {"static_graph": True}
    for case, keywords, reentrant, path in [
        ("unused on all ranks", search, None, lambda rank, step: [0, 2]),
        ("unused by turns", search, None, lambda rank, step: [(rank + step) % 4]),
        ("unused on some ranks", search, None, lambda rank, step: range(4 - rank)),
        ("static and unused", static, None, lambda rank, step: [rank]),
        ("another order on each rank", {}, None, lambda rank, step: [rank, *range(4)]),
        ("checkpoints", {}, True, lambda rank, step: range(4)),
        ("checkpoints and a search", search, False, lambda rank, step: [rank, 3, 3]),
        ("a layer in two checkpoints", static, True, lambda rank, step: [0, 1, 1]),
    ]:
        for is_view in [False, True]:
            model = DDP(Net(rank, reentrant), gradient_as_bucket_view=is_view, **keywords)
            check_steps(model, rank, size, path, case)


@on_ranks(2)
def test_gradients_stay_local_and_add_up_under_no_sync(rank, size):
    for keywords in [{}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}]:
        model, alone = DDP(Net(rank), **keywords), Net()
        for step in range(0, 4, 2):
            with model.no_sync():
                model(rank, step).backward()
            (local := copy.deepcopy(alone))(rank, step).backward()
            if step == 0:
                assert_close(gradients(model), gradients(local))
            model(rank, step + 1).backward()
            for each, its_step in itertools.product(range(size), [step, step + 1]):
                (alone(each, its_step) / size).backward()
            assert_close(gradients(model), gradients(alone))


@on_ranks(2)
def test_built_in_hooks_copies_and_other_groups(rank, size):
    (model := DDP(Net(rank)))._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
    check_steps(model, rank, size, case="a hook in C++")
    check_steps(copy.deepcopy(DDP(Net(rank))), rank, size, case="a copy")
    check_steps(pickle.loads(pickle.dumps(DDP(Net(rank)))), rank, size, case="a pickle")

    first = dist.new_group()
    (model := DDP(Net(rank), process_group=first))._update_process_group(dist.new_group())
    dist.destroy_process_group(first)
    check_steps(model, rank, size, case="a new group")
    logged = model._get_ddp_logging_data()
    assert (logged["rank"], logged["world_size"]) == (rank, size)
    assert logged["backend_name"] == dist.get_backend()


def slopes(rank, step):
    """Their mean has rank one, so PowerSGD loses nothing of it."""
    row = (values(rank, 16, salt=step) + 5) / 8
    column = torch.tensor([1.0, 0.5] * 8, device=DEVICE)
    return [(index + 1) * column.outer(row) for index in range(4)]


class Sloped(nn.Module):
    """Has `slopes` for its gradients."""

    def __init__(self):
        super().__init__()
        self.matrices = nn.ParameterList(empty((16, 16)) for _ in range(4))

    def forward(self, rank, step):
        return sum((matrix * it).sum() for matrix, it in zip(self.matrices, slopes(rank, step)))


def check_slopes(model, rank, size, tolerance, case, steps=(5, 5, 5)):
    for step in range(steps[rank]):
        model.zero_grad()
        model(rank, step).backward()
        mean = sum(torch.stack(slopes(it, step)) for it in range(size) if step < steps[it]) / size
        error = (torch.stack(gradients(model)) - mean).abs().max()
        assert error <= tolerance, f"{case} is off by {error} in step {step}"


@on_ranks(2)
def test_hooks_that_compress_to_half_precision(rank, size):
    # The slopes have so few bits that nothing is rounded.
    for hook in [
        default_hooks.fp16_compress_hook,
        default_hooks.fp16_compress_wrapper(default_hooks.allreduce_hook),
    ]:
        (model := DDP(Sloped())).register_comm_hook(dist.group.WORLD, hook)
        check_slopes(model, rank, size, 0, hook.__name__)
    # By its own name, DDP refuses this hook without CUDA and NCCL.
    model = DDP(Sloped())
    model.register_comm_hook(None, lambda _, bucket: default_hooks.bf16_compress_hook(None, bucket))
    check_slopes(model, rank, size, 0, "bf16")
    (model := DDP(Sloped()))._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    check_slopes(model, rank, size, 0, "fp16 in C++")


@on_ranks(3)
def test_power_sgd_on_several_buckets(rank, size):
    # Without a warm start, the hook itself drops the state of buckets that are in flight.
    for feeds_back, steps in [(True, [5, 5, 5]), (False, [5, 5, 5]), (True, [3, 6, 4])]:
        # On a busy GPU, its error feedback reads memory that it has freed, under NCCL too.
        feeds_back &= DEVICE.type == "cpu"
        state = power_sgd.PowerSGDState(None, start_powerSGD_iter=2, use_error_feedback=feeds_back)
        (model := DDP(Sloped())).register_comm_hook(state, power_sgd.powerSGD_hook)
        with model.join(enable=min(steps) < max(steps)):
            check_slopes(model, rank, size, 1e-4, f"PowerSGD for {steps} steps", steps)
        assert len(state.p_memory_dict) == 4


# The older torch's hooks misread the value of an all-gather's future, on Gloo too.
@on_ranks(3, needs_torch="2.16")
def test_quantising_hooks_on_several_buckets(rank, size):
    for hook in [
        quantization_hooks.quantization_pertensor_hook,
        quantization_hooks.quantization_perchannel_hook,
    ]:
        (model := DDP(Sloped())).register_comm_hook(None, hook)
        check_slopes(model, rank, size, 4.5 / 255, hook.__name__)


@on_ranks(2)
def test_sparse_gradients(rank, size):
    def new_model():
        torch.manual_seed(0)
        return nn.Sequential(nn.EmbeddingBag(50, 4, sparse=True), nn.Linear(4, 2)).to(DEVICE)

    def words(of, step):
        return values(of, (2 + of, 3), torch.int64, step) + 4

    for is_view, hook in itertools.product([False, True], [None, default_hooks.allreduce_hook]):
        model, alone = DDP(new_model(), gradient_as_bucket_view=is_view), new_model()
        if hook:
            model.register_comm_hook(None, hook)
        for step in range(3):
            descend(torch.optim.SGD(model.parameters()), model(words(rank, step)).sum())
            loss = sum(alone(words(each, step)).sum() for each in range(size)) / size
            descend(torch.optim.SGD(alone.parameters()), loss)
            assert gradients(model)[0].is_sparse
            assert_close(*([it.to_dense() for it in gradients(each)] for each in [model, alone]))


@on_ranks(3)
def test_ranks_with_fewer_inputs_join(rank, size):
    steps = [1, 4, 2]
    for by_all, keywords, hook in [
        (True, {}, None),
        (False, {}, None),
        (True, {"find_unused_parameters": True}, None),
        (True, {}, default_hooks.allreduce_hook),
    ]:
        model, alone = DDP(Net(rank), **keywords), Net()
        if hook:
            model.register_comm_hook(None, hook)
        optimizer = SGD(model.parameters())
        with model.join(divide_by_initial_world_size=by_all):
            for step in range(steps[rank]):
                descend(optimizer, model(rank, step))
        optimizer = SGD(alone.parameters())
        for step in range(max(steps)):
            losses = [alone(each, step) for each in range(size) if step < steps[each]]
            descend(optimizer, sum(losses) / (size if by_all else len(losses)))
        assert_close(weights(model), weights(alone))

    model = DDP(Net(rank))
    with raises(RuntimeError, "exhausted"), model.join(throw_on_early_termination=True):
        for step in range(steps[rank]):
            model(rank, step).backward()
    check_steps(DDP(Net(rank)), rank, size)


@on_ranks(2)
def test_buffers_follow_rank_0_or_a_hook(rank, size):
    def new_model(of):
        net, types = Net(of), [torch.float32, torch.int64, torch.float16]
        for index, dtype in enumerate(types):
            net.register_buffer(f"buffer{index}", values(of, (2, 3), dtype).t())
        return net

    def buffers(of):
        return list(new_model(of).buffers())

    def add_up(_, named):
        return [dist.all_reduce(it, async_op=True).get_future() for it in named.values()]

    sums = [sum(each) for each in zip(*map(buffers, range(size)))]
    for hook, expected in [(None, buffers(0)), (add_up, sums)]:
        model = DDP(new_model(rank))
        same(list(model.buffers()), buffers(0))
        if hook:
            model._register_buffer_comm_hook(None, hook)
        for buffer, own in zip(model.buffers(), buffers(rank)):
            buffer.copy_(own)
        model(rank, 0).backward()
        same(list(model.buffers()), expected)


@on_ranks(2)
def test_ddp_says_how_the_ranks_models_differ(rank, size):
    with raises(RuntimeError, "same model across all ranks"):
        DDP(nn.Linear(2, 2, bias=rank == 0, device=DEVICE))
    check_steps(DDP(Net(rank)), rank, size)
    # Only a rank that differs from rank 0 notices, so the rest of DDP's start is left out.
    with raises(RuntimeError, r"sizes \[3, 2\]") if rank else nullcontext():
        dist._verify_params_across_processes(dist.group.WORLD, [empty((2 + rank, 2))], None)
    check_steps(DDP(Net(rank)), rank, size)


@on_ranks(3)
def test_an_optimizer_whose_state_is_sharded(rank, size):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    for is_view in [False, True]:
        model, alone = DDP(Net(rank)), Net()
        sharded = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.SGD, parameters_as_bucket_view=is_view, **SGD.keywords
        )
        whole = SGD(alone.parameters())
        for step in range(3):
            descend(sharded, model(rank, step))
            descend(whole, sum(alone(each, step) for each in range(size)) / size)
        assert_close(weights(model), weights(alone))
        sharded.consolidate_state_dict(to=1)
        if rank == 1:
            found, expected = sharded.state_dict()["state"], whole.state_dict()["state"]
            assert_close(found, expected, check_device=False)


@on_ranks(2)
def test_an_optimizer_that_steps_in_a_callback(rank, size):
    model, alone = DDP(Net(rank)), Net()
    model._register_fused_optim(torch.optim.SGD, **SGD.keywords)
    optimizer = SGD(alone.parameters())
    for step in range(3):
        model.zero_grad()
        model(rank, step).backward()
        descend(optimizer, sum(alone(each, step) for each in range(size)) / size)
        assert_close(weights(model), weights(alone))


@on_ranks(4)
def test_local_steps_between_averages(rank, size):
    from torch.distributed.optim import PostLocalSGDOptimizer

    def mean(ranks, step):
        return sum(torch.stack(slopes(each, step)) for each in ranks) / len(ranks)

    # One step of all ranks, and then steps of pairs, whose models meet at every other step.
    pair, _ = dist.new_subgroups(2)
    model = DDP(Sloped())
    model.register_comm_hook(
        local_sgd.PostLocalSGDState(None, pair, 1), local_sgd.post_localSGD_hook
    )
    averager = averagers.PeriodicModelAverager(period=2, warmup_steps=1)
    optimizer = PostLocalSGDOptimizer(torch.optim.SGD(model.parameters(), lr=1), averager)
    for step in range(5):
        descend(optimizer, model(rank, step))
        shared = sum(mean(range(size), each) for each in range(step))
        last = mean(dist.get_process_group_ranks(pair) if step in [2, 4] else range(size), step)
        same(torch.stack(weights(model)), empty((4, 16, 16)) - shared - last)

    averager = hierarchical_model_averager.HierarchicalModelAverager({1: 2, 2: size})
    for ranks in [range(size), dist.get_process_group_ranks(pair)]:
        (parameter := nn.Parameter(values(rank, 5))).grad = empty(5)
        averager.average_parameters([parameter])
        same(parameter, sum(values(each, 5) for each in ranks) / len(ranks))


@on_ranks(3)
def test_gradients_flow_back_through_collectives(rank, size):
    from torch.distributed.nn import functional

    def exchange(x):
        return functional.all_to_all_single(torch.empty_like(x), x)

    # Each case has the call, and what it gives to a rank from the inputs of all.
    for case, call, reference in [
        ("all_reduce", functional.all_reduce, lambda xs, to: xs.sum(0)),
        ("broadcast", lambda x: functional.broadcast(x.clone(), 1), lambda xs, to: xs[1]),
        ("all_gather", lambda x: torch.stack(functional.all_gather(x)), lambda xs, to: xs),
        ("scatter", lambda x: functional.scatter(list(x), 2), lambda xs, to: xs[2, to]),
        (
            "reduce_scatter",
            lambda x: functional.reduce_scatter(empty(2), list(x)),
            lambda xs, to: xs.sum(0)[to],
        ),
        (
            "all_to_all",
            lambda x: torch.stack(functional.all_to_all([empty(2) for _ in x], list(x))),
            lambda xs, to: xs[:, to],
        ),
        ("all_to_all_single", exchange, lambda xs, to: xs[:, to]),
    ]:
        everyones = torch.stack([values(each, (size, 2)) for each in range(size)]).requires_grad_()
        expected = [reference(everyones, each) for each in range(size)]
        seeds = [values(each, it.shape, salt=1) for each, it in enumerate(expected)]
        torch.autograd.backward(expected, seeds)
        found = call(own := values(rank, (size, 2)).requires_grad_())
        same(found, expected[rank], case)
        found.backward(seeds[rank])
        same(own.grad, everyones.grad[rank], case)


@on_ranks(2)
def test_a_checkpoint_is_saved_while_training_goes_on(rank, size):
    from torch.distributed import checkpoint as files

    def state(seed):
        return {"model": Net(seed).state_dict(), f"rank {rank}": values(rank, 4, salt=seed)}

    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own])
        files.save(state(1), checkpoint_id=f"{folder[0]}/1")
        # The saving thread makes calls of its own, so it needs a group of its own.
        group = dist.new_group()
        saving = files.async_save(state(2), checkpoint_id=f"{folder[0]}/2", process_group=group)
        check_steps(DDP(Net(rank)), rank, size)
        saving.result()
        for seed in [1, 2]:
            files.load(found := state(0), checkpoint_id=f"{folder[0]}/{seed}")
            assert_close(found, state(seed), rtol=0, atol=0)
        # Rank 0's folder must outlive every read.
        dist.all_reduce(found := values(rank, 4))
        same(found, total(size, 4))
