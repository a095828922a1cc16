"""The stand-ins' signatures, what they refuse, and what the grid of results cannot show."""

import inspect

import pytest
import torch

import surekern as sk
from helpers.arrays import randn, transposed
from helpers.checks import assert_same_bits, reference
from helpers.scan_gradients import assert_close_to, exact_gradients
from helpers.scans import assert_accurate
from helpers.stand_in_calls import STAND_INS, drawn
from surekern.compat import causal_conv1d, fla, flash_attn, mamba_ssm

FLASH = (
    "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 alibi_slopes=None "
    "deterministic=False return_attn_probs=False"
)
VARLEN = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
DELTA = "scale=None initial_state=None output_final_state=False use_qk_l2norm_in_kernel=False"
BETA = "use_beta_sigmoid_in_kernel=False allow_neg_eigval=False state_v_first=False cu_seqlens=None"
# Of the releases that the stand-ins' `__version__` names.
SIGNATURES = {
    flash_attn.flash_attn_func: f"q k v {FLASH}",
    flash_attn.flash_attn_qkvpacked_func: f"qkv {FLASH}",
    flash_attn.flash_attn_kvpacked_func: f"q kv {FLASH}",
    flash_attn.flash_attn_varlen_func: f"q k v {VARLEN} {FLASH} block_table=None",
    flash_attn.flash_attn_varlen_qkvpacked_func: f"qkv cu_seqlens max_seqlen {FLASH}",
    flash_attn.flash_attn_varlen_kvpacked_func: f"q kv {VARLEN} {FLASH}",
    flash_attn.flash_attn_with_kvcache: "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None "
    "cache_seqlens=None cache_batch_idx=None cache_leftpad=None block_table=None softmax_scale=None "
    "causal=False window_size=(-1,-1) softcap=0.0 rotary_interleaved=True alibi_slopes=None num_splits=0 "
    "return_softmax_lse=False",
    flash_attn.layers.rotary.apply_rotary_emb: "x cos sin interleaved=False inplace=False seqlen_offsets=0 "
    "cu_seqlens=None max_seqlen=None",
    flash_attn.bert_padding.unpad_input: "hidden_states attention_mask unused_mask=None",
    flash_attn.bert_padding.pad_input: "hidden_states indices batch seqlen",
    causal_conv1d.causal_conv1d_fn: "x weight bias=None seq_idx=None initial_states=None "
    "return_final_states=False final_states_out=None activation=None",
    causal_conv1d.causal_conv1d_update: "x conv_state weight bias=None activation=None cache_seqlens=None "
    "conv_state_indices=None",
    mamba_ssm.selective_scan_fn: "u delta A B C D=None z=None delta_bias=None delta_softplus=False "
    "return_last_state=False",
    mamba_ssm.selective_state_update: "state x dt A B C D=None z=None dt_bias=None dt_softplus=False "
    "state_batch_indices=None",
    mamba_ssm.mamba_chunk_scan_combined: "x dt A B C chunk_size D=None z=None dt_bias=None "
    "initial_states=None seq_idx=None cu_seqlens=None dt_softplus=False dt_limit=(0.0,inf) "
    "return_final_states=False return_varlen_states=False",
    mamba_ssm.rmsnorm_fn: "x weight bias z=None eps=1e-06 group_size=None norm_before_gate=True",
    fla.chunk_gated_delta_rule: f"q k v g beta {DELTA} {BETA} cu_seqlens_cpu=None chunk_indices=None "
    "cp_context=None return_intermediate_states=False disable_recompute=False use_graph=False "
    "max_num_seqs=None **kwargs",
    fla.fused_recurrent_gated_delta_rule: f"q k v g=None gk=None gv=None beta=None {DELTA} "
    f"use_gate_in_kernel=False A_log=None dt_bias=None {BETA} **kwargs",
}


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__name__)
def test_a_signature_is_the_originals(function):
    parameters = (
        each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()
    )
    assert [str(each).replace(" ", "") for each in parameters] == SIGNATURES[function].split()


def first_call(kind, device, wanted=(), unwanted=()):
    """The first of the grid that has these keywords and not those, with every argument by name."""
    for seed in range(1, 1000, 2):
        function, args, kwargs = drawn(kind, seed, device)
        if kwargs.keys() >= set(wanted) and kwargs.keys().isdisjoint(unwanted):
            return function, dict(zip(inspect.signature(function).parameters, args, strict=False)) | kwargs
    raise AssertionError("the grid has no such call")


def cut(name, axis=0):
    return lambda given: {name: given[name].narrow(axis, 0, 1)}


