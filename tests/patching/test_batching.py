"""`generate_batch` on a patched model, against the unpatched model's passes over each whole text."""

import copy
import gc
import weakref
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from helpers.checks import record_calls
from helpers.patched_models import CONFIGS, SMALL, assert_agree, model_pair, padded_batch, transformers

# isort: split
from transformers.generation.continuous_batching import continuous_api, model_runner

from helpers.batches import batch_settings, generate_batch, greedy_settings, small_batches
from helpers.tiny_models import tiny_config
from surekern._transformers.families.batching import steps
from surekern._transformers.families.batching.caches import served_class
from surekern.transformers import patch, unpatch

NEW_TOKENS = 9
layers_update = pytest.mark.skipif(
    not served_class().LAYERS_UPDATE, reason="this release's continuous batching cannot run these models"
)
MODELS = {name: CONFIGS[name] for name in ("llama", "gpt2", "mistral", "qwen2", "gemma2", "gpt_oss")}
# A window that is no multiple of a page, and that the chunks of most prompts fit in.
MODELS["long_window"] = lambda: transformers.MistralConfig(**SMALL, sliding_window=22)


@pytest.fixture(autouse=True)
def _without_flash_attention(monkeypatch):
    for version in (2, 3):
        monkeypatch.setattr(continuous_api, f"is_flash_attn_{version}_available", lambda **_: False)


@pytest.fixture
def calls(monkeypatch):
    return record_calls(monkeypatch, ["append_kv", "paged_attention", "varlen_attention"])


def counted(calls):
    return Counter(name for name, _, _ in calls)


def prompts_of(*lengths):
    return [torch.randint(3, 100, (length,)).tolist() for length in lengths]


def assert_greedy(results, model, tolerance=2e-4):
    """Each token is the likeliest, and has its log-probability. So a tie may go either way."""
    for result in results:
        tokens, start = result.generated_tokens, len(result.prompt_ids) - 1
        assert len(tokens) == NEW_TOKENS
        text = torch.tensor([result.prompt_ids + tokens], device=model.device)
        logprobs = model(text, use_cache=False).logits[0, start:-1].float().log_softmax(-1).cpu()
        for found in (torch.tensor(result.logprobs), logprobs[range(NEW_TOKENS), tokens]):
            torch.testing.assert_close(found, logprobs.amax(-1), rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", MODELS)
def test_chunks_beside_decoding(name, device, calls):
    model, patched = model_pair(MODELS[name](), device)
    implementation = patched.config._attn_implementation
    assert_greedy(generate_batch(patched, prompts_of(1, 5, 37, 12, 2, 19), NEW_TOKENS), model)
    count = counted(calls)
    assert count["append_kv"] == count["paged_attention"] >= 2 * (NEW_TOKENS - 1)
    assert (count["varlen_attention"] == 0) == (name in ("llama", "gpt2"))
    assert patched.config._attn_implementation == implementation


def test_chunks_within_a_window_are_read_in_place(device, calls):
    model, patched = model_pair(MODELS["long_window"](), device)
    assert_greedy(generate_batch(patched, prompts_of(3, 20, 21, 18), NEW_TOKENS), model)
    assert all(len(args[1]) == len(args[0]) for name, args, _ in calls if name == "varlen_attention")
    assert any("cu_seqlens_q" in options for _, _, options in calls)


@pytest.mark.parametrize(
    "settings",
    [{"max_blocks_per_request": 0}, {"max_blocks_per_request": 4}, {"num_blocks": 12}, {"page_size": 256}],
    ids=["no-block-table", "outgrown-block-table", "full-cache", "one-page"],
)
def test_settings(settings, device):
    model, patched = model_pair(CONFIGS["llama"](), device)
    assert_greedy(generate_batch(patched, prompts_of(3, 14, 9, 12), NEW_TOKENS, **settings), model)


@pytest.mark.parametrize("name", ["llama", "qwen2", "long_window"])
def test_padded_steps(name, device, monkeypatch):
    """Compiling pads each step as graphs do, also on the CPU."""
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    logged = []
    monkeypatch.setattr(model_runner.logger, "warning", lambda message, *_, **__: logged.append(message))
    model, patched = model_pair(MODELS[name](), device)
    padding = {"q_padding_interval_size": 8, "kv_padding_interval_size": 32, "use_cuda_graph": False}
    results = generate_batch(
        patched, prompts_of(1, 5, 20, 12, 7), NEW_TOKENS, default_compile_level=1, **padding
    )
    assert_greedy(results, model)
    assert not [message for message in logged if "Graph pool may fragment" in message]  # a warm-up raised


def test_compiles(device):
    torch.compiler.reset()
    model, patched = model_pair(transformers.LlamaConfig(**SMALL | {"num_hidden_layers": 1}), device)
    compiling = transformers.CompileConfig(backend="eager", mode=None, fullgraph=True, dynamic=True)
    settings = {"varlen_compile_config": compiling, "use_cuda_graph": False, "max_requests_per_batch": 2}
    assert_greedy(generate_batch(patched, prompts_of(3, 20), NEW_TOKENS, **settings), model)


@pytest.mark.parametrize("name", ["llama", "qwen2", "window_of_1024"])
@pytest.mark.parametrize("is_async", [False, True], ids=["in-turn", "async"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-4), (torch.float16, 5e-2)], ids=str)
def test_cuda_graphs(name, is_async, dtype, tolerance, cuda, monkeypatch):
    config = MODELS[name]() if name in MODELS else transformers.MistralConfig(**SMALL, sliding_window=1024)
    model, patched = model_pair(config, cuda)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(1) or replay(graph))
    settings = {"use_cuda_graph": True, "use_async_batching": is_async, "page_size": 16}
    results = generate_batch(patched.to(dtype), prompts_of(1, 5, 37, 12, 2, 19), NEW_TOKENS, **settings)
    assert_greedy(results, model, tolerance)
    assert replays


