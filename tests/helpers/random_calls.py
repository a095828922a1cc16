"""Random valid calls of each public function: sizes, types and options."""

from functools import partial
from itertools import pairwise

import torch

from helpers.arrays import FLOAT8, FLOATS


class Choices:
    """`stretch` multiplies the sizes that a real call has most of."""

    def __init__(self, random, device, dtype=None, stretch=1):
        self.random, self.device, self.stretch = random, device, stretch
        self.dtype = dtype or random.choice(FLOATS)
        self.generator = torch.Generator().manual_seed(random.getrandbits(32))

    def pick(self, *options):
        return self.random.choice(options)

    def size(self, most, least=0):
        """Of any magnitude, and often at or beside a power of two, where tiles end."""
        if self.random.random() < 0.04:
            return least
        size = round(2 ** self.random.uniform(0, (most + 1).bit_length()))
        size = self.pick(size, self.random.randint(1, max(most, 1)), 1 << size.bit_length() - 1)
        return min(max(size + self.pick(-1, 0, 0, 0, 1), least, 1), most)

    def length(self, most, least=0):
        return self.size(most, least) if self.stretch == 1 else self.stretch * most - self.size(most)

    def some(self, **options):
        return {name: value for name, value in options.items() if self.random.random() < 0.4}

    def values(self, *shape, dtype=None, may_broadcast=True):
        own = [1 if may_broadcast and self.random.random() < 0.04 else size for size in shape]
        values = torch.randn(own, generator=self.generator).to(dtype or self.dtype)
        return values.to(self.device).expand(shape)

    def parameter(self, *shape):
        return self.values(*shape, dtype=self.pick(self.dtype, self.dtype, *FLOATS))

    def array(self, items, dtype=None):
        return torch.tensor(items, dtype=dtype or self.pick(torch.int32, torch.int64), device=self.device)

    def each(self, count, *options, dtype=None):
        return self.array([self.pick(*options) for _ in range(count)], dtype)

    def up_to(self, limits):
        return [self.pick(limit, self.random.randint(0, limit)) for limit in limits]

    def offsets(self, sequences, tokens):
        return [0, *sorted(self.random.randint(0, tokens) for _ in range(sequences))]


