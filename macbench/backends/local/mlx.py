"""MLX in this process. One stream takes mlx-lm's pipelined `generate_step`; several take its `BatchGenerator`."""

from macbench.backends.local import openblas  # isort: skip

import contextlib
import copy
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from time import monotonic_ns
from typing import Any

import mlx.core as mx
import mlx_lm
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.generate import BatchGenerator, generate_step, generation_stream, speculative_generate_step, wired_limit
from mlx_lm.models import cache as kv
from mlx_lm.sample_utils import make_sampler
from mlx_lm.utils import load_model
from numpy.typing import NDArray

from macbench.base.errors import InputError, RunError
from macbench.core.backend import Chunk, Request, shared_length, wait_until
from macbench.core.plan import EngineSettings
from macbench.core.records import BackendInfo, Done

_KV_BITS = {"f16": None, "q8_0": 8, "q4_0": 4}
_PREFILLS_AT_ONCE = 8  # as mlx_lm.server


@dataclass
class _Stream:
    request: Request
    cached: int
    cache: list[Any]
    produced: int = 0
    drafted: int = 0
    accepted: int = 0


def load(path: Path, remote_code: bool) -> Any:
    try:
        model, _ = load_model(path, trust_remote_code=remote_code)
    except (ValueError, KeyError, TypeError, ImportError, OSError, RuntimeError) as error:
        cause = str(error).splitlines()[0][:200]
        raise RunError(f"MLX cannot load the model ({cause}). Upgrade mlx-lm, or try a GGUF on llama.cpp.") from None
    if not mx.metal.is_available():
        # A CPU emulates 16-bit floats slowly, and cannot route experts in them at all.
        model.set_dtype(mx.float32)
    mx.eval(model.parameters())
    return model