UNSERVED, BAD = NotImplementedError, ValueError
REFUSALS = [
    (
        "dense",
        "",
        {"dropout_p": 0.1, "return_attn_probs": True},
        UNSERVED,
        "return_attn_probs with dropout_p",
    ),
    (
        "varlen-pages",
        "",
        {"dropout_p": 0.1, "return_attn_probs": False},
        UNSERVED,
        "dropout_p with a block_t",
    ),
    ("dense-qkv", "", cut("qkv", 2), BAD, r"qkv has shape .* must be \(batch, length, 3, heads, size\)"),
    ("varlen-kv", "", cut("kv", 1), BAD, "kv has shape"),
    ("kvcache", "k", lambda given: {"q": given["q"].half()}, TypeError, "q is torch.float16"),
    ("kvcache", "k", cut("q", 3), BAD, "does not fit"),
    ("kvcache", "k", {"alibi_slopes": torch.ones(3)}, BAD, "alibi_slopes has shape"),
    ("delta", "", lambda given: {"k": given["k"].repeat(1, 1, 1, 16)}, UNSERVED, "k with heads of 512"),
    ("delta", "initial_state", cut("initial_state", 3), BAD, "initial_state has shape"),
    ("kvcache", "k", {"v": None}, BAD, "k and v must be given together"),
    ("kvcache", "k", {"cache_seqlens": None}, BAD, "no cache_seqlens"),
    ("kvcache", "k", {"cache_seqlens": 80}, BAD, "kv_lens"),
    ("kvcache", "rotary_cos", {"k": None, "v": None}, BAD, "rotary_cos is given"),
    ("kvcache", "rotary_cos", {"rotary_sin": None}, BAD, "rotary_cos and rotary_sin"),
    ("kvcache", "k cache_batch_idx", cut("cache_batch_idx"), BAD, "cache_batch_idx has shape"),
    (
        "kvcache",
        "k block_table",
        lambda given: {"cache_leftpad": given["block_table"][:, 0]},
        BAD,
        "cache_leftpad is",
    ),
    ("rotary", "inplace", {"seqlen_offsets": 128}, BAD, "positions"),
    ("conv", "seq_idx", {"return_final_states": True}, BAD, "return_final_states"),
    ("conv", "seq_idx", cut("seq_idx", 1), BAD, "seq_idx has shape"),
    ("conv-update", "cache_seqlens", cut("cache_seqlens"), BAD, "cache_seqlens has shape"),
    ("conv-update", "cache_seqlens", {"activation": "relu"}, BAD, "activation"),
    ("mamba1", "", lambda given: {"A": given["A"] * 1j}, UNSERVED, "a complex A"),
    ("mamba1", "", cut("delta", 1), BAD, "delta has shape"),
    ("mamba2", "seq_idx", cut("seq_idx", 1), BAD, "seq_idx has shape"),
    ("mamba2", "cu_seqlens", {"cu_seqlens": None}, BAD, "needs cu_seqlens"),
    ("mamba2", "cu_seqlens", {"seq_idx": None, "cu_seqlens": torch.arange(3)}, UNSERVED, "without seq_idx"),
    ("mamba-update", "", cut("A", -1), BAD, "A has shape"),
    ("gated-norm", "", {"z": None, "group_size": 7}, BAD, "group_size is 7"),
    ("delta", "", {"cp_context": object()}, UNSERVED, "cp_context"),
    ("delta", "", {"return_intermediate_states": True}, UNSERVED, "return_intermediate_states"),
    ("delta", "", {"head_first": True}, UNSERVED, "head_first"),
    ("delta", "", {"use_gate_in_kernel": True, "A_log": None}, BAD, "A_log"),
    ("delta", "", {"allow_neg_eigval": True, "use_beta_sigmoid_in_kernel": False}, BAD, "allow_neg_eigval"),
    ("delta", "cu_seqlens", lambda given: {"v": given["v"].expand(2, -1, -1, -1)}, BAD, "a batch of 1"),
    ("delta-recurrent", "", lambda given: {"gk": given["k"]}, UNSERVED, "gk"),
    ("delta-recurrent", "", lambda given: {"gv": given["v"]}, UNSERVED, "gv"),
    ("delta-recurrent", "", lambda given: {"beta": given["v"]}, UNSERVED, "beta"),
    ("delta-recurrent", "", {"chunk_size": 64}, TypeError, "chunk_size"),
]


@pytest.mark.parametrize(("kind", "wanted", "change", "error", "words"), REFUSALS)
def test_a_refusal_names_its_cause_and_writes_nothing(kind, wanted, change, error, words):
    function, arguments = first_call(kind, "cpu", wanted.split())
    arguments |= change(arguments) if callable(change) else change
    before = {name: value.clone() for name, value in arguments.items() if torch.is_tensor(value)}
    with pytest.raises(error, match=words):
        function(**arguments)
    assert all(torch.equal(arguments[name], value) for name, value in before.items())


