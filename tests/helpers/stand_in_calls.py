"""Seeded calls of every stand-in, over the arguments of its original."""

import random
from itertools import accumulate

import torch

from helpers.arrays import FLOATS, randn, transposed
from surekern.compat import causal_conv1d, fla, flash_attn, mamba_ssm


class Draws(random.Random):
    """Half of the calls are float32, whose tolerance hides the least."""

    def __init__(self, seed, device):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.device, self.dtype = device, torch.float32 if seed % 2 else FLOATS[seed // 2 % 2]

    def coin(self):
        return self.random() < 0.5

    def maybe(self, value):
        return value if self.coin() else None

    def some(self, **options):
        """Each is given or left to its default."""
        return {name: value for name, value in options.items() if self.coin()}

    def values(self, *shape, scale=1.0):
        return randn(*shape, device=self.device, dtype=self.dtype, scale=scale)

    def floats(self, *shape, scale=1.0):
        return randn(*shape, device=self.device, scale=scale)

    def integers(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def offsets(self, lengths):
        return self.integers([0, *accumulate(lengths)])

    def rows(self, count, pool, with_padding=False):
        rows = self.sample(range(pool), count)
        return self.integers([-1 if with_padding and self.random() < 0.3 else row for row in rows])

    def documents(self, batch, length, with_padding=False):
        rows = [list(accumulate(self.random() < 0.15 for _ in range(length))) for _ in range(batch)]
        blank = self.randrange(4) if with_padding else None
        return self.integers([[-1 if number == blank else int(number) for number in row] for row in rows])


def _scoring(draw, batch, heads):
    slopes = draw.floats(*draw.choice([(heads,), (batch, heads)]), scale=0.1).abs()
    window = draw.choice([(-1, -1), (5, -1), (-1, 3), (9, 0), (4, 6)])
    return draw.some(softmax_scale=0.2, causal=True, window_size=window, softcap=4.0, alibi_slopes=slopes)


def _training(draw, batch, heads):
    return _scoring(draw, batch, heads) | draw.some(dropout_p=0.0, deterministic=True, return_attn_probs=True)


def _heads(draw):
    return 4, draw.choice([1, 2, 4]), draw.choice([16, 40, 64])


def _dense(draw):
    (heads, kv_heads, size), lengths = _heads(draw), [draw.choice([7, 33, 70]) for _ in range(2)]
    q, kv = draw.values(2, lengths[0], heads, size), draw.values(2, lengths[1], 2, kv_heads, size)
    return [q, kv], _training(draw, 2, heads)


def _packed(draw):
    heads, kv_heads, size = _heads(draw)
    queries, keys = ([draw.choice([0, 1, 9, 40]), 21, draw.choice([3, 70])] for _ in range(2))
    q, kv = draw.values(sum(queries), heads, size), draw.values(sum(keys), 2, kv_heads, size)
    longest = draw.choice([int, draw.integers])(max(queries))
    return [q, kv, draw.offsets(queries), draw.offsets(keys), longest, max(keys)], _training(draw, 3, heads)


def _unpacked(make):
    def call(draw):
        (q, kv, *rest), options = make(draw)
        return [q, *(part.clone() for part in kv.unbind(-3)), *rest], options

    return call


def _dense_qkv(draw):
    return [draw.values(2, draw.choice([7, 70]), 3, 4, draw.choice([16, 64]))], _training(draw, 2, 4)


def _packed_qkv(draw):
    lengths = [draw.choice([0, 9]), 40, 5]
    return [draw.values(sum(lengths), 3, 4, 32), draw.offsets(lengths), 40], _training(draw, 3, 4)


def _table(draw, batch, pages):
    return draw.rows(batch * pages, batch * pages + 2).view(batch, pages)


def _packed_on_pages(draw):
    (q, kv, *sequences), options = _packed(draw)
    caches = (draw.values(3 * 5 + 2, 16, *kv.shape[2:]) for _ in range(2))
    return [q, *caches, *sequences], options | {"block_table": _table(draw, 3, 5)}


def _tables(draw, size):
    angles = draw.floats(128, draw.choice([size // 2, size // 4]), scale=3)
    return [table.to(draw.dtype) for table in (angles.cos(), angles.sin())]


def _with_cache(draw):
    (heads, kv_heads, size), batch, queries = _heads(draw), 3, draw.choice([1, 1, 4, 20])
    options = _scoring(draw, batch, heads) | draw.some(num_splits=2, return_softmax_lse=True)
    lengths = [draw.randrange(2, 60) for _ in range(batch)]
    if draw.random() < 0.3:
        shape, options["block_table"] = (batch * 5 + 2, 16), _table(draw, batch, 5)
    else:
        options |= draw.some(cache_batch_idx=draw.rows(batch, 5), cache_leftpad=draw.integers([1, 0, 2]))
        shape = draw.choice([5, 5 if "cache_batch_idx" in options else batch]), 80
    caches = [draw.values(*shape, kv_heads, size) for _ in range(2)]
    if draw.random() < 0.25:  # stored heads first
        caches = [cache.transpose(1, 2).contiguous().transpose(1, 2) for cache in caches]
    options["cache_seqlens"] = draw.choice([draw.integers(lengths), draw.integers(lengths), lengths[0]])
    if draw.random() < 0.7:
        new = draw.choice([queries, queries, 3])
        options |= {name: draw.values(batch, new, kv_heads, size) for name in "kv"}
        if draw.random() < 0.6:
            options["rotary_cos"], options["rotary_sin"] = _tables(draw, size)
            options |= draw.some(rotary_interleaved=False)
    elif draw.coin():
        del options["cache_seqlens"]
    return [draw.values(batch, queries, heads, size), *caches], options


def _rotary(draw):
    offsets = draw.choice([11, draw.integers([4, 0, 50])])
    options = draw.some(interleaved=True, inplace=True, seqlen_offsets=offsets)
    tokens = (3, draw.choice([1, 9]))
    if draw.coin():
        tokens, options["cu_seqlens"], options["max_seqlen"] = (19,), draw.offsets([7, 0, 12]), 12
    return [draw.values(*tokens, 4, 32), *_tables(draw, 32)], options


def _filter(draw, channels):
    width = draw.choice([2, 3, 4])
    options = draw.some(bias=draw.floats(channels), activation=draw.choice(["silu", "swish"]))
    return draw.choice([draw.floats, draw.values])(channels, width), options


def _convolution(draw):
    batch, channels, length = draw.choice([1, 3]), 24, draw.choice([2, 13, 50])
    weight, options = _filter(draw, channels)
    states = [transposed(draw.values(batch, channels, weight.shape[1] - 1)) for _ in range(2)]
    options |= draw.some(initial_states=states[0])
    if draw.coin():
        options["seq_idx"] = draw.documents(batch, length, draw.coin())
    else:
        options |= draw.some(return_final_states=True, final_states_out=states[1])
    x = draw.choice([transposed, transposed, torch.clone])(draw.values(batch, channels, length))
    return [x, weight], options


def _convolution_step(draw):
    batch, channels = 4, draw.choice([24, 600])
    weight, options = _filter(draw, channels)
    seen = draw.integers([draw.randrange(20) for _ in range(batch)])
    options |= draw.some(cache_seqlens=seen, conv_state_indices=draw.rows(batch, 6, with_padding=True))
    rows, entries = 6 if "conv_state_indices" in options else batch, weight.shape[1] + draw.choice([-1, 0, 3])
    state = draw.choice([transposed, torch.clone])(draw.values(rows, channels, entries))
    return [draw.values(batch, channels, *draw.choice([(), (1,), (3,), (9,)])), state, weight], options


def _steps(draw, softplus, *shape):
    return draw.values(*shape) - 1 if softplus else draw.values(*shape, scale=0.3).abs()


def _mamba1(draw):
    batch, channels, length, entries, softplus = (
        2,
        12,
        draw.choice([1, 37]),
        draw.choice([8, 16]),
        draw.coin(),
    )
    shapes = [(batch, entries, length), (batch, 1, entries, length), (batch, 3, entries, length)]
    shapes = (
        [draw.choice(shapes)] * 2 if draw.random() < 0.6 else draw.sample([*shapes, (channels, entries)], 2)
    )
    B, C = ((draw.floats if len(shape) == 2 else draw.values)(*shape) for shape in shapes)
    u, z = (draw.values(batch, channels, length) for _ in range(2))
    options = draw.some(
        D=draw.floats(channels),
        z=z,
        delta_bias=draw.floats(channels, scale=0.2).abs(),
        return_last_state=True,
    )
    A = -draw.floats(channels, entries).abs()
    return [u, _steps(draw, softplus, *u.shape), A, B, C], options | {"delta_softplus": softplus}


def _mamba_step(draw):
    batch, entries, softplus, form = 3, 16, draw.coin(), draw.choice(["Mamba-1", "tied", "untied"])
    channels, groups = ((20,), ()) if form == "Mamba-1" else ((4, 8), (draw.choice([1, 2]),))
    own = (4, 1) if form == "tied" else channels
    dt = _steps(draw, softplus, batch, *own).expand(batch, *channels)
    A = (-draw.floats(*own, 1 if form == "tied" else entries).abs()).expand(*channels, entries)
    options = draw.some(
        D=draw.floats(*own).expand(channels),
        z=draw.values(batch, *channels),
        dt_bias=draw.floats(*own, scale=0.2).abs().expand(channels),
        state_batch_indices=draw.rows(batch, 5, with_padding=True),
    )
    state = draw.floats(5 if "state_batch_indices" in options else batch, *channels, entries)
    state = draw.choice([transposed, torch.clone])(
        state.to(draw.choice([torch.float32, draw.dtype, FLOATS[1]]))
    )
    B, C = (draw.values(batch, *groups, entries) for _ in range(2))
    return [state, draw.values(batch, *channels), dt, A, B, C], options | {"dt_softplus": softplus}


def _mamba2(draw):
    batch, length, heads, size, entries = draw.choice([1, 2]), draw.choice([5, 45]), 8, 16, 32
    groups, softplus = draw.choice([1, 2]), draw.coin()
    x, z = (draw.values(batch, length, heads, size) for _ in range(2))
    options = draw.some(
        D=draw.floats(*draw.choice([(heads,), (heads, size)])),
        z=z,
        dt_bias=draw.floats(heads, scale=0.2),
        initial_states=draw.choice([draw.floats, draw.values])(batch, heads, size, entries),
        seq_idx=draw.documents(batch, length),
        dt_limit=(0.05, 0.5),
        return_final_states=True,
    )
    if batch == 1 and draw.coin():
        lengths = (
            options["seq_idx"][0].unique(return_counts=True)[1].tolist() if "seq_idx" in options else [length]
        )
        options |= {"cu_seqlens": draw.offsets(lengths), "return_varlen_states": True}
    B, C = (draw.values(batch, length, groups, entries) for _ in range(2))
    # Without softplus some steps are negative, which the default limit raises to 0.
    dt = draw.values(batch, length, heads, scale=0.5) + (-1 if softplus else 0.3)
    return [x, dt, -draw.floats(heads).abs(), B, C, 64], options | {"dt_softplus": softplus}


def _gated_norm(draw):
    shape = (*draw.choice([(9,), (2, 7)]), 48)
    options = draw.some(eps=0.1, group_size=draw.choice([12, 48]), norm_before_gate=False)
    options |= {"z": draw.values(*shape)} if draw.random() < 0.7 else {}
    return [draw.values(*shape), draw.floats(48), draw.maybe(draw.floats(48))], options


def _delta_rule(draw, is_recurrent=False):
    batch, length, heads, keys, values = 2, draw.choice([1, 4, 41]), 4, 32, draw.choice([24, 24, 24, 272])
    options = draw.some(scale=0.3, output_final_state=True, use_qk_l2norm_in_kernel=True, state_v_first=True)
    sequences = batch
    if draw.random() < 0.4:
        batch, sequences, length, options["cu_seqlens"] = (
            1,
            3,
            length + 9,
            draw.offsets([length, 0, 9]).long(),
        )
    state = draw.floats(sequences, heads, *((values, keys) if "state_v_first" in options else (keys, values)))
    g, beta = draw.floats(batch, length, heads), draw.values(batch, length, heads)
    options |= draw.some(initial_state=state) | {"g": -g.abs(), "beta": beta.sigmoid()}
    if draw.random() < 0.3:
        options |= {"use_gate_in_kernel": True, "g": g, "A_log": draw.floats(heads, scale=0.3)}
        options |= draw.some(dt_bias=draw.floats(heads))
    elif is_recurrent and draw.coin():
        del options["g"]
    if draw.random() < 0.3:
        options |= {"use_beta_sigmoid_in_kernel": True, "beta": beta} | draw.some(allow_neg_eigval=True)
    elif is_recurrent and draw.coin():
        del options["beta"]
    if not is_recurrent:
        options |= draw.some(chunk_size=32, disable_recompute=True, head_first=False)
    key_heads = draw.choice([2, 4])
    q, k = (draw.values(batch, length, key_heads, keys, scale=0.15) for _ in range(2))
    return [q, k, draw.values(batch, length, heads, values)], options


# The function, what makes its arguments, and whether it has gradients.
STAND_INS = {
    "dense": (flash_attn.flash_attn_func, _unpacked(_dense), True),
    "dense-kv": (flash_attn.flash_attn_kvpacked_func, _dense, True),
    "dense-qkv": (flash_attn.flash_attn_qkvpacked_func, _dense_qkv, True),
    "varlen": (flash_attn.flash_attn_varlen_func, _unpacked(_packed), True),
    "varlen-kv": (flash_attn.flash_attn_varlen_kvpacked_func, _packed, True),
    "varlen-qkv": (flash_attn.flash_attn_varlen_qkvpacked_func, _packed_qkv, True),
    "varlen-pages": (flash_attn.flash_attn_varlen_func, _packed_on_pages, False),
    "kvcache": (flash_attn.flash_attn_with_kvcache, _with_cache, False),
    "rotary": (flash_attn.layers.rotary.apply_rotary_emb, _rotary, True),
    "conv": (causal_conv1d.causal_conv1d_fn, _convolution, True),
    "conv-update": (causal_conv1d.causal_conv1d_update, _convolution_step, False),
    "mamba1": (mamba_ssm.selective_scan_fn, _mamba1, True),
    "mamba2": (mamba_ssm.mamba_chunk_scan_combined, _mamba2, True),
    "mamba-update": (mamba_ssm.selective_state_update, _mamba_step, False),
    "gated-norm": (mamba_ssm.rmsnorm_fn, _gated_norm, True),
    "delta": (fla.chunk_gated_delta_rule, _delta_rule, True),
    "delta-recurrent": (fla.fused_recurrent_gated_delta_rule, lambda draw: _delta_rule(draw, True), True),
}


def drawn(kind, seed, device):
    """The function, its arguments and its keywords. The same seed gives the same values again."""
    function, make, _ = STAND_INS[kind]
    return function, *make(Draws(seed, device))
