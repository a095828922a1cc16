"""Small models train on surekern as they do on plain PyTorch, and twice to the same weights."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import surekern as sk
from helpers import torch_definitions

VOCABULARY, WIDTH, LENGTH, STEPS = 16, 64, 40, 50


class TransformerBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.Parameter(torch.ones(2, WIDTH))
        self.sinks = nn.Parameter(torch.zeros(4))
        self.qkv, self.mix = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, kernels, x, residual):
        x, residual = kernels.add_rms_norm(x, residual, self.norms[0])
        q, k, v = self.qkv(x).unflatten(-1, (8, -1)).split([4, 2, 2], 2)
        slopes = 2.0 ** -torch.arange(4.0, device=x.device)
        x = kernels.attention(kernels.rms_norm(q), k, v, causal=True, sinks=self.sinks, alibi_slopes=slopes)
        x, residual = kernels.add_rms_norm(self.mix(x.flatten(2)), residual, self.norms[1])
        return self.mlp(x), residual


class GatedConvolutionBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gated_norm = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.conv = nn.Conv1d(WIDTH, WIDTH, 4, groups=WIDTH)
        self.widen, self.mix = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, kernels, x, residual):
        x, residual = kernels.add_layer_norm(x, residual, self.norm.weight, self.norm.bias)
        x, gate = self.widen(x).chunk(2, -1)
        x = kernels.causal_conv1d(x.mT, self.conv.weight, self.conv.bias, activation="silu").mT
        return self.mix(kernels.gated_rms_norm(x, gate, self.gated_norm.weight, group_size=32)), residual


def train(block, kernels, device, reentrant=False):
    """Each token is the one two before it, plus one. Returns the losses and the last weights."""
    torch.manual_seed(0)
    embed, head = nn.Linear(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
    blocks = [block(), block()]
    weights = list(nn.ModuleList([embed, *blocks, head]).to(device).parameters())
    optimiser, losses = torch.optim.Adam(weights, 2e-3), []
    for _ in range(STEPS):
        starts = torch.randint(VOCABULARY, (8, 1, 2))
        tokens = ((starts + torch.arange(LENGTH // 2)[:, None]) % VOCABULARY).flatten(1)
        hot = functional.one_hot(tokens, VOCABULARY).float().to(device)
        with torch.autocast(device, torch.bfloat16):
            x = embed(hot[:, :-1])
            residual = torch.zeros_like(x, dtype=torch.float32)
            for each in blocks:
                x, residual = checkpoint(each, kernels, x, residual, use_reentrant=reentrant)
            logits = head(kernels.layer_norm(x + residual))
        loss = -(logits.float().log_softmax(-1) * hot[:, 1:]).sum(-1).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return torch.tensor(losses), weights


@pytest.mark.parametrize("block", [TransformerBlock, GatedConvolutionBlock])
def test_the_loss_follows_plain_pytorch_and_the_weights_repeat(block, device):
    losses, weights = train(block, sk, device)
    assert losses[-1] < losses[0] / 2
    torch.testing.assert_close(losses, train(block, torch_definitions, device)[0], rtol=0.03, atol=0)
    for reentrant in (False, True):
        again = train(block, sk, device, reentrant)[1]
        assert all(torch.equal(*pair) for pair in zip(weights, again, strict=True))
