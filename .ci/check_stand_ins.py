"""A program written for flash-attn, causal-conv1d, mamba-ssm and fla, in an installation without them.

Usage: python check_stand_ins.py
"""

# ruff: noqa: E402
import surekern.compat

assert surekern.compat.install() == ["flash_attn", "causal_conv1d", "mamba_ssm", "fla"]

import torch
from causal_conv1d import causal_conv1d_fn, causal_conv1d_update
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from flash_attn.bert_padding import pad_input, unpad_input
from flash_attn.layers.rotary import apply_rotary_emb
from mamba_ssm.ops.selective_scan_interface import selective_scan_fn
from mamba_ssm.ops.triton.layernorm_gated import rmsnorm_fn
from mamba_ssm.ops.triton.selective_state_update import selective_state_update
from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined
from torch.testing import assert_close

torch.manual_seed(0)
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
close = {"rtol": 1e-4, "atol": 1e-4}
q, k, v = torch.randn(3, 2, 9, 4, 16)
steps, rates = torch.rand(2, 9, 4), -torch.rand(4)

# In each family, decoding the last token gives what the whole sequence does.
angles = torch.randn(9, 8)
tables = angles.cos(), angles.sin()
turned_q, turned_k = (apply_rotary_emb(x, *tables, interleaved=True) for x in (q, k))
whole = flash_attn_func(turned_q, turned_k, v, dropout_p=0.0, causal=True)
last = flash_attn_with_kvcache(q[:, 8:], turned_k.clone(), v.clone(), k[:, 8:], v[:, 8:], *tables, 8)
assert_close(last, whole[:, 8:], **close)
qkv, indices, offsets, longest, _ = unpad_input(torch.stack([turned_q, turned_k, v], 2), torch.ones(2, 9))
packed = flash_attn_varlen_func(*qkv.unbind(1), offsets, offsets, longest, longest, causal=True)
assert_close(pad_input(packed, indices, 2, 9), whole, **close)

x, weight = q.flatten(2).mT, torch.randn(64, 4)
_, state = causal_conv1d_fn(x[..., :8], weight, return_final_states=True)
assert_close(causal_conv1d_update(x[..., 8], state, weight), causal_conv1d_fn(x, weight)[..., 8], **close)

B, C = k[:, :, :1], v[:, :, :1]
whole = mamba_chunk_scan_combined(q, steps, rates, B, C, chunk_size=256)
dt, A = steps.repeat_interleave(16, 2).mT, rates.repeat_interleave(16)[:, None].expand(-1, 16)
_, state = selective_scan_fn(
    x[..., :8], dt[..., :8], A, B[:, :8, 0].mT, C[:, :8, 0].mT, return_last_state=True
)
assert_close(
    selective_state_update(state, x[..., 8], dt[..., 8], A, B[:, 8, 0], C[:, 8, 0]),
    whole[:, 8].flatten(1),
    **close,
)
assert_close(
    rmsnorm_fn(q, torch.ones(16), None, z=k), torch.rms_norm(q, [16], eps=1e-6) * k * k.sigmoid(), **close
)

tokens = {"q": q, "k": k, "v": v, "g": -steps, "beta": steps}
options = {"use_qk_l2norm_in_kernel": True, "output_final_state": True}
_, state = chunk_gated_delta_rule(**{name: x[:, :8] for name, x in tokens.items()}, **options)
last, _ = fused_recurrent_gated_delta_rule(
    **{name: x[:, 8:] for name, x in tokens.items()}, initial_state=state, **options
)
assert_close(last, chunk_gated_delta_rule(**tokens, **options)[0][:, 8:], **close)
print("The four stand-ins are right on", q.device)
