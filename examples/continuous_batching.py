"""A decode loop with continuous batching, whose every step replays one CUDA graph.

Requests join as places and pages come free, prefill in chunks beside the others' decoding, and leave. The
host only refills a few small arrays. The model is a small random one. On the CPU the same step runs eagerly.

    python examples/continuous_batching.py
"""

from collections import deque
from dataclasses import dataclass, field

import torch

import surekern as sk

VOCABULARY, LAYERS, HEADS, KV_HEADS, HEAD_SIZE = 1000, 2, 8, 2, 64
WIDTH = HEADS * HEAD_SIZE
PLACES, TOKENS_PER_STEP = 4, 48
PAGES, PAGE_SIZE, PAGES_PER_REQUEST = 24, 16, 12


@dataclass
class Request:
    prompt: list[int]
    new_tokens: int
    seed: int
    top_p: float = 0.9
    output: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    cached: int = 0

    @property
    def pages_needed(self) -> int:
        return -(-(len(self.prompt) + self.new_tokens) // PAGE_SIZE)

    @property
    def uncached(self) -> list[int]:
        return (self.prompt + self.output)[self.cached :]


class Model:
    """Attention layers alone, with ALiBi for positions."""

    def __init__(self, device: str, dtype: torch.dtype) -> None:
        def matrix(rows: int, columns: int) -> torch.Tensor:
            return torch.randn(rows, columns, generator=generator).div(rows**0.5).to(device, dtype)

        generator = torch.Generator().manual_seed(0)
        self.embedding, self.unembedding = matrix(VOCABULARY, WIDTH), 4 * matrix(WIDTH, VOCABULARY)
        self.layers = [
            (matrix(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_SIZE), matrix(WIDTH, WIDTH)) for _ in range(LAYERS)
        ]
        self.slopes = 2.0 ** -torch.arange(1, HEADS + 1, device=device)

    @staticmethod
    def heads(projected: torch.Tensor) -> list[torch.Tensor]:
        """q, k and v, as views."""
        return list(projected.view(len(projected), -1, HEAD_SIZE).split([HEADS, KV_HEADS, KV_HEADS], 1))


class Server:
    def __init__(self, model: Model, uses_graph: bool) -> None:
        def integers(*shape: int) -> torch.Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        self.model, device = model, model.embedding.device
        self.caches = model.embedding.new_empty(LAYERS, 2, PAGES, PAGE_SIZE, KV_HEADS, HEAD_SIZE)
        self.sampler = sk.Sampler(PLACES, device)
        self.free_pages = list(range(PAGES))
        self.running: list[Request | None] = [None] * PLACES
        # What a step reads. A length of 0 and a slot of -1 mark a place with nothing to do.
        self.tokens, self.offsets = integers(TOKENS_PER_STEP), integers(PLACES + 1)
        self.table, self.lengths, self.slots = (
            integers(PLACES, PAGES_PER_REQUEST),
            integers(PLACES),
            integers(PLACES) - 1,
        )
        self.drawn = self._step()
        self.graph = torch.cuda.CUDAGraph() if uses_graph else None
        if self.graph:
            with torch.cuda.graph(self.graph):
                self.drawn = self._step()

    def serve(self, requests: list[Request]) -> None:
        if any(not request.prompt or request.pages_needed > PAGES_PER_REQUEST for request in requests):
            raise ValueError(
                f"a request needs a prompt, and may have {PAGES_PER_REQUEST * PAGE_SIZE} tokens in all"
            )
        waiting = deque(request for request in requests if request.new_tokens > 0)
        while waiting or any(self.running):
            self._admit(waiting)
            self._describe_step()
            if self.graph:
                self.graph.replay()
            else:
                self.drawn = self._step()
            self._collect()

    def _step(self) -> torch.Tensor:
        x = self.model.embedding[self.tokens]
        residual = torch.zeros_like(x)
        for (qkv, projection), (k_cache, v_cache) in zip(self.model.layers, self.caches, strict=True):
            x, residual = sk.add_rms_norm(x, residual)
            q, k, v = self.model.heads(x @ qkv)
            cache = k_cache, v_cache, self.table, self.lengths
            sk.append_kv(k, v, *cache, cu_seqlens=self.offsets)
            attended = sk.paged_attention(
                q, *cache, cu_seqlens_q=self.offsets, alibi_slopes=self.model.slopes
            )
            x = attended.flatten(1) @ projection
        last = (self.offsets[1:] - 1).clamp(min=0)
        x, _ = sk.add_rms_norm(x[last], residual[last])
        drawn: torch.Tensor = self.sampler.sample(x @ self.model.unembedding, self.slots)
        return drawn

    def _admit(self, waiting: deque[Request]) -> None:
        while waiting and None in self.running and waiting[0].pages_needed <= len(self.free_pages):
            request, place = waiting.popleft(), self.running.index(None)
            request.pages = [self.free_pages.pop() for _ in range(request.pages_needed)]
            self.running[place] = request
            self.table[place, : len(request.pages)] = torch.tensor(request.pages)
            self.sampler.setup([place], top_p=request.top_p, seed=request.seed)

    def _describe_step(self) -> None:
        tokens: list[int] = []
        offsets, lengths, slots = [0], [0] * PLACES, [-1] * PLACES
        for place, request in enumerate(self.running):
            if request:
                # Each later place keeps room for one token.
                chunk = request.uncached[: TOKENS_PER_STEP - len(tokens) - (PLACES - 1 - place)]
                tokens += chunk
                lengths[place] = request.cached = request.cached + len(chunk)
                slots[place] = -1 if request.uncached else place
            offsets.append(len(tokens))
        for array, values in (
            (self.tokens, tokens),
            (self.offsets, offsets),
            (self.lengths, lengths),
            (self.slots, slots),
        ):
            array[: len(values)] = torch.tensor(values)

    def _collect(self) -> None:
        for place, (request, token) in enumerate(zip(self.running, self.drawn.tolist(), strict=True)):
            if request and not request.uncached:
                request.output.append(token)
                if len(request.output) == request.new_tokens:
                    self.free_pages += request.pages
                    self.running[place] = None


def some_requests() -> list[Request]:
    sizes = [(5, 20), (130, 8), (1, 33), (60, 3), (17, 12), (100, 25), (31, 1)]
    return [
        Request([(37 * seed + 11 * i) % VOCABULARY for i in range(prompt)], new, seed)
        for seed, (prompt, new) in enumerate(sizes)
    ]


def main() -> None:
    on_gpu = torch.cuda.is_available() and bool(sk.info()["cuda_architectures"])
    requests = some_requests()
    Server(Model("cuda" if on_gpu else "cpu", torch.bfloat16), uses_graph=on_gpu).serve(requests)
    for request in requests:
        print(f"{len(request.prompt):4} tokens in, and out:", *request.output)


if __name__ == "__main__":
    main()