def test_a_busy_gpu_does_not_clear_the_first_steps_inputs_late(cuda, monkeypatch):
    reset = continuous_api.ContinuousBatchProcessor.reset
    monkeypatch.setattr(
        continuous_api.ContinuousBatchProcessor, "reset", lambda self: torch.cuda._sleep(10**9) or reset(self)
    )
    model, patched = model_pair(CONFIGS["llama"](), cuda)
    settings = {"use_cuda_graph": True, "use_async_batching": True, "page_size": 16}
    assert_greedy(generate_batch(patched, prompts_of(1, 5, 37, 12), NEW_TOKENS, **settings), model)


def test_shared_prefixes(device, calls):
    model, patched = model_pair(CONFIGS["llama"](), device)
    (prefix,), results = prompts_of(16), []
    settings = {
        "generation_config": greedy_settings(NEW_TOKENS),
        "continuous_batching_config": batch_settings(),
    }
    with small_batches(), patched.continuous_batching_context_manager(**settings) as manager:
        for prompts in ([prefix], [prefix, prefix, [*prefix, 7], [*prefix[:9], 8]]):
            calls.clear()
            manager.add_requests(prompts, max_new_tokens=NEW_TOKENS)
            results += [manager.get_result(timeout=60) for _ in prompts]
    assert_greedy(results, model)
    tokens_of_one_layer = sum(len(args[0]) for name, args, _ in calls if name == "append_kv") // 2
    assert tokens_of_one_layer <= 4 * (4 + NEW_TOKENS)  # at most a page of each prompt is computed again


class _Operators(TorchDispatchMode):
    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view and function.namespace == "aten":
            self.seen.append((function.__name__, getattr(result, "dtype", None)))
        return result


@pytest.mark.parametrize("name", ["llama", "long_window"])
def test_a_step_has_no_mask_gathers_nothing_and_reads_nothing_back(name, device, monkeypatch):
    _, patched = model_pair(MODELS[name](), device)
    seen, inputs, attend = [], [], steps.attend

    def has_a_past(options):
        return options.get("block_table") is not None or len(options["read_index"][0]) > 0

    def watched(*args):
        with _Operators(seen if has_a_past(args[-1]) else []):
            return attend(*args)

    def note(_, args, options):
        if "write_index" in options:
            inputs.append(options)

    monkeypatch.setattr("surekern.append_kv", lambda *args, **_: None)
    monkeypatch.setattr("surekern.paged_attention", lambda q, *args, **_: q)
    monkeypatch.setattr(steps, "attend", watched)
    patched.register_forward_pre_hook(note, with_kwargs=True)
    generate_batch(patched, prompts_of(3, 20, 21), NEW_TOKENS)
    assert all(options["attention_mask"] is None for options in inputs)
    assert (inputs[-1]["block_table"] is not None) == (name == "llama")
    assert {dtype for _, dtype in seen} <= {torch.int32, torch.int64, torch.bool}  # `item` has no type
    tables = sum(operator.startswith("floor_divide") for operator, _ in seen)
    assert tables == sum(map(has_a_past, inputs))  # one a step, and not one a layer


