"""llama.cpp in this process: one `llama_decode` per step, over as many sequences as there are slots."""

import ctypes
import os
import re
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from time import monotonic_ns
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from macbench.backends.local.llama_slots import Slot, Slots
from macbench.base.errors import RunError
from macbench.core.backend import Chunk, Request, wait_until
from macbench.core.plan import EngineSettings
from macbench.core.records import BackendInfo, Done
from macbench.models import llama

MAX_SLOTS = 256
_FLASH = {"on": "ENABLED", "off": "DISABLED", "auto": "AUTO"}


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
        llama.log.clear()
        self._model = llama.load_model(path, n_gpu_layers=-1)
        self._model_log = "".join(llama.log)
        self._vocabulary = self._lib.llama_vocab_n_tokens(self._lib.llama_model_get_vocab(self._model))
        rows = max(engine.prefill_step, MAX_SLOTS)
        self._batch = self._lib.llama_batch_init(rows, 0, 1)
        # ctypes builds a new pointer at each reading of a field, and numpy is slower still to wrap one.
        self._columns = (self._batch.token, self._batch.pos, self._batch.seq_id, self._batch.logits)
        self._logit_rows: dict[int, NDArray[np.float32]] = {}
        for row in range(rows):
            self._batch.n_seq_id[row] = 1
        self._context: Any = None
        self._busy: list[Slot] = []  # by index, since llama.cpp batches sequences only in that order
        self._reading: list[Slot] = []  # those still on their prompts, the oldest first
        self._queue: deque[Request] = deque()
        self._sampler: Any = None
        if engine.temperature > 0:
            self._sampler = self._lib.llama_sampler_chain_init(self._lib.llama_sampler_chain_default_params())
            self._lib.llama_sampler_chain_add(self._sampler, self._lib.llama_sampler_init_top_p(engine.top_p, 1))
            self._lib.llama_sampler_chain_add(self._sampler, self._lib.llama_sampler_init_temp(engine.temperature))
            self._lib.llama_sampler_chain_add(self._sampler, self._lib.llama_sampler_init_dist(seed % (2**32 - 1)))

    def prepare(self, slots: int, tokens_per_slot: int) -> None:
        slots, kv_type = min(slots, MAX_SLOTS), llama.KV_TYPES[self._engine.kv_type]
        if self._context:
            self._lib.llama_free(self._context)
        parameters = llama.configured(
            defaults := self._lib.llama_context_default_params(),
            # Each slot's share is rounded to 256, and must not round down.
            n_ctx=slots * -(-(tokens_per_slot + 1) // 256) * 256,
            n_seq_max=slots,
            n_batch=max(self._engine.prefill_step, slots),
            n_threads=self._threads,
            n_threads_batch=self._threads,
            n_ubatch=self._engine.ubatch or defaults.n_ubatch,
            flash_attn_type=getattr(self._lib, f"LLAMA_FLASH_ATTN_TYPE_{_FLASH[self._engine.flash_attn or 'auto']}"),
            type_k=kv_type,
            type_v=kv_type,
            swa_full=False,  # as llama-server; the library's default gives a sliding window the whole context
        )
        llama.log.clear()
        self._context = self._lib.llama_init_from_model(self._model, parameters)
        if not self._context:
            remedy = "Ask for less, or set --kv-type f16."
            if self._engine.flash_attn == "off" and self._engine.kv_type != "f16":
                remedy = "A quantized cache needs flash attention; change --kv-type or --flash-attn."
            raise llama.failure(f"hold {slots} × {tokens_per_slot} tokens", remedy)
        self._context_log = "".join(llama.log)
        # More tokens than this in one call abort the process.
        self._step_tokens = self._lib.llama_n_batch(self._context)
        self._slots = Slots(self._model, self._context)
        self._busy, self._reading, self._logit_rows = [], [], {}

    def describe(self) -> BackendInfo:
        on_gpu, layers = llama.offloaded_layers(self._model_log)
        flash = re.findall(r"flash.att[^\n]*?\b(enabled|disabled)", self._context_log, re.I)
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
                "kv_type": llama.cache_type(self._context_log),
                "gpu_layers": "all" if 0 < on_gpu == layers else on_gpu,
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
        while self._queue and len(self._busy) < len(self._slots.all):
            self._reading.append(self._slots.admit(self._queue.popleft()))
            self._list_busy()
        if not self._busy:
            return wait_until(until_ns)
        if self._reading:
            self._share_step()
        rows, ready = 0, []
        for slot in self._busy:
            rows = self._fill(rows, slot, slot.next_ids)
            if not slot.unread:
                self._columns[3][rows - 1] = True
                ready.append((slot, rows - 1))
        self._decode(rows)
        tokens = [self._sample(row) for _, row in ready]
        if self._reading:
            self._end_prompt_step()
        now = monotonic_ns()
        events: list[Chunk | Done] = []
        for (slot, _), token in zip(ready, tokens, strict=True):
            self._emit(events, slot, token, now)
        return events

    def _list_busy(self) -> None:
        self._busy = [slot for slot in self._slots.all if slot.request]
        self._reading = [slot for slot in self._reading if slot.request]

    def _share_step(self) -> None:
        """Every decoding sequence moves on by one token; prompts share what room is left, the oldest first."""
        room = self._step_tokens - (len(self._busy) - len(self._reading))
        for slot in self._reading:
            share = min(room, slot.stops[0] - len(slot.held)) if slot.stops else room
            slot.next_ids, slot.unread = slot.unread[:share], slot.unread[share:]
            room -= len(slot.next_ids)

    def _end_prompt_step(self) -> None:
        # On a GPU a step returns before its work is done, and only reading its logits waits for it.
        self._lib.llama_synchronize(self._context)
        for slot in self._reading:
            self._slots.snapshot_if_due(slot)
        self._reading = [slot for slot in self._reading if slot.unread]

    def _fill(self, row: int, slot: Slot, ids: list[int]) -> int:
        tokens, positions, sequences, wants_logits = self._columns
        for position, token in enumerate(ids, len(slot.held)):
            tokens[row], positions[row], sequences[row][0], wants_logits[row] = token, position, slot.index, False
            row += 1
        slot.held += ids
        return row

    def _decode(self, rows: int) -> None:
        self._batch.n_tokens = rows
        if status := self._lib.llama_decode(self._context, self._batch):
            raise llama.failure(f"decode, status {status}", "Use shorter prompts, fewer streams or a smaller model.")

    def _logits(self, row: int) -> NDArray[np.float32]:
        pointer = self._lib.llama_get_logits_ith(self._context, row)
        if (address := ctypes.addressof(pointer.contents)) not in self._logit_rows:
            self._logit_rows[address] = np.ctypeslib.as_array(pointer, (self._vocabulary,))
        return self._logit_rows[address]

    def _sample(self, row: int) -> int:
        if self._sampler:
            return int(self._lib.llama_sampler_sample(self._sampler, self._context, row))
        return int(self._logits(row).argmax())

    def _emit(self, events: list[Chunk | Done], slot: Slot, token: int, now: int) -> None:
        request = slot.request
        assert request
        slot.produced, slot.next_ids = slot.produced + 1, [token]
        events.append(Chunk(request.id, now, token))
        stopped = not request.exact and token in self._end_ids
        if stopped or slot.produced == request.max_tokens:
            slot.request = None
            self._list_busy()
            finish = "stop" if stopped else "length"
            counts = (request.prompt_tokens, slot.produced, slot.cached)
            events.append(Done(request.id, now, finish, None, *counts, snapshot_ns=slot.snapshot_ns))

    def cancel(self, request_id: int) -> None:
        self._queue = deque(request for request in self._queue if request.id != request_id)
        for slot in self._busy:
            if slot.request and slot.request.id == request_id:
                slot.request = None
        self._list_busy()

    def logits(self, ids: list[int], step: int) -> Iterator[NDArray[np.float32]]:
        """The scores for each next token, `step` positions at a time."""
        if max(ids) >= self._vocabulary:
            raise RunError("The model does not know these tokens. Check --tokenizer.")
        self.prepare(1, len(ids))
        step = min(step, self._step_tokens)
        for start in range(0, len(ids), step):
            rows = self._fill(0, self._slots.all[0], ids[start : start + step])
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
