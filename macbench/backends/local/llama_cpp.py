"""llama.cpp in this process: one `llama_decode` per step, over as many sequences as there are slots."""

import os
import re
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic_ns
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from macbench.base.errors import RunError
from macbench.core.backend import Chunk, Request, shared_length, wait_until
from macbench.core.plan import EngineSettings
from macbench.core.records import BackendInfo, Done
from macbench.models import llama

MAX_SLOTS = 256
_KV_TYPES = {"f16": 1, "q4_0": 2, "q8_0": 8}


@dataclass
class _Slot:
    index: int
    held: list[int] = field(default_factory=list)  # the tokens whose keys and values are in the cache
    waiting: list[int] = field(default_factory=list)  # those still to be fed
    request: Request | None = None
    cached: int = 0
    produced: int = 0


class LlamaCpp:
    def __init__(
        self, path: Path, engine: EngineSettings, end_ids: set[int], seed: int, fast_cores: int | None
    ) -> None:
        self._lib = llama.library()
        self._engine, self._end_ids, self._name = engine, end_ids, path.name
        available = os.cpu_count()
        if sys.platform == "linux":  # a container may be given fewer cores than it can see
            available = len(os.sched_getaffinity(0))
        self._threads = engine.threads or min(fast_cores or psutil.cpu_count(logical=False) or 1, available or 1)
        self._model = llama.load_model(path, n_gpu_layers=-1)
        self._vocabulary = self._lib.llama_vocab_n_tokens(self._lib.llama_model_get_vocab(self._model))
        self._batch = self._lib.llama_batch_init(max(engine.prefill_step, MAX_SLOTS), 0, 1)
        self._context: Any = None
        self._slots: list[_Slot] = []
        self._queue: deque[Request] = deque()
        self._sampler: Any = None
        if engine.temperature > 0:
            self._sampler = self._lib.llama_sampler_chain_init(self._lib.llama_sampler_chain_default_params())
            self._lib.llama_sampler_chain_add(self._sampler, self._lib.llama_sampler_init_top_p(engine.top_p, 1))
            self._lib.llama_sampler_chain_add(self._sampler, self._lib.llama_sampler_init_temp(engine.temperature))
            self._lib.llama_sampler_chain_add(self._sampler, self._lib.llama_sampler_init_dist(seed % (2**32 - 1)))

    def prepare(self, slots: int, tokens_per_slot: int) -> None:
        slots, kv_type = min(slots, MAX_SLOTS), _KV_TYPES[self._engine.kv_type]
        if self._context:
            self._lib.llama_free(self._context)
        parameters = llama.configured(
            self._lib.llama_context_default_params(),
            # Each slot's share is rounded to 256, and must not round down.
            n_ctx=slots * -(-(tokens_per_slot + 1) // 256) * 256,
            n_seq_max=slots,
            n_batch=max(self._engine.prefill_step, slots),
            n_threads=self._threads,
            n_threads_batch=self._threads,
            flash_attn_type=self._lib.LLAMA_FLASH_ATTN_TYPE_AUTO,
            type_k=kv_type,
            type_v=kv_type,
        )
        llama.log.clear()
        self._context = self._lib.llama_init_from_model(self._model, parameters)
        if not self._context:
            raise llama.failure(f"hold {slots} × {tokens_per_slot} tokens", "Ask for less, or set --kv-type f16.")
        self._context_log = "".join(llama.log)
        self._memory = self._lib.llama_get_memory(self._context)
        # More tokens than this in one call abort the process.
        self._step_tokens = self._lib.llama_n_batch(self._context)
        self._slots = [_Slot(index) for index in range(slots)]

    def describe(self) -> BackendInfo:
        on_gpu = bool(self._lib.llama_supports_gpu_offload())
        flash = re.findall(r"flash.attention[^\n]*?\b(enabled|disabled)", self._context_log, re.I)
        return BackendInfo(
            engine="llama.cpp",
            model=self._name,
            device=("metal" if sys.platform == "darwin" else "unknown") if on_gpu else "cpu",
            versions={
                "llama-cpp-python": self._lib.__version__,
                "llama.cpp": llama.commit(),
                "build": self._lib.llama_print_system_info().decode().strip(" |"),
            },
            settings={
                "threads": self._lib.llama_n_threads(self._context),
                "slots": self._lib.llama_n_seq_max(self._context),
                "context_per_slot": self._lib.llama_n_ctx_seq(self._context),
                "prefill_step": self._step_tokens,
                "micro_batch": self._lib.llama_n_ubatch(self._context),
                "kv_type": self._engine.kv_type,
                "gpu_layers": "all" if on_gpu else 0,
                "flash_attention": flash[-1].lower() if flash else "auto",
                "temperature": self._engine.temperature,
                "top_p": self._engine.top_p,
            },
            context_tokens=self._lib.llama_model_n_ctx_train(self._model),
            weight_bytes=self._lib.llama_model_size(self._model),
        )

    def expect(self, requests: int) -> None:
        pass

    def submit(self, request: Request) -> None:
        self._queue.append(request)

    def poll(self, until_ns: int) -> list[Chunk | Done]:
        while self._queue and (free := [slot for slot in self._slots if not slot.request]):
            self._admit(self._queue.popleft(), free)
        busy = [slot for slot in self._slots if slot.request]
        if not busy:
            return wait_until(until_ns)
        # Every decoding sequence moves on by one token; prompts share what room is left, the oldest first.
        room = self._step_tokens - sum(slot.produced > 0 for slot in busy)
        shares = {}
        for slot in sorted(busy, key=lambda slot: slot.request.id if slot.request else 0):
            shares[slot.index] = 1 if slot.produced else min(len(slot.waiting), room)
            room -= 0 if slot.produced else shares[slot.index]
        rows, ready = 0, []
        for slot in busy:
            fed, slot.waiting = slot.waiting[: shares[slot.index]], slot.waiting[shares[slot.index] :]
            rows = self._fill(rows, slot, fed)
            if fed and not slot.waiting:
                self._batch.logits[rows - 1] = True
                ready.append((slot, rows - 1))
        self._decode(rows)
        tokens = [self._sample(row) for _, row in ready]
        now = monotonic_ns()
        return [event for (slot, _), token in zip(ready, tokens, strict=True) for event in self._emit(slot, token, now)]

    def _admit(self, request: Request, free: list[_Slot]) -> None:
        prompt = request.token_ids or []
        slot, keep = free[0], 0
        if request.reuse:
            # The last token is always fed again, for its logits.
            source = max(self._slots, key=lambda slot: (shared_length(slot.held, prompt[:-1]), not slot.request))
            keep = shared_length(source.held, prompt[:-1])
            if not source.request:
                slot = source
            elif keep:
                self._lib.llama_memory_seq_rm(self._memory, slot.index, -1, -1)
                self._lib.llama_memory_seq_cp(self._memory, source.index, slot.index, -1, -1)
        # Recurrent and sliding-window caches cannot always be wound back.
        rewound = keep and self._lib.llama_memory_seq_rm(self._memory, slot.index, keep, -1)
        oldest = (
            max(keep - self._lib.llama_model_n_swa(self._model), 0)
            if self._lib.llama_model_n_swa(self._model)
            else keep
        )
        if not rewound or self._lib.llama_memory_seq_pos_min(self._memory, slot.index) > oldest:
            self._lib.llama_memory_seq_rm(self._memory, slot.index, -1, -1)
            keep = 0
        slot.held, slot.waiting = prompt[:keep], prompt[keep:]
        slot.request, slot.cached, slot.produced = request, keep, 0

    def _fill(self, row: int, slot: _Slot, tokens: list[int]) -> int:
        batch = self._batch
        for position, token in enumerate(tokens, len(slot.held)):
            batch.token[row], batch.pos[row], batch.logits[row] = token, position, False
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, slot.index
            row += 1
        slot.held += tokens
        return row

    def _decode(self, rows: int) -> None:
        self._batch.n_tokens = rows
        if status := self._lib.llama_decode(self._context, self._batch):
            raise llama.failure(f"decode, status {status}", "Use shorter prompts, fewer streams or a smaller model.")
        # On a GPU the call returns before the work is done.
        self._lib.llama_synchronize(self._context)

    def _logits(self, row: int) -> NDArray[np.float32]:
        return np.ctypeslib.as_array(self._lib.llama_get_logits_ith(self._context, row), (self._vocabulary,))

    def _sample(self, row: int) -> int:
        if self._sampler:
            return int(self._lib.llama_sampler_sample(self._sampler, self._context, row))
        return int(self._logits(row).argmax())

    def _emit(self, slot: _Slot, token: int, now: int) -> Iterator[Chunk | Done]:
        request = slot.request
        assert request
        slot.produced, slot.waiting = slot.produced + 1, [token]
        yield Chunk(request.id, now, token)
        stopped = not request.exact and token in self._end_ids
        if stopped or slot.produced == request.max_tokens:
            slot.request = None
            finish = "stop" if stopped else "length"
            yield Done(request.id, now, finish, None, request.prompt_tokens, slot.produced, slot.cached)

    def cancel(self, request_id: int) -> None:
        self._queue = deque(request for request in self._queue if request.id != request_id)
        for slot in self._slots:
            if slot.request and slot.request.id == request_id:
                slot.request = None

    def logits(self, ids: list[int], step: int) -> Iterator[NDArray[np.float32]]:
        """The scores for each next token, `step` positions at a time."""
        if max(ids) >= self._vocabulary:
            raise RunError("The model does not know these tokens. Check --tokenizer.")
        self.prepare(1, len(ids))
        step = min(step, self._step_tokens)
        for start in range(0, len(ids), step):
            rows = self._fill(0, self._slots[0], ids[start : start + step])
            for row in range(rows):
                self._batch.logits[row] = True
            self._decode(rows)
            yield np.stack([self._logits(row) for row in range(rows)])

    def close(self) -> None:
        if self._context:
            self._lib.llama_free(self._context)
        if self._sampler:
            self._lib.llama_sampler_free(self._sampler)
        self._lib.llama_batch_free(self._batch)
        self._lib.llama_model_free(self._model)
