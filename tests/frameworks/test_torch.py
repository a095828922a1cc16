import mmap
import re
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad

import surekern as sk
from helpers.arrays import as_tuple, randn
from helpers.cases import WITH_GRADIENTS, every_case
from helpers.checks import assert_same_bits


@every_case
def test_a_gradient_that_is_not_offered_raises(case, device):
    args, kwargs = case.arguments(device, torch.float32)
    expected = case.call(args, kwargs)
    args[0].requires_grad_()
    with torch.no_grad():
        assert_same_bits(case.call(args, kwargs), expected)
    if case.name in ("sample", "verify_draft"):
        assert_same_bits(case.call(args, kwargs), expected)  # tokens have no gradient to lose
        return
    if case not in WITH_GRADIENTS:
        with pytest.raises(NotImplementedError, match=f"{case.name}: a gradient is needed"):
            sum(result.float().sum() for result in case.call(args, kwargs)).backward()
    with pytest.raises(NotImplementedError, match=f"{case.name}: a gradient is needed"):
        case.function(*args, **kwargs, **case.out_keywords(expected))


def test_parameters_work(device):
    x, weight = randn(3, 16, device=device), torch.nn.Parameter(randn(16, device=device))
    assert_same_bits(sk.rms_norm(x, weight).detach(), sk.rms_norm(x, weight.detach()))
    with pytest.raises(TypeError, match="eps is of type str"):
        sk.rms_norm(x, weight, eps="small")
    sk.rms_norm(x, weight).sum().backward()
    torch.testing.assert_close(weight.grad, sk.rms_norm(x).sum(0))


@pytest.mark.parametrize("with_a_list", [False, True], ids=["eager", "operator"])
def test_slopes_work_until_their_gradient_is_needed(with_a_list, device):
    q = randn(1, 4, 4, 16, device=device)
    slopes = randn(4, device=device).requires_grad_()
    out = sk.attention(q, q, q, alibi_slopes=slopes, kv_starts=[0] if with_a_list else None)
    with pytest.raises(
        NotImplementedError, match=r"^attention: a gradient is needed, but alibi_slopes has none"
    ):
        out.sum().backward()


def test_a_float8_result_works_until_its_gradient_is_needed(device):
    y = sk.rms_norm(randn(3, 16, device=device).requires_grad_(), out_scale=0.1)
    with pytest.raises(NotImplementedError, match="but a float8_e4m3fn result has none"):
        y.float().sum().backward()


def test_a_gradient_may_be_zeros_without_memory(device):
    x = randn(3, 16, device=device).requires_grad_()
    sum(result.sgn().sum() for result in sk.add_rms_norm(x, x)).backward()
    assert_same_bits(x.grad.abs(), torch.zeros_like(x))


def test_autograd_sees_a_saved_input_change(device):
    x, weight = randn(3, 16, device=device), randn(16, device=device).requires_grad_()
    y = sk.rms_norm(x, weight)
    sk.rms_norm(x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_forward_mode_raises(device):
    x = randn(3, 16, device=device)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="a gradient is needed"):
        sk.rms_norm(forward_ad.make_dual(x, torch.ones_like(x)))
    with pytest.raises(NotImplementedError, match="a gradient is needed"):
        torch.func.jvp(sk.rms_norm, (x,), (x,))
    with pytest.raises(NotImplementedError, match="a gradient is needed"):
        torch.func.jvp(lambda x: torch.func.jvp(lambda s: s * sk.rms_norm(x), (x,), (x,)), (x,), (x,))


def test_gradients_pass_through_vmap(device):
    q = randn(2, 1, 5, 2, 8, device=device).requires_grad_()
    mapped = torch.vmap(lambda q: sk.attention(q, q, q))(q)
    looped = torch.stack([sk.attention(each, each, each) for each in q])
    torch.testing.assert_close(*(torch.autograd.grad(out.sin().sum(), q) for out in (mapped, looped)))


def test_negative_bit_and_vmapped_tensors_get_the_right_answer(device):
    x = randn(3, 5, 16, device=device)
    assert_same_bits(sk.rms_norm(torch._neg_view(x)), sk.rms_norm(-x))
    assert_same_bits(torch.vmap(sk.rms_norm, in_dims=1, out_dims=1)(x), sk.rms_norm(x))


