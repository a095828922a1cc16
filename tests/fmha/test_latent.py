"""Multi-head latent attention (MLA): one cache, whose first columns are the values too."""

import pytest
import torch

import surekern as sk
from helpers.arrays import FLOAT8, randn
from helpers.checks import assert_close, assert_same_bits, check_attention
from helpers.paged_caches import check_paged, offsets_of, paged, sequences


def latent_cache(lengths, page_size, size=576, value_size=512, **where):
    keys, _ = sequences(lengths, 1, size, 1, **where)
    cache, _, table, lengths = paged(keys, keys, page_size)
    return cache, cache[..., :value_size], table, lengths


@pytest.mark.parametrize(
    ("heads", "queries"), [pytest.param(16, 1, marks=pytest.mark.sanitize), (128, 1), (20, 5)]
)
@pytest.mark.parametrize("page_size", [1, 16, 64])
def test_decoding(heads, queries, page_size, device):
    where = {"device": device, "dtype": torch.bfloat16}
    check_paged(randn(4, queries, heads, 576, **where), *latent_cache([1100, 0, 64, 7], page_size, **where))


@pytest.mark.parametrize("sizes", [(576, 512), (576, 576), (320, 256), (288, 256), (96, 64)], ids=str)
@pytest.mark.parametrize("stored", [None, FLOAT8], ids=["as q", "float8"])
def test_a_view_gives_the_bits_of_a_copy(sizes, stored, device, dtype):
    where, counts = {"device": device, "dtype": dtype}, [1, 70, 3]
    k_cache, v_cache, *table = latent_cache([700, 130, 3], 16, *sizes, stored=stored, **where)
    q, options = randn(sum(counts), 3, sizes[0], **where), {"cu_seqlens_q": offsets_of(counts, device)}
    out, _ = check_paged(q, k_cache, v_cache, *table, **options)
    assert_same_bits(sk.paged_attention(q, k_cache, v_cache.clone(), *table, **options), out)


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
def test_append_takes_keys_alone_under_jit_and_compiled(device):
    jax = pytest.importorskip("jax")
    k, cache = randn(1, 3, 1, 8, device=device), torch.zeros(2, 4, 1, 8, device=device)

    def append(k, cache):
        return sk.append_kv(k, None, cache, None, [[1, 0]], [6])

    expected, _ = append(k, cache.clone())
    assert expected.count_nonzero() == k.numel()
    assert_same_bits(
        torch.compile(append, fullgraph=True, backend="aot_eager")(k, cache.clone())[0], expected
    )
    new, nothing = jax.jit(append)(jax.dlpack.from_dlpack(k), jax.dlpack.from_dlpack(cache))
    assert nothing is None
    assert_same_bits(torch.from_dlpack(new), expected)


def test_a_dense_cache_with_padding_and_a_mask(device, dtype):
    q, k = randn(2, 9, 8, 576, device=device, dtype=dtype), randn(2, 700, 1, 576, device=device, dtype=dtype)
    k[1, 333:] = k[0, :5] = torch.nan
    options = {"kv_lens": [700, 333], "kv_starts": [5, 0], "causal": True}
    check_attention(q, k, k[..., :512], **options)
    check_attention(q, k, k[..., :512], mask=randn(9, 700, device=device), **options)


@pytest.mark.sanitize
def test_lengths_of_zero_and_a_table_without_entries(device):
    where = {"device": device, "dtype": torch.bfloat16}
    cache, table = randn(3, 64, 1, 576, **where), torch.zeros(16, 0, dtype=torch.int32, device=device)
    lengths = torch.zeros(16, dtype=torch.int32, device=device)
    out, lse = check_paged(randn(16, 1, 16, 576, **where), cache, cache[..., :512], table, lengths)
    assert not out.any()
    assert (lse == -torch.inf).all()


@pytest.mark.parametrize("stored", [None, FLOAT8], ids=["as k", "float8"])
def test_append_takes_keys_alone(stored, device, dtype):
    k = randn(2, 5, 1, 576, device=device, dtype=dtype)
    caches = [torch.zeros(4, 4, 1, 576, device=device).to(stored or dtype) for _ in range(3)]
    table = [[3, 0], [1, 2]]
    assert sk.append_kv(k, None, caches[0], None, table, [7, 5]) == (caches[0], None)
    sk.append_kv(k, k, *caches[1:], table, [7, 5])
    assert_same_bits(caches[0], caches[1])
    with pytest.raises(TypeError, match="v is missing"):
        sk.append_kv(k, None, *caches[1:], table, [7, 5])
    with pytest.raises(TypeError, match="v_cache is missing"):
        sk.append_kv(k, k, caches[0], None, table, [7, 5])
    with pytest.raises(TypeError, match="v_cache is missing"):
        sk.paged_attention(k, caches[0], None, table, [7, 5])


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16], ids=str)
@torch.no_grad()
def test_a_deepseek_v3_layer_decodes_from_a_latent_cache(kind, device):
    """The keys' projection is absorbed into the queries, and the values' is applied to the output."""
    deepseek = pytest.importorskip("transformers.models.deepseek_v3.modeling_deepseek_v3")
    heads, rank, plain, turned, prompt, length = 4, 512, 32, 64, 70, 73
    sizes = {"kv_lora_rank": rank, "qk_nope_head_dim": plain, "qk_rope_head_dim": turned, "v_head_dim": 24}
    sizes |= {
        "hidden_size": 64,
        "q_lora_rank": 48,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
    }
    config = deepseek.DeepseekV3Config(**sizes, rope_interleave=False, attn_implementation="eager")
    layer, x = deepseek.DeepseekV3Attention(config, 0).to(device), 3 * randn(2, length, 64, device=device)
    layer.q_b_proj.weight *= 8  # so that the scores matter
    angles = deepseek.DeepseekV3RotaryEmbedding(config).to(device)(
        x, torch.arange(length, device=device)[None]
    )
    expected = layer(x, angles, torch.full((length, length), -torch.inf, device=device).triu(1))[0]

    q = layer.q_b_proj(layer.q_a_layernorm(layer.q_a_proj(x))).unflatten(-1, (heads, -1))
    latent, k_turned = layer.kv_a_proj_with_mqa(x)[:, :, None].split([rank, turned], -1)
    q_turned, k_turned = deepseek.apply_rotary_pos_emb(q[..., plain:], k_turned, *angles, unsqueeze_dim=2)
    to_keys, to_values = layer.kv_b_proj.weight.unflatten(0, (heads, -1)).split([plain, 24], 1)
    q = torch.cat([torch.einsum("blhd,hdr->blhr", q[..., :plain], to_keys), q_turned], -1).to(kind)
    k = torch.cat([layer.kv_a_layernorm(latent), k_turned], -1).to(kind)

    cache = torch.full((10, 16, 1, rank + turned), torch.nan, device=device, dtype=kind)
    table = torch.randperm(10, device=device).view(2, 5)
    for new in (slice(0, prompt), *(slice(token, token + 1) for token in range(prompt, length))):
        lengths = [new.stop] * 2
        sk.append_kv(k[:, new], None, cache, None, table, lengths)
        out = sk.paged_attention(q[:, new], cache, cache[..., :rank], table, lengths, scale=layer.scaling)
        y = layer.o_proj(torch.einsum("blhr,hdr->blhd", out.float(), to_values).flatten(2))
        assert_close(
            y, expected[:, new].cpu(), atol=max(2 * torch.finfo(kind).eps, 1e-5) * float(expected.abs().max())
        )
