"""A model in transformers' style with one layer of each kind, which tests can vary.

The pickles in stored/ name these classes and their attributes. Unlike transformers' own, they do not change.
"""

import torch
from torch import nn
from torch.nn.functional import conv1d, silu

from helpers.patched_models import patch, transformers

ALL_ATTENTION_FUNCTIONS = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
create_causal_mask = transformers.masking_utils.create_causal_mask

WIDTH, HEADS, TAPS = 8, 2, 3


def eager_attention_forward(module, query, key, value, attention_mask, scaling, key_gain=None, **options):
    scores = query @ key.mT * (scaling if key_gain is None else key_gain)
    weights = (scores if attention_mask is None else scores + attention_mask).softmax(-1)
    return (weights @ value).transpose(1, 2), weights


PLAIN_ATTENTION = eager_attention_forward


def causal_conv1d_fn(hidden_states, weight, bias=None, activation=None, tap_gain=1.0, **options):
    y = conv1d(hidden_states, tap_gain * weight[:, None], bias, padding=TAPS - 1, groups=WIDTH)
    return silu(y[..., : hidden_states.shape[-1]])


def causal_conv1d_update(hidden_states, conv_state, weight, bias=None, activation=None):
    inputs = torch.cat([conv_state, hidden_states], -1)
    conv_state.copy_(inputs[..., -conv_state.shape[-1] :])
    return causal_conv1d_fn(inputs, weight, bias, activation)[..., -hidden_states.shape[-1] :]


class ToyRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.variance_epsilon = nn.Parameter(torch.zeros(WIDTH)), 1e-5

    def forward(self, hidden_states):
        return nn.functional.rms_norm(hidden_states, (WIDTH,), 1 + self.weight, self.variance_epsilon)


class ToyRMSNormGated(ToyRMSNorm):
    def forward(self, hidden_states, gate=None):
        return self.weight * nn.functional.rms_norm(
            hidden_states * silu(gate), (WIDTH,), eps=self.variance_epsilon
        )


class ToyMixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(WIDTH, WIDTH, TAPS, groups=WIDTH), ToyRMSNormGated()

    def forward(self, x, **options):
        return self.norm(
            causal_conv1d_fn(x.mT, self.conv.weight[:, 0], self.conv.bias, "silu", **options).mT, x
        )


class ToyAttention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.is_causal, self.projection = config, True, nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x, mask, **options):
        q, k, v = self.projection(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(
            self.config._attn_implementation, eager_attention_forward
        )
        return attend(self, q, k, v, mask, scaling=0.4, **options)[0].flatten(2)


class ToyConfig(transformers.PreTrainedConfig):
    model_type = "toy"


class ToyModel(transformers.PreTrainedModel):
    config_class = ToyConfig
    _supports_sdpa = True
    edit_mask = mask_options = None

    def __init__(self, config):
        super().__init__(config)
        self.embedding, self.norm, self.mixer = nn.Embedding(20, WIDTH), ToyRMSNorm(), ToyMixer()
        self.attention, self.last_norm = ToyAttention(config), nn.LayerNorm(WIDTH)

    def forward(self, ids, attention_mask=None, key_gain=None, **options):
        x = self.embedding(ids)
        mask = create_causal_mask(self.config, x, attention_mask, None, **(self.mask_options or {}))
        mask = self.edit_mask(mask) if self.edit_mask else mask
        x = x + self.mixer(self.norm(x), **options)
        return self.last_norm(x + self.attention(x, mask, key_gain=key_gain, **options))


def random_model(device, implementation="eager"):
    model = ToyModel(ToyConfig(attn_implementation=implementation)).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(std=0.5)
    return model.to(device)


def ids(device):
    return torch.randint(20, (2, 9), device=device)


def store(path):
    """A patched model, an input and its result."""
    model, tokens = random_model("cpu"), ids("cpu")
    patch(model)
    torch.save((model, tokens, model(tokens)), path)