def test_writing_in_place_is_seen_by_autograd(device):
    x, scale = randn(3, 16, device=device), randn(3, 16, device=device).requires_grad_()
    product = (x * scale).sum()
    sk.rms_norm(x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_inference_tensors_may_be_written(device):
    with torch.inference_mode():
        x = randn(3, 16, device=device)
        expected = sk.rms_norm(x)
        assert_same_bits(sk.rms_norm(x, out=x), expected)


def test_autocast_casts_attention_and_convolution_but_not_norms(device):
    x, weight = randn(2, 8, 4, 16, device=device), randn(8, 4, device=device)
    with torch.autocast(device, torch.bfloat16):
        results = sk.attention(x, x, x), sk.causal_conv1d(x[:, :, 0], weight), sk.rms_norm(x)
    low = x.bfloat16()
    assert_same_bits(
        results, (sk.attention(low, low, low), sk.causal_conv1d(low[:, :, 0], weight), sk.rms_norm(x))
    )


@every_case
@pytest.mark.parametrize(
    "enter",
    [torch.cuda.stream, sk.stream, lambda s: sk.stream(s.cuda_stream)],
    ids=["torch", "object", "handle"],
)
def test_work_is_ordered_on_a_side_stream(case, enter, cuda):
    args, kwargs = case.arguments(cuda)
    expected, late, side = case.call(args, kwargs), torch.zeros_like(args[0]), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(20_000_000)
        late.copy_(args[0])
    with enter(side):
        results = case.function(late, *args[1:], **kwargs)
    side.synchronize()
    assert_same_bits(as_tuple(results), expected)


def test_queued_calls_keep_their_own_lists(cuda):
    q = randn(2, 40, 2, 64, device=cuda, dtype=torch.float16)
    lists = [[length, 40 - length] for length in range(10)]
    expected = [sk.attention(q, q, q, kv_lens=torch.tensor(lengths, device=cuda)) for lengths in lists]
    torch.cuda._sleep(50_000_000)
    assert_same_bits(tuple(sk.attention(q, q, q, kv_lens=lengths) for lengths in lists), tuple(expected))


def test_what_would_freeze_in_a_graph_raises(cuda):
    logits, step = torch.zeros(2, 100000, device=cuda), torch.zeros((), dtype=torch.int64, device=cuda)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(ValueError, match=r"seed is None, .* a step array"):
            sk.sample(logits)
        with pytest.raises(ValueError, match="top_p is a list, which a CUDA graph would freeze"):
            sk.sample(logits, top_p=[0.5, 0.9], seed=1)
        sk.sample(logits, temperature=0)
        tokens = sk.sample(logits, seed=1, step=step.add_(1))
    for replay in (1, 2):
        graph.replay()
        assert_same_bits(tokens, sk.sample(logits, seed=1, step=replay))


def test_arrays_may_be_on_a_device_that_is_not_current(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = randn(3, 64, device="cuda:0")
    y = sk.rms_norm(x.to("cuda:1"))
    assert (y.device.index, torch.cuda.current_device()) == (1, 0)
    assert_same_bits(y.to("cuda:0"), sk.rms_norm(x))


def asks_for_huge_pages(tensor):
    middle = tensor.data_ptr() + tensor.nbytes // 2
    mappings = re.findall(
        r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S
    )
    return next("hg" in flags.split() for a, b, flags in mappings if int(a, 16) <= middle < int(b, 16))


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="Linux has no huge pages"
)
def test_large_new_results_ask_for_huge_pages_but_the_callers_arrays_do_not():
    # Not from malloc, whose memory an earlier array may have marked.
    x, out = (torch.frombuffer(mmap.mmap(-1, 2**25), dtype=torch.float32).view(-1, 4096) for _ in range(2))
    _, total = sk.add_rms_norm(x, x, out=out)
    assert asks_for_huge_pages(total)
    assert asks_for_huge_pages(torch.autograd.grad(sk.rms_norm(x.requires_grad_()), x, out)[0])
    assert asks_for_huge_pages(sk.rms_norm(x))
    assert not asks_for_huge_pages(x)
    assert not asks_for_huge_pages(out)


def test_a_stream_must_be_one():
    with pytest.raises(TypeError, match="s is of type str, but must be a CUDA stream"), sk.stream("cuda"):
        pass
