description: llama-cpp-python's server, which comes with the llama extra
tested: true
weights: gguf
launch:
  # Its defaults use no GPU, keep every logit, and let a new request cut off the running one.
  command: ["{python}", -m, llama_cpp.server, --model, "{model}", --model_alias, model, --host, "{host}",
            --port, "{port}", --n_ctx, "{context}", --n_gpu_layers, -1, --flash_attn, "true", --logits_all, "false",
            --interrupt_requests, "false", --verbose, "false", --n_batch, "{prefill_step}"]
  when:
    threads: [--n_threads, "{threads}", --n_threads_batch, "{threads}"]
model: model
sign: {path: /v1/models, pattern: '"owned_by": ?"me"'}
body: {min_tokens: $min_tokens}
notes: It serves one request at a time, and needs --interrupt_requests false to queue the rest. Raise --n_ctx for longer prompts.