def _rows(choose, widest):
    width = choose.size(choose.pick(widest // 16, widest), least=1)
    leading = [choose.size(3) for _ in range(choose.pick(0, 0, 1, 2))]
    rows = [choose.length(min(widest // width + 1, 300))] if leading or choose.pick(0, 1, 1, 1, 1) else []
    return (*leading, *rows, width)


def _norm_options(choose, width):
    options = choose.some(weight=choose.parameter(width), bias=choose.parameter(width), weight_offset=1.0)
    if "weight" not in options:
        options.pop("weight_offset", None)
    if choose.random.random() < 0.15:
        options["out_scale"] = choose.pick(0.25, choose.array([0.25], torch.float32))
    return options | {"eps": 0.1}  # a narrow row may have next to no variance


def _norm(choose):
    shape = _rows(choose, 40000)
    return [choose.values(*shape)], _norm_options(choose, shape[-1])


def _add_norm(choose):
    (x,), options = _norm(choose)
    return [x, choose.values(*x.shape, dtype=choose.pick(x.dtype, torch.float32))], options


def _gated_norm(choose):
    *leading, group_size = _rows(choose, 8000)
    shape = *leading, group_size * choose.pick(1, 1, 2, 5)
    options = choose.some(weight=choose.parameter(shape[-1]), norm_first=True, group_size=group_size)
    return [choose.values(*shape), choose.values(*shape)], options | {"eps": 0.1}


def _filter_and_state(choose, sequences, channels):
    width, spare = choose.pick(1, 2, 3, 4, 4, 4, 5, 6, 7, 8), choose.pick(0, 0, 1, 4)
    options = choose.some(bias=choose.parameter(channels), activation="silu")
    options |= choose.some(rewind=choose.array(choose.up_to([spare] * sequences)))
    options |= choose.some(slots=choose.array(choose.random.sample(range(-1, sequences + 2), sequences)))
    rows = sequences + 2 * ("slots" in options)
    state = choose.values(rows, channels, width - 1 + spare, may_broadcast=False)
    return choose.parameter(channels, width), state, options | {"return_state": True}


def _conv(choose):
    sequences, channels, length = choose.size(4), choose.size(140), choose.length(choose.pick(40, 1100))
    weight, state, options = _filter_and_state(choose, sequences, channels)
    options |= {"state": state} | choose.some(has_state=choose.each(sequences, 0, 1, dtype=torch.bool))
    options = choose.pick(options, options, choose.some(activation="silu", return_state=True))
    form = choose.pick("time last", "channels last", "packed")
    if form == "packed":
        offsets = choose.array(choose.offsets(sequences, length))
        return [choose.values(length, channels), weight], options | {"cu_seqlens": offsets}
    if form == "time last":
        return [choose.values(sequences, channels, length), weight], options
    return [choose.values(sequences, length, channels).mT, weight], options


def _update(choose):
    sequences, channels = choose.length(9), choose.size(1100)
    weight, state, options = _filter_and_state(choose, sequences, channels)
    return [choose.values(sequences, channels, *choose.pick([], [choose.size(9)])), state, weight], options


def _filters(choose):
    rows = choose.length(9)
    ranges = {"temperature": (0.0, 0.5, 1.0, 2.0), "top_p": (0.1, 0.9, 1.0), "min_p": (0.0, 0.05)}
    settings = {
        name: choose.pick(choose.pick(*options), choose.each(rows, *options, dtype=torch.float32))
        for name, options in ranges.items()
    }
    settings["top_k"] = choose.pick(choose.size(3000), choose.each(rows, 0, 1, 50, 2000))
    return [choose.values(rows, choose.size(choose.pick(2000, 70000), least=1))], choose.some(**settings)


def _sample(choose):
    (logits,), settings = _filters(choose)
    seed = choose.pick(7, choose.each(len(logits), *range(99)))
    return [logits], settings | {"seed": seed, "step": 3, "logprobs": "filtered"}


def _ids(choose, vocabulary, *shape):
    """With repeats, and some padding."""
    ids = torch.randint(-1, choose.size(vocabulary, least=1), shape, generator=choose.generator)
    return torch.where(ids < 0, ids, vocabulary - 1 - ids).to(
        choose.device, choose.pick(torch.int32, torch.int64)
    )


def _logits(choose, *more):
    return choose.values(choose.length(9), *more, choose.size(choose.pick(2000, 70000), least=1))


def _processing(choose):
    logits, history, biases = _logits(choose), choose.size(choose.pick(40, 9000)), choose.size(300)
    rows, vocabulary = logits.shape
    lengths = {name: choose.array(choose.up_to([history] * rows)) for name in ("token_lens", "prompt_lens")}
    options = {"tokens": _ids(choose, vocabulary, choose.pick(rows, rows, 1), history)} | choose.some(
        **lengths
    )
    for name in ("repetition_penalty", "presence_penalty", "frequency_penalty"):
        options[name] = choose.pick(1.25, choose.each(rows, 0.5, 1.0, 2.0, dtype=torch.float32))
    # Eighths, whose sums are exact.
    bias = {
        "bias_ids": _ids(choose, vocabulary, rows, biases),
        "bias_values": (8 * choose.parameter(rows, biases)).round() / 8,
    }
    words = max(vocabulary // 32 + choose.pick(-2, 0, 1, 1, 3), 0)
    allowed = torch.randint(-(2**31), 2**31, (rows, words), generator=choose.generator, dtype=torch.int32)
    return [logits], choose.pick(options, options, {}) | choose.pick(bias, {}) | choose.some(
        allowed=allowed.to(choose.device)
    )


def _top_logprobs(choose):
    logits = _logits(choose)
    return [logits, choose.size(min(logits.shape[-1], 512))], {}


def _token_logprobs(choose):
    logits = _logits(choose)
    return [logits, _ids(choose, logits.shape[-1], len(logits))], {}


def _verification(choose):
    (first,), settings = _filters(choose)
    (batch, vocabulary), drafts = first.shape, choose.size(3)
    logits = choose.values(batch, drafts + 1, vocabulary)
    guesses = logits[:, :-1].float() + choose.pick(0.1, 2.0) * choose.values(batch, drafts, vocabulary)
    draft_probs = choose.pick(None, guesses.softmax(-1).to(choose.pick(*FLOATS)))
    settings |= choose.some(draft_lens=choose.array(choose.up_to([drafts] * batch)))
    seed = choose.pick(7, choose.each(batch, *range(99)))
    return [logits, guesses.argmax(-1), draft_probs], settings | {"seed": seed, "step": 3}


def _rope(choose):
    size = choose.pick(64, 128, choose.pick(72, 80, 96, 256), choose.size(1024, least=1))
    pairs = choose.pick(size // 2, size // 2, size // 4, choose.size(size // 2) if size > 1 else 0)
    tokens = *choose.pick([], [choose.size(3)]), choose.length(20)
    q, k = (choose.values(*tokens, choose.size(most), size) for most in (11, 3))
    options = choose.some(q_weight=choose.parameter(size), k_weight=choose.parameter(size))
    options |= choose.some(interleaved=True, weight_offset=1.0) | {"eps": 0.1}
    rows = choose.pick(tokens, tokens[-1:])
    if choose.pick(False, True):
        options["positions"], rows = _ids(choose, 30, *rows).clamp(min=0), (30,)
    angles = 3 * choose.parameter(*rows, pairs)
    return [q, k], options | {
        "cos": angles.cos(),
        "sin": angles.sin().to(choose.pick(angles.dtype, torch.float32)),
    }


def _gated_activation(choose):
    shape = _rows(choose, 40000)
    options = {"activation": choose.pick("silu", "gelu", "gelu_tanh")}
    if choose.random.random() < 0.15:
        options["out_scale"] = choose.pick(0.25, choose.array([0.25], torch.float32))
    return [choose.values(*shape), choose.values(*shape)], options


def _heads(choose):
    """The last two axes of q, k and v."""
    kv_heads = choose.pick(1, 2, 3)
    size = choose.pick(64, 128, choose.pick(16, 32, 40, 80, 96, 192, 256), choose.size(576, least=1))
    v_size = choose.pick(size, size, size, choose.pick(64, 128, choose.size(576, least=1)))
    return (kv_heads * choose.pick(1, 2, 5), size), (kv_heads, size), (kv_heads, v_size)


def _score_options(choose, heads):
    window = tuple(choose.pick(None, choose.size(200)) for _ in range(2))
    slopes = choose.each(heads, 0.25, 0.03, 0.004, dtype=torch.float32)
    options = choose.some(window=window, softcap=5.0, alibi_slopes=slopes, batch_invariant=True)
    options = choose.pick(options, {}) | choose.some(sinks=choose.parameter(heads))
    return options | {"causal": choose.pick(False, True), "return_lse": True}


def _dropout(choose, batch):
    return choose.pick({}, {}, {"dropout": 0.2, "seed": 3, "step": choose.each(batch, 0, 1, 2)})


def _queries(choose):
    return choose.pick(choose.size(16), choose.length(200), choose.length(200))


def _attention(choose):
    (q, k, v), batch, queries, keys = _heads(choose), choose.size(3), _queries(choose), choose.length(400)
    kv_lens = choose.up_to([keys] * batch)
    lengths = {"q_lens": choose.array(choose.up_to([queries] * batch)), "kv_lens": choose.array(kv_lens)}
    lengths |= choose.some(kv_starts=choose.array(choose.up_to([length // 2 for length in kv_lens])))
    options = _score_options(choose, q[0]) | choose.pick({}, lengths) | _dropout(choose, batch)
    options |= choose.some(q_offset=choose.pick(0, choose.each(batch, -9, 0, 70)))
    if choose.random.random() < 0.25:
        mask = choose.parameter(choose.pick(1, batch), choose.pick(1, q[0]), queries, keys)
        options["mask"] = choose.pick(mask, mask > -1)
    return [choose.values(batch, queries, *q), *(choose.values(batch, keys, *x) for x in (k, v))], options


def _packed_attention(choose):
    (q, k, v), batch, queries, keys = _heads(choose), choose.size(5), _queries(choose), choose.length(500)
    offsets = [choose.array(choose.offsets(batch, tokens)) for tokens in (queries, keys)]
    options = (
        _score_options(choose, q[0]) | choose.some(max_seqlen_q=choose.size(300)) | _dropout(choose, batch)
    )
    return [choose.values(queries, *q), *(choose.values(keys, *x) for x in (k, v)), *offsets], options


def _paged(choose, k, v, offsets_name):
    """The new tokens' leading axes, the arguments from the caches on, and options."""
    batch, tokens, page_size = choose.size(4), _queries(choose), choose.pick(1, 5, 16, 16, 48, 256)
    leading, new, options = (batch, tokens), [tokens] * batch, {}
    if choose.pick(False, True):
        offsets = choose.offsets(batch, tokens)
        leading, options = (tokens,), {offsets_name: choose.array(offsets)}
        new = [end - start for start, end in pairwise(offsets)]
    lengths = [choose.pick(0, count, *[count + choose.length(400)] * 4) for count in new]
    most = max(lengths, default=0) // page_size + 1
    table = choose.array(choose.random.sample(range(batch * most), batch * most)).view(batch, most)
    dtype = choose.pick(None, None, FLOAT8)
    if dtype:
        options |= {"k_scale": 0.5, "v_scale": choose.each(k[0], 0.5, 1.0, dtype=torch.float32)}
    caches = [choose.values(batch * most, page_size, *x, dtype=dtype, may_broadcast=False) for x in (k, v)]
    return leading, [*caches, table, choose.array(lengths)], options


def _paged_attention(choose):
    q, k, v = _heads(choose)
    leading, cache, options = _paged(choose, k, v, "cu_seqlens_q")
    return [choose.values(*leading, *q), *cache], options | _score_options(choose, q[0])


def _append(choose):
    _, k, v = _heads(choose)
    leading, cache, options = _paged(choose, k, v, "cu_seqlens")
    return [choose.values(*leading, *k), choose.values(*leading, *v), *cache], options


def _merge(choose):
    shape = choose.length(40), choose.size(5), choose.size(512, least=1)
    parts = [(choose.values(*shape), choose.values(*shape[:-1], dtype=torch.float32)) for _ in range(2)]
    return [*parts[0], *parts[1]], {}


def _scan_shapes(choose, is_update):
    """The axes of the tokens, values, keys and a head's state; and the options for sequences and slots."""
    groups, sequences = choose.pick(1, 1, 2, 3), choose.size(3)
    entries = choose.pick(16, 64, 128, choose.size(256, least=1))
    size = choose.pick(1, 64, choose.size(256, least=1))
    heads = groups * choose.size(40 if size == 1 else 3, least=1)
    options = choose.some(slots=choose.array(choose.random.sample(range(-1, sequences + 2), sequences)))
    if is_update:
        tokens = sequences, *choose.pick([], [choose.size(9)])
    elif choose.pick(False, True):
        tokens = (choose.length(90),)
        options["cu_seqlens"] = choose.array(choose.offsets(sequences, tokens[0]))
    else:
        tokens = sequences, choose.length(70)
    if not is_update:
        options |= choose.some(has_state=choose.each(sequences, 0, 1, dtype=torch.bool), batch_invariant=True)
    rows = sequences + 2 * ("slots" in options)

    def state(*shape):
        return choose.values(rows, heads, *shape, dtype=choose.pick(None, torch.float32), may_broadcast=False)

    return (*tokens, heads, size), (*tokens, groups, entries), state, options | {"return_state": True}


def _selective(choose, is_update=False):
    values, keys, state, options = _scan_shapes(choose, is_update)
    (heads, size), entries = values[-2:], keys[-1]
    A = -choose.parameter(heads, *choose.pick([], [entries])).abs()
    options |= choose.some(gate=choose.values(*values), dt_bias=choose.parameter(heads), dt_limit=(0.01, 0.5))
    options |= choose.some(D=choose.parameter(heads, *choose.pick([], [size]))) | {"dt_softplus": True}
    args = [
        choose.values(*values),
        choose.parameter(*values[:-1]),
        A,
        choose.values(*keys),
        choose.values(*keys),
    ]
    if is_update:
        return [args[0], state(size, entries), *args[1:]], options
    if A.ndim == 1:
        options |= choose.some(resets=choose.values(*values[:-2]) > 1)
    return args, options | {"state": state(size, entries)}


def _delta(choose, is_update=False):
    values, keys, state, options = _scan_shapes(choose, is_update)
    g, beta = -choose.parameter(*values[:-1]).abs(), 2 * choose.parameter(*values[:-1]).sigmoid()
    args = [choose.values(*keys), choose.values(*keys), choose.values(*values), choose.pick(g, g, None), beta]
    options |= {"l2_norm": True} | choose.some(scale=0.5)
    if is_update:
        return [*args, state(keys[-1], values[-1])], options
    return args, options | {"state": state(keys[-1], values[-1])}


BUILDERS = {
    "rms_norm": _norm,
    "layer_norm": _norm,
    "add_rms_norm": _add_norm,
    "add_layer_norm": _add_norm,
    "gated_rms_norm": _gated_norm,
    "causal_conv1d": _conv,
    "causal_conv1d_update": _update,
    "sample": _sample,
    "filtered_probs": _filters,
    "process_logits": _processing,
    "top_logprobs": _top_logprobs,
    "token_logprobs": _token_logprobs,
    "verify_draft": _verification,
    "rope": _rope,
    "gated_activation": _gated_activation,
    "attention": _attention,
    "varlen_attention": _packed_attention,
    "paged_attention": _paged_attention,
    "append_kv": _append,
    "merge_attention": _merge,
    "selective_scan": _selective,
    "selective_state_update": partial(_selective, is_update=True),
    "gated_delta_rule": _delta,
    "gated_delta_update": partial(_delta, is_update=True),
}