@pytest.mark.parametrize(
    "kind", [kind for kind, (*_, has_gradients) in STAND_INS.items() if not has_gradients]
)
def test_decoding_runs_while_autograd_records_and_only_its_backward_pass_raises(kind, device):
    function, arguments = first_call(kind, device, unwanted=["return_attn_probs", "return_softmax_lse"])
    expected = function(**first_call(kind, device, unwanted=["return_attn_probs", "return_softmax_lse"])[1])
    arguments["q" if "q" in arguments else "x"].requires_grad_()
    found = function(**arguments)
    assert_same_bits(found.detach(), expected)
    with pytest.raises(NotImplementedError, match="a gradient is needed"):
        found.mul_(2).sum().backward()


@pytest.mark.parametrize("is_packed", [False, True])
def test_dropout_follows_the_generator(is_packed, device):
    q = torch.zeros(1, 64, 2, 64, device=device)
    v = torch.eye(64, device=device)[None, :, None].expand_as(q)
    offsets = torch.tensor([0, 64], dtype=torch.int32, device=device)

    def weights(seed):
        torch.manual_seed(seed)
        if is_packed:
            return flash_attn.flash_attn_varlen_func(q[0], q[0], v[0], offsets, offsets, 64, 64, 0.25)
        return flash_attn.flash_attn_func(q, q, v, 0.25)

    assert float((weights(1) == 0).float().mean()) == pytest.approx(0.25, abs=0.02)
    assert float(weights(1).max()) == pytest.approx(1 / 48)
    assert torch.equal(weights(1), weights(1))
    assert not torch.equal(weights(1), weights(2))


def test_states_have_the_originals_types_and_layouts(device):
    function, arguments = first_call("delta", device, ["state_v_first", "output_final_state"])
    for needs_gradient in (False, True):
        state = function(**arguments | {"v": arguments["v"].bfloat16().requires_grad_(needs_gradient)})[1]
        assert (state.dtype, state.is_contiguous()) == (torch.float32, True)
    function, arguments = first_call("mamba2", device, ["return_final_states", "return_varlen_states"], ["z"])
    results = function(**arguments | {name: arguments[name].bfloat16() for name in "xBC"})
    assert [result.dtype for result in results] == [torch.bfloat16, torch.float32, torch.bfloat16]


def test_a_convolution_trains_with_one_array_for_both_states(device):
    x, weight, states = (randn(*shape, device=device) for shape in [(2, 8, 9), (8, 4), (2, 8, 3)])
    weight.requires_grad_()
    expected = sk.causal_conv1d(x, weight, state=states.clone(), return_state=True)
    y, returned = causal_conv1d.causal_conv1d_fn(x, weight, None, None, states, True, states)
    assert (returned.requires_grad, states.requires_grad) == (True, False)
    assert_same_bits((y, states, returned), (*expected, expected[1]))
    assert_same_bits(*(torch.autograd.grad(each.sum(), weight) for each in (y, expected[0])))


@pytest.mark.parametrize(
    "part_of", [lambda qkv: qkv, lambda qkv: (qkv * 1).unbind()[1]], ids=["leaf", "split"]
)
def test_rotary_trains_in_place_where_autograd_records_no_write(part_of, device):
    leaf, (cos, sin) = randn(2, 2, 5, 2, 8, device=device), randn(2, 5, 4, device=device)
    leaf = (leaf[0] if part_of(leaf) is leaf else leaf).requires_grad_()
    expected = flash_attn.layers.rotary.apply_rotary_emb(part_of(leaf), cos, sin)
    x = part_of(leaf)
    found = flash_attn.layers.rotary.apply_rotary_emb(x, cos, sin, inplace=True)
    assert_same_bits((found, x), (expected, expected))
    assert_same_bits(*(torch.autograd.grad(y, leaf, expected.detach()) for y in (found, expected)))


def test_the_scans_results_have_the_originals_order_in_memory(device):
    function, arguments = first_call("mamba2", device, unwanted=["return_final_states", "cu_seqlens"])
    assert function(**arguments | {"x": transposed(arguments["x"])}).is_contiguous()
    u, A, B = (
        randn(2, 9, 4, device=device).mT,
        -torch.ones(4, 8, device=device),
        randn(2, 8, 9, device=device),
    )
    assert mamba_ssm.selective_scan_fn(u, u.abs(), A, B, B).is_contiguous()


