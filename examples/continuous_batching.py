"""A small server loop for a Llama, Mistral, Qwen2 or Qwen3, whose every step replays one CUDA graph.

Requests join as places and pages come free, share the pages of a common prefix, prefill in chunks beside the
others' decoding, and leave. Drafts come from each request's own text. A step is an embedding look-up, matrix
multiplies and surekern, and the host only refills small arrays. On the CPU the same step runs eagerly.

    python examples/continuous_batching.py [MODEL_OR_FOLDER]
"""

import sys
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.functional import embedding, linear
from transformers import AutoModelForCausalLM, AutoTokenizer

import surekern as sk

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLACES, TOKENS_PER_STEP, DRAFTS = 4, 64, 4
CONTEXT, PAGE_SIZE, PAGES = 1024, 16, 128
FILTERS = {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "seed": 0}
PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


@dataclass
class Request:
    prompt: list[int]
    new_tokens: int
    settings: dict[str, float] = field(default_factory=dict)  # any of FILTERS and PENALTIES
    stop_token: int | None = None
    output: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    cached: int = 0

    @property
    def text(self) -> list[int]:
        return self.prompt + self.output

    def pages_in_common(self, other: "Request") -> list[int]:
        """Whole ones, which nobody writes again. The prompt's last token is computed, for its logits."""
        own, theirs = self.prompt[:-1], other.text[: other.cached]
        ends = range(0, min(len(own), len(theirs)) + 1, PAGE_SIZE)
        return other.pages[: max(end for end in ends if own[:end] == theirs[:end]) // PAGE_SIZE]

    def look_up_drafts(self, most: int) -> list[int]:
        """What followed the last two tokens when they last came before."""
        text, most = self.text, min(most, self.new_tokens - len(self.output) - 1)
        ends = [end for end in range(2, len(text)) if text[end - 2 : end] == text[-2:]]
        return text[ends[-1] : ends[-1] + most] if ends else []


def joined(*projections: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The weight and the bias of one projection that does the work of all."""
    bias = None if projections[0].bias is None else torch.cat([each.bias for each in projections])
    return torch.cat([each.weight for each in projections]), bias


class Model:
    """The weights of a transformers model, and its paged cache."""

    def __init__(self, source: Any) -> None:
        config, body = source.config, source.requires_grad_(False).model
        is_known = config.model_type in ("llama", "mistral", "qwen2", "qwen3") and config.hidden_act == "silu"
        if not is_known or (getattr(config, "sliding_window", None) or CONTEXT) < CONTEXT:
            raise ValueError(
                "the model must be a Llama, Mistral, Qwen2 or Qwen3, with SiLU and no short window"
            )
        self.embedding, self.head, self.eps = body.embed_tokens.weight, source.lm_head, config.rms_norm_eps
        self.layers, size = body.layers, body.layers[0].self_attn.head_dim
        self.heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        self.qkv = [joined(*(getattr(each.self_attn, f"{x}_proj") for x in "qkv")) for each in self.layers]
        self.gate_up = [joined(each.mlp.gate_proj, each.mlp.up_proj) for each in self.layers]
        self.norms = [each.input_layernorm.weight for each in self.layers] + [body.norm.weight]
        positions = torch.arange(CONTEXT, device=source.device)[None]
        self.tables = [table[0, :, : size // 2] for table in body.rotary_emb(positions.float(), positions)]
        self.caches = self.embedding.new_empty(len(self.layers), 2, PAGES, PAGE_SIZE, self.heads[1], size)

    def logits(self, tokens: Any, positions: Any, offsets: Any, table: Any, lengths: Any, rows: Any) -> Any:
        """Of the packed tokens whose numbers are `rows`."""
        residual = embedding(tokens, self.embedding)
        x = sk.rms_norm(residual, self.norms[0], eps=self.eps)
        for number, layer in enumerate(self.layers):
            attention, cache = layer.self_attn, (*self.caches[number], table, lengths)
            q, k, v = linear(x, *self.qkv[number]).view(len(x), sum(self.heads), -1).split(self.heads, 1)
            norms: dict[str, Any] = {"eps": self.eps}
            if hasattr(attention, "q_norm"):
                norms |= {"q_weight": attention.q_norm.weight, "k_weight": attention.k_norm.weight}
            sk.rope(q, k, *self.tables, positions=positions, **norms, out=(q, k))
            sk.append_kv(k, v, *cache, cu_seqlens=offsets)
            x = attention.o_proj(sk.paged_attention(q, *cache, cu_seqlens_q=offsets).flatten(1))
            x, residual = sk.add_rms_norm(x, residual, layer.post_attention_layernorm.weight, eps=self.eps)
            x = layer.mlp.down_proj(sk.gated_activation(*linear(x, *self.gate_up[number]).chunk(2, -1)))
            x, residual = sk.add_rms_norm(x, residual, self.norms[number + 1], eps=self.eps)
        return self.head(embedding(rows, x))


class Server:
    def __init__(self, model: Model, uses_graph: bool, drafts: int = DRAFTS) -> None:
        self.model, self.drafts, device = model, drafts, model.embedding.device
        self.running: list[Request | None] = [None] * PLACES
        self.page_users = Counter[int]()
        self.totals = Counter[str]()
        # All that a step reads: `host` is filled, and copied to `device`. A length of 0 is an empty place.
        shapes = dict.fromkeys(["tokens", "positions"], (TOKENS_PER_STEP,)) | {
            "offsets": (PLACES + 1,),
            "table": (PLACES, CONTEXT // PAGE_SIZE),
            "texts": (PLACES, CONTEXT),
            "draft": (PLACES, drafts),
            **dict.fromkeys(["rows", "text_lens"], (PLACES, drafts + 1)),
            **dict.fromkeys(["lengths", "prompt_lens", "step"], (PLACES,)),
        }
        self.host = {name: torch.zeros(shape, dtype=torch.int32) for name, shape in shapes.items()}
        self.host |= {name: torch.full((PLACES,), value) for name, value in (FILTERS | PENALTIES).items()}
        self.device = {name: array.to(device) for name, array in self.host.items()}
        self.graph = torch.cuda.CUDAGraph() if uses_graph else None
        if self.graph:
            self._step(TOKENS_PER_STEP)  # cuBLAS cannot start under capture
            with torch.cuda.graph(self.graph):
                self.drawn = self._step(TOKENS_PER_STEP)

    def serve(self, requests: list[Request]) -> None:
        for request in requests:
            if not request.prompt or len(request.prompt) + request.new_tokens > CONTEXT:
                raise ValueError(f"a request needs a prompt, and may have {CONTEXT} tokens in all")
            self._check_settings(request.settings)
        waiting = deque(request for request in requests if request.new_tokens > 0)
        while waiting or any(self.running):
            if waiting and self._admit(waiting[0]):
                waiting.popleft()
            count = self._describe_step()
            for name, array in self.host.items():
                self.device[name].copy_(array, non_blocking=True)
            if self.graph:
                self.graph.replay()
            else:
                self.drawn = self._step(count)
            self._collect()

    @staticmethod
    def _check_settings(settings: dict[str, Any]) -> None:
        """On the host, where a bad one raises."""
        logits = sk.process_logits(torch.zeros(1), **{n: v for n, v in settings.items() if n not in FILTERS})
        sk.sample(logits, **{name: value for name, value in settings.items() if name in FILTERS})

    def _step(self, count: int) -> Any:
        """For each place, the accepted drafts, one more token, then -1."""
        now, shape = self.device, (PLACES, self.drafts + 1)
        sequences = (now[name] for name in ("offsets", "table", "lengths", "rows"))
        logits = self.model.logits(now["tokens"][:count], now["positions"][:count], *sequences)
        by_row = {name: now[name][:, None].expand(shape) for name in (*PENALTIES, "prompt_lens")}
        texts = now["texts"][:, None].expand(*shape, CONTEXT)
        sk.process_logits(logits, tokens=texts, token_lens=now["text_lens"], **by_row, out=logits)
        filters: dict[str, Any] = {name: now[name] for name in (*FILTERS, "step")}
        return sk.verify_draft(logits, now["draft"], **filters)[0]

    def _admit(self, request: Request) -> bool:
        """One prompt is read at a time, so the next can share its pages."""
        others = [other for other in self.running if other]
        if len(others) == PLACES or any(not other.output for other in others):
            return False
        shared = max((request.pages_in_common(other) for other in others), key=len, default=[])
        needed = -(-(len(request.prompt) + request.new_tokens) // PAGE_SIZE) - len(shared)
        free = [page for page in range(PAGES) if not self.page_users[page]]
        if needed > len(free):
            return False
        request.pages, request.cached = shared + free[:needed], len(shared) * PAGE_SIZE
        self.page_users.update(request.pages)
        self.totals["prompt tokens shared"] += request.cached
        place = self.running.index(None)
        self.running[place] = request
        self._put("table", place, request.pages)
        for name, value in (
            FILTERS | PENALTIES | request.settings | {"prompt_lens": len(request.prompt)}
        ).items():
            self.host[name][place] = value
        return True

    def _describe_step(self) -> int:
        host, count = self.host, 0
        host["lengths"].zero_()
        for place, request in enumerate(self.running):
            if request:
                # Each later place keeps room for a token and its drafts.
                room = TOKENS_PER_STEP - count - (PLACES - 1 - place) * (1 + self.drafts)
                text = request.text
                text += (draft := request.look_up_drafts(self.drafts) if request.output else [])
                start, request.cached = request.cached, min(len(text), request.cached + room)
                new, count = slice(count, count + request.cached - start), count + request.cached - start
                host["tokens"][new] = torch.tensor(text[start : request.cached])
                host["positions"][new] = torch.arange(start, request.cached)
                # A row of logits for the last token, and one for each draft. Spare rows repeat the last.
                behind = (len(draft) - torch.arange(self.drafts + 1)).clamp(min=0)
                host["rows"][place], host["text_lens"][place] = count - 1 - behind, len(text) - behind
                host["lengths"][place], host["step"][place] = request.cached, len(request.output)
                self._put("texts", place, text)
                self._put("draft", place, draft + [-1] * (self.drafts - len(draft)))
            else:
                host["rows"][place] = 0
            host["offsets"][place + 1] = count
        return count

    def _put(self, name: str, place: int, values: list[int]) -> None:
        self.host[name][place, : len(values)] = torch.tensor(values)

    def _collect(self) -> None:
        self.totals["steps"] += 1
        for place, (request, drawn) in enumerate(zip(self.running, self.drawn.tolist(), strict=True)):
            if not request or request.cached < len(request.text):
                continue
            tokens = [token for token in drawn if token >= 0]
            self.totals["drafts accepted"] += len(tokens[1:])
            if request.stop_token in tokens:
                del tokens[tokens.index(request.stop_token) + 1 :]
            request.output += tokens
            request.cached = len(request.text) - 1  # which drops the drafts that were refused
            # There is no token if the logits were NaN.
            if not tokens or tokens[-1] == request.stop_token or len(request.output) == request.new_tokens:
                self.page_users.subtract(request.pages)
                self.running[place] = None


QUESTIONS: dict[str, dict[str, float]] = {
    "Repeat this sentence twice: the quick brown fox jumps over the lazy dog.": {},
    "What is the capital of France?": {},
    "Write a line about the sea.": {"temperature": 0.8, "top_p": 0.9, "seed": 7, "repetition_penalty": 1.2},
    "Fix the typo: def add(left, right):\n    retrun left + right": {},
    "Name three colours.": {"temperature": 0.6, "top_k": 40, "seed": 8, "frequency_penalty": 0.5},
}


def main(name: str = DEFAULT_MODEL) -> None:
    on_gpu = torch.cuda.is_available() and bool(sk.info()["cuda_architectures"])
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    source: Any = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.bfloat16 if on_gpu else torch.float32
    )
    requests = []
    for question, settings in QUESTIONS.items():
        if tokenizer.chat_template:
            message = {"role": "user", "content": question}
            question = tokenizer.apply_chat_template([message], add_generation_prompt=True, tokenize=False)
        prompt = tokenizer(question, add_special_tokens=not tokenizer.chat_template).input_ids
        requests.append(Request(prompt, 40, settings, tokenizer.eos_token_id))
    server = Server(Model(source.to("cuda" if on_gpu else "cpu")), uses_graph=on_gpu)
    server.serve(requests)
    for question, request in zip(QUESTIONS, requests, strict=True):
        print(f"{question!r}: {tokenizer.decode(request.output, skip_special_tokens=True)!r}")
    print(", ".join(f"{count} {what}" for what, count in server.totals.items()))


if __name__ == "__main__":
    main(*sys.argv[1:])