class Mlx:
    def __init__(self, path: Path, engine: EngineSettings, end_ids: set[int], seed: int, draft: Path | None) -> None:
        self._engine, self._end_ids, self._name = engine, end_ids, path.name
        self.model = load(path, engine.trust_remote_code)
        self._draft = load(draft, engine.trust_remote_code) if draft else None
        self._sampler = make_sampler(engine.temperature, engine.top_p) if engine.temperature > 0 else None
        mx.random.seed(seed)
        self._held = contextlib.ExitStack()
        self._held.enter_context(wired_limit(self.model, [generation_stream]))
        self._queue: deque[Request] = deque()
        self._running: dict[int, _Stream] = {}
        self._steps: Generator[Any, None, None] | None = None
        self._batch: Any = None
        self._kept: tuple[list[int], list[Any]] = ([], [])
        self._slots = 1

    def prepare(self, slots: int, tokens_per_slot: int) -> None:
        if slots > 1 and (self._draft or self._engine.kv_type != "f16"):
            raise InputError("MLX runs one stream at a time with a draft model or a quantized cache. Add --slots 1.")
        if self._batch:
            self._batch.close()
        self._slots, self._kept, self._batch = slots, ([], []), None
        if slots > 1:
            self._batch = BatchGenerator(
                self.model,
                sampler=self._sampler,
                completion_batch_size=slots,
                prefill_batch_size=min(slots, _PREFILLS_AT_ONCE),
                prefill_step_size=self._engine.prefill_step,
            )
        mx.clear_cache()
        mx.reset_peak_memory()

    def describe(self) -> BackendInfo:
        arrays = list(tree_flatten(self.model.parameters(), destination={}).values())  # type: ignore[union-attr]
        floats = [str(array.dtype).rpartition(".")[2] for array in arrays if mx.issubdtype(array.dtype, mx.floating)]
        dtype, bits = max(set(floats), key=floats.count), _KV_BITS[self._engine.kv_type]
        settings: dict[str, Any] = {
            "slots": self._slots,
            "prefill_step": self._engine.prefill_step,
            "dtype": dtype,
            "kv_type": f"{bits}-bit affine" if bits else dtype,
            "temperature": self._engine.temperature,
            "top_p": self._engine.top_p,
        }
        if mx.metal.is_available():
            settings["wired_limit_bytes"] = mx.device_info().get("max_recommended_working_set_size")
        else:
            settings["blas"] = "OpenBLAS" if openblas.LOADED else "bundled"
        if self._engine.threads:
            settings["threads"] = "not settable in MLX"
        if self._draft:
            settings["draft_tokens"] = self._engine.draft_tokens
        return BackendInfo(
            engine="mlx",
            model=self._name,
            device="metal" if mx.metal.is_available() else "cpu",
            versions={"mlx": mx.__version__, "mlx-lm": mlx_lm.__version__},  # type: ignore[attr-defined]
            settings=settings,
            weight_bytes=sum(array.nbytes for array in arrays),
        )

    def expect(self, requests: int) -> None:
        pass

    def submit(self, request: Request) -> None:
        self._queue.append(request)

    def poll(self, until_ns: int) -> list[Chunk | Done]:
        while self._queue and len(self._running) < self._slots:
            self._admit(self._queue.popleft())
        if not self._running:
            return wait_until(until_ns)
        return self._step_batch() if self._batch else self._step_single()

    def _admit(self, request: Request) -> None:
        prompt = request.token_ids or []
        cached, cache = self._cache_for(request)
        stream = _Stream(request, cached, cache)
        if self._batch:
            [uid] = self._batch.insert([prompt[cached:]], [request.max_tokens], [cache], [prompt[:cached]])
            self._running[uid] = stream
            return
        options: dict[str, Any] = {
            "max_tokens": request.max_tokens,
            "sampler": self._sampler,
            "prompt_cache": cache,
            "prefill_step_size": self._engine.prefill_step,
            "kv_bits": _KV_BITS[self._engine.kv_type],
            "quantized_kv_start": 0,  # or nothing is quantized below 5,000 tokens
        }
        rest, drafts = mx.array(prompt[cached:]), self._engine.draft_tokens
        if self._draft:
            self._steps = speculative_generate_step(rest, self.model, self._draft, num_draft_tokens=drafts, **options)
        else:
            self._steps = generate_step(rest, self.model, **options)
        self._running[0] = stream

    def _cache_for(self, request: Request) -> tuple[int, list[Any]]:
        tokens, kept = self._kept
        shared = shared_length(tokens, (request.token_ids or [])[:-1]) if request.reuse else 0
        if shared and kv.can_trim_prompt_cache(kept):
            # A single stream takes the cache over, as a chat program does; concurrent ones each need their own.
            cache = copy.deepcopy(kept) if self._batch else kept
            if not self._batch:
                self._kept = ([], [])
            if all(hasattr(layer, "offset") for layer in cache):
                for layer in cache:
                    layer.trim(layer.offset - shared)
                return shared, cache
        return 0, kv.make_prompt_cache(self.model) + (kv.make_prompt_cache(self._draft) if self._draft else [])

    def _step_single(self) -> list[Chunk | Done]:
        stream = self._running[0]
        assert self._steps
        remaining = stream.request.max_tokens - stream.produced
        tokens: list[int] = []
        # A speculative step yields the drafts it accepted, then one token of the model's own. They come as one chunk.
        while len(tokens) < remaining:
            token, _, *from_draft = next(self._steps)
            tokens.append(int(token))
            if from_draft != [True]:
                break
            stream.accepted += 1
        now = monotonic_ns()
        stream.drafted += min(self._engine.draft_tokens, remaining) if self._draft else 0
        events: list[Chunk | Done] = []
        for token in tokens:
            stream.produced += 1
            events.append(Chunk(stream.request.id, now, token))
            if finish := self._finish(stream, token):
                self._release(0)
                return [*events, self._done(stream, finish)]
        return events

    def _step_batch(self) -> list[Chunk | Done]:
        _, responses = self._batch.next()
        now = monotonic_ns()
        events: list[Chunk | Done] = []
        for response in responses:
            stream = self._running[response.uid]
            stream.produced += 1
            events.append(Chunk(stream.request.id, now, int(response.token)))
            if finish := self._finish(stream, int(response.token)):
                stream.cache = response.prompt_cache or self._batch.extract_cache([response.uid])[response.uid][0]
                self._release(response.uid)
                events.append(self._done(stream, finish))
        return events

    def _finish(self, stream: _Stream, token: int) -> str | None:
        if not stream.request.exact and token in self._end_ids:
            return "stop"
        return "length" if stream.produced == stream.request.max_tokens else None

    def _release(self, uid: int) -> None:
        del self._running[uid]
        if self._batch:
            self._batch.remove([uid])
        elif self._steps:
            self._steps.close()
        if not self._running:
            # Decoding runs a step ahead, and that step must not be charged to the next request.
            mx.synchronize(generation_stream)

    def _done(self, stream: _Stream, finish: str) -> Done:
        request = stream.request
        if request.reuse:
            self._kept = (request.token_ids or [], stream.cache)
        done = Done(request.id, monotonic_ns(), finish, None, request.prompt_tokens, stream.produced, stream.cached)
        if self._draft:
            done.drafted_tokens, done.accepted_tokens = stream.drafted, stream.accepted
        return done

    def cancel(self, request_id: int) -> None:
        self._queue = deque(request for request in self._queue if request.id != request_id)
        for uid in [uid for uid, stream in self._running.items() if stream.request.id == request_id]:
            self._release(uid)

    def logits(self, ids: list[int], step: int) -> Iterator[NDArray[np.float32]]:
        """The scores for each next token, `step` positions at a time."""
        cache = kv.make_prompt_cache(self.model)
        for start in range(0, len(ids), step):
            yield np.array(self.model(mx.array([ids[start : start + step]]), cache=cache)[0].astype(mx.float32))

    def peak_bytes(self) -> int:
        return mx.get_peak_memory()

    def routing(self, sequences: list[list[int]]) -> list[list[list[list[int]]]]:
        """The experts chosen for each token of equally long sequences; empty for a dense model."""
        from mlx_lm.models.switch_layers import SwitchGLU, SwitchMLP

        chosen: list[mx.array] = []
        originals: dict[Any, Any] = {kind: kind.__call__ for kind in (SwitchGLU, SwitchMLP)}

        def spy(original: Any) -> Any:
            def call(layer: Any, x: mx.array, indices: mx.array, *rest: Any, **named: Any) -> Any:
                chosen.append(indices.reshape(len(sequences), len(sequences[0]), -1))
                return original(layer, x, indices, *rest, **named)

            return call

        try:
            for kind, original in originals.items():
                kind.__call__ = spy(original)
            self.model(mx.array(sequences), cache=kv.make_prompt_cache(self.model))
        finally:
            for kind, original in originals.items():
                kind.__call__ = original
        mx.eval(chosen)
        return [np.array(layer).tolist() for layer in chosen]

    def close(self) -> None:
        if self._batch:
            self._batch.close()
        self._held.close()
