"""examples/continuous_batching.py"""

import torch

import surekern as sk
from continuous_batching import Model, Server, main, some_requests


def generated_alone(model, request):
    """With dense attention over the whole text at each step."""
    tokens = list(request.prompt)
    for step in range(request.new_tokens):
        total = model.embedding[tokens]
        for qkv, projection in model.layers:
            q, k, v = (heads[None] for heads in model.heads(sk.rms_norm(total) @ qkv))
            total = (
                total
                + sk.attention(q, k, v, causal=True, alibi_slopes=model.slopes)[0].flatten(1) @ projection
            )
        logits = sk.rms_norm(total[-1]) @ model.unembedding
        tokens.append(int(sk.sample(logits, top_p=request.top_p, seed=request.seed, step=step)))
    return tokens[len(request.prompt) :]


def test_each_request_gets_the_tokens_that_it_gets_alone(device):
    model, requests = Model(device, torch.float32), some_requests()
    Server(model, uses_graph=device == "cuda").serve(requests)
    assert [request.output for request in requests] == [
        generated_alone(model, request) for request in requests
    ]


def test_the_graph_gives_the_tokens_of_eager_steps(cuda):
    model, eager, replayed = Model(cuda, torch.bfloat16), some_requests(), some_requests()
    Server(model, uses_graph=False).serve(eager)
    Server(model, uses_graph=True).serve(replayed)
    assert replayed == eager
    assert all(token >= 0 for request in eager for token in request.output)


def test_it_prints_a_line_a_request(capsys):
    main()
    assert len(capsys.readouterr().out.splitlines()) == len(some_requests())