def test_tokens_past_the_last_offset_are_scanned_too(device):
    x, A = randn(1, 9, 2, 8, device=device), -torch.ones(2, device=device)
    seq_idx = torch.tensor([[0] * 4 + [1] * 5], device=device)
    inputs = x, x[..., 0].abs(), A, x, x, 64
    y, states = mamba_ssm.mamba_chunk_scan_combined(
        *inputs, seq_idx=seq_idx, cu_seqlens=seq_idx.new_tensor([0, 4]), return_varlen_states=True
    )
    assert len(states) == 1
    assert_same_bits(y, mamba_ssm.mamba_chunk_scan_combined(*inputs, seq_idx=seq_idx))


@pytest.mark.sanitize
def test_long_padding_between_a_few_documents_is_zero(device):
    lengths, numbers = torch.tensor([700, 1500, 3, 797]), torch.tensor([0, -1, 1, -1])
    seq_idx = numbers.repeat_interleave(lengths).int().to(device)[None]
    x, weight = transposed(randn(1, 40, 3000, device=device)), randn(40, 4, device=device)
    expected = torch.zeros_like(x)
    for tokens in (slice(700), slice(2200, 2203)):
        expected[..., tokens] = sk.causal_conv1d(x[..., tokens], weight)
    x.masked_fill_(seq_idx < 0, torch.nan)
    assert torch.equal(causal_conv1d.causal_conv1d_fn(x, weight, seq_idx=seq_idx), expected)


def test_a_scan_trains_on_any_number_of_documents_without_a_wait(cuda):
    x, B, C = (randn(1, 600, 2, 64, device=cuda, dtype=torch.bfloat16) for _ in range(3))
    dt, A = torch.rand(1, 600, 2, device=cuda), -torch.rand(2, device=cuda)
    tokens = torch.arange(600, device=cuda)
    seq_idx = (tokens[None] // 300).int()

    def train():
        leaf = x.detach().requires_grad_()
        y = mamba_ssm.mamba_chunk_scan_combined(leaf, dt, A, B, C, 64, seq_idx=seq_idx)
        return y.detach(), *torch.autograd.grad(y, leaf, x)

    train()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y, grad_x = train()
    for each in (200, 2, 1):
        seq_idx.copy_(tokens // each)
        graph.replay()
        assert_same_bits((y, grad_x), train())
        rows = {
            name: array.view(-1, each, *array.shape[2:])
            for name, array in zip(("x", "dt", "B", "C"), (x, dt, B, C), strict=True)
        }
        rows["A"] = A
        assert_accurate(y.view_as(rows["x"]), reference("selective_scan", **rows), x.dtype)
        exact = exact_gradients("selective_scan", rows, [rows["x"]])
        assert_close_to({"x": grad_x.view_as(rows["x"])}, {"x": exact["x"]}, x.dtype)


def test_padding_is_removed_and_restored(device):
    padding = flash_attn.bert_padding
    hidden = randn(3, 4, 2, 5, device=device).requires_grad_()
    mask = torch.tensor([[1, 1, 0, 0], [0, 0, 0, 0], [0, 1, 1, 1]], device=device)
    packed, indices, offsets, longest, used = padding.unpad_input(hidden, mask)
    assert torch.equal(packed, hidden[mask.bool()])
    assert (indices.tolist(), offsets.tolist(), longest) == ([0, 1, 9, 10, 11], [0, 2, 2, 5], 3)
    assert (offsets.dtype, used.dtype, used.tolist()) == (torch.int32, torch.int32, [2, 0, 3])
    restored = padding.pad_input(packed, indices, 3, 4)
    assert torch.equal(restored, hidden * mask[..., None, None])
    assert torch.equal(torch.autograd.grad(restored, hidden, hidden)[0], restored)

    *_, offsets, longest, used = padding.unpad_input(hidden, mask.bool(), mask.flip(0).bool())
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 4, 4, 8], 4, [2, 0, 3])
    lengths = torch.tensor([[1, 2, 0, 0], [0, 0, 0, 0], [4, 0, 0, 0]], device=device)
    _, indices, offsets, longest = padding.unpad_input_for_concatenated_sequences(hidden, lengths)
    assert (indices.tolist(), offsets.tolist(), longest) == ([0, 1, 2, 8, 9, 10, 11], [0, 1, 3, 7], 4)
    rows, whole = padding.index_first_axis_residual(hidden, indices[:2])
    assert torch.equal(rows, hidden[:2])
    assert torch.equal(whole, hidden)


@pytest.mark.parametrize("kind", STAND_INS)
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=["strided", "jagged"])
def test_a_nested_tensor_is_named(kind, layout):
    function, arguments = first_call(kind, "cpu")
    name, first = next(iter(arguments.items()))
    with pytest.raises(TypeError, match="is a nested tensor"):
        function(**arguments | {name: torch.nested.as_nested_tensor(list(first), layout=layout)})