@layers_update
@pytest.mark.parametrize("name", ["deepseek_v3", "diffllama"])
def test_layers_that_change_what_they_cached(name, device, calls):
    model, patched = model_pair(tiny_config(name, num_hidden_layers=2), device)
    assert_greedy(generate_batch(patched, prompts_of(1, 21, 6), NEW_TOKENS), model)
    assert counted(calls).keys() == {"varlen_attention"}


def test_a_model_that_is_loaded_for_batches(device, calls):
    model, _ = model_pair(CONFIGS["gemma2"](), device)
    patched = copy.deepcopy(model)
    patched.set_attn_implementation("paged|eager")
    patch(patched)
    assert_greedy(generate_batch(patched, prompts_of(3, 20), NEW_TOKENS), model)
    assert counted(calls)["paged_attention"]
    assert patched.config._attn_implementation == "paged|eager"


def test_an_installed_flash_attention_is_not_switched_to(device, calls, monkeypatch):
    monkeypatch.setattr(continuous_api, "is_flash_attn_3_available", lambda **_: True)
    model, patched = model_pair(CONFIGS["llama"](), device)
    patched.half()
    for _ in range(2):
        calls.clear()
        assert_greedy(
            generate_batch(patched, prompts_of(3, 20), NEW_TOKENS, persistent_manager=True), model, 5e-2
        )
        assert counted(calls)["paged_attention"]
    assert patched._supports_flash_attn


def _with_an_unpatched_layer(model):
    unpatch(model.model.layers[1].self_attn)


def _with_a_mask_of_its_own(model):
    def edit(_, args, options):
        mask = options["attention_mask"]
        return args, options | {"attention_mask": None if mask is None else mask.clone()}

    model.model.layers[1].self_attn.register_forward_pre_hook(edit, with_kwargs=True)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (_with_an_unpatched_layer, "not every layer is a patched attention"),
        (_with_a_mask_of_its_own, "a layer's mask is not just causal"),
        (torch.nn.Module.double, "its input is torch.float64"),
    ],
)
@pytest.mark.filterwarnings("default:surekern")
def test_what_cannot_be_served_is_left_whole(change, reason, device, calls):
    model, patched = model_pair(CONFIGS["llama"](), device)
    change(patched)
    with pytest.warns(UserWarning, match="surekern leaves") as caught:
        results = generate_batch(patched, prompts_of(3, 20), NEW_TOKENS)
    assert any(
        "continuous batching to" in str(each.message) and reason in str(each.message) for each in caught
    )
    assert_greedy(results, model)
    assert not calls


def test_a_kept_manager_refuses_an_unpatched_model(device):
    model, patched = model_pair(CONFIGS["llama"](), device)
    generate_batch(patched, prompts_of(3), NEW_TOKENS, persistent_manager=True)
    ids, mask = padded_batch("left", device)
    assert_agree(patched(ids, mask).logits[:, -1], model(ids, mask).logits[:, -1])
    unpatch(patched)
    with pytest.raises(RuntimeError, match="was made for a model that surekern had patched"):
        generate_batch(patched, prompts_of(3), NEW_TOKENS, persistent_manager=True)
    patched.destroy_cached_continuous_batching_manager()
    assert_greedy(generate_batch(patched, prompts_of(3), NEW_TOKENS), model)


def test_the_cache_is_freed_without_a_collection(device):
    _, patched = model_pair(CONFIGS["llama"](), device)
    caches = []
    patched.register_forward_pre_hook(
        lambda _, args, options: caches.append(weakref.ref(options["cache"])), with_kwargs=True
    )
    gc.disable()
    try:
        generate_batch(patched, prompts_of(3), NEW_TOKENS)
        assert caches[-1]() is None
    finally:
        gc.enable()
