"""examples/continuous_batching.py"""

import pytest
import torch

import continuous_batching
import surekern as sk
from continuous_batching import DEFAULT_MODEL, PENALTIES, QUESTIONS, Model, Request, Server, main
from helpers.patched_models import SMALL, random_model, transformers

CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SMALL, attention_bias=True, mlp_bias=True),
    "mistral": lambda: transformers.MistralConfig(**SMALL),
    "qwen2": lambda: transformers.Qwen2Config(**SMALL),
    "qwen3": lambda: transformers.Qwen3Config(**SMALL),
}


def some_requests():
    """More than there are places. Most begin alike, and all repeat themselves."""
    settings = [
        {},
        {"temperature": 0.3, "top_p": 0.9, "seed": 1, "repetition_penalty": 0.5},
        {"temperature": 0.5, "top_k": 5, "seed": 2, "presence_penalty": -2.0, "frequency_penalty": 0.25},
    ]
    sizes = [(40, 30), (150, 8), (1, 33), (60, 3), (32, 12), (100, 25), (33, 1), (9, 0)]
    return [
        Request([3 + (i if i < 35 else number * i) % 13 for i in range(prompt)], new, settings[number % 3])
        for number, (prompt, new) in enumerate(sizes)
    ]


def generated_alone(source, request):
    """By transformers' own model, on the whole text at each step."""
    text = list(request.prompt)
    penalties = {name: value for name, value in request.settings.items() if name in PENALTIES}
    filters = {"temperature": 0} | {
        name: value for name, value in request.settings.items() if name not in PENALTIES
    }
    for step in range(request.new_tokens):
        logits = source(torch.tensor([text], device=source.device)).logits[0, -1]
        logits = sk.process_logits(logits, tokens=text, prompt_lens=len(request.prompt), **penalties)
        text.append(int(sk.sample(logits, **filters, step=step)))
    return text[len(request.prompt) :]


@pytest.mark.parametrize("name", CONFIGS)
def test_each_request_gets_the_tokens_that_it_gets_alone(name, device, monkeypatch):
    monkeypatch.setattr(continuous_batching, "PAGES", 14)  # so that some wait for pages
    source = random_model(CONFIGS[name](), device)
    expected = [generated_alone(source, request) for request in some_requests()]
    for drafts in (0, 4):
        server, requests = Server(Model(source), uses_graph=device == "cuda", drafts=drafts), some_requests()
        server.serve(requests)
        assert [request.output for request in requests] == expected
        assert server.totals["prompt tokens shared"] > 0
        assert (server.totals["drafts accepted"] > 0) == (drafts > 0)
        assert not +server.page_users


def test_a_step_is_one_graph_of_look_ups_matrix_multiplies_and_surekern(cuda):
    server = Server(Model(random_model(CONFIGS["qwen3"](), cuda).bfloat16()), uses_graph=True)
    with torch.profiler.profile() as profiler:
        server.serve(some_requests()[:2])
    launches = {event.key: event.count for event in profiler.key_averages() if "Launch" in event.key}
    assert launches == {"cudaGraphLaunch": server.totals["steps"]}
    with torch.profiler.profile() as profiler:
        server._step(8)
    operators = {
        event.key
        for event in profiler.key_averages()
        if event.self_device_time_total and "aten::" in event.key[:6]
    }
    assert operators <= {"aten::mm", "aten::addmm", "aten::index_select", "aten::gather"}


def test_what_cannot_be_served_is_refused():
    with pytest.raises(ValueError, match="must be a Llama"):
        Model(random_model(transformers.MistralConfig(**SMALL, sliding_window=8), "cpu"))
    server = Server(Model(random_model(CONFIGS["llama"](), "cpu")), uses_graph=False)
    for request, message in [
        (Request([], 1), "needs a prompt"),
        (Request([1], 1, {"top_p": 2}), "top_p is 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            server.serve([request])


@pytest.fixture(scope="module")
def pretrained():
    try:
        source = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
        return transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL), source
    except OSError as error:
        pytest.skip(f"{DEFAULT_MODEL} cannot be downloaded: {str(error).splitlines()[0]}")


def test_greedy_tokens_of_a_real_model_are_transformers(pretrained, device):
    (tokenizer, source), new_tokens = pretrained, [24, 6, 10, 16, 8]
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    options = {"do_sample": False, "repetition_penalty": 1.05}
    expected = [
        source.to(device)
        .generate(torch.tensor([prompt], device=device), max_new_tokens=count, **options)[0, len(prompt) :]
        .tolist()
        for prompt, count in zip(prompts, new_tokens, strict=True)
    ]
    model = Model(source)
    for drafts in (0, 4):
        server = Server(model, uses_graph=device == "cuda", drafts=drafts)
        requests = [
            Request(prompt, count, {"repetition_penalty": 1.05}, tokenizer.eos_token_id)
            for prompt, count in zip(prompts, new_tokens, strict=True)
        ]
        server.serve(requests)
        assert [request.output for request in requests] == expected
        assert server.totals["prompt tokens shared"] > 0
        assert (server.totals["drafts accepted"] > 0) == (drafts > 0)


def test_it_answers_each_question_with_a_model_from_a_folder(pretrained, tmp_path, capsys):
    pretrained[0].save_pretrained(tmp_path)
    random_model(
        transformers.LlamaConfig(**SMALL | {"vocab_size": len(pretrained[0])}), "cpu"
    ).save_pretrained(tmp_path)
    main(str(tmp_path))
    assert len(capsys.readouterr().out.splitlines()) == len(QUESTIONS) + 1
