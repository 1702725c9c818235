description: llama.cpp's own server
tested: true
install: Install it with `brew install llama.cpp`.
weights: gguf
launch:
  command: [llama-server, -m, "{model}", --alias, model, --host, "{host}", --port, "{port}", --offline,
            -ngl, 999, -np, "{slots}", -c, "{total_context}", -b, "{prefill_step}",
            -ctk, "{kv_type}", -ctv, "{kv_type}", --threads-http, "{connections}"]
  ready: /health
  when:
    threads: [-t, "{threads}"]
    draft: [-md, "{draft}", --spec-type, draft-simple, --spec-draft-n-max, "{draft_tokens}"]
model: model
sign: {path: /v1/models, pattern: 'server: llama\.cpp|"owned_by": ?"llamacpp"'}
read:
  version: /props build_info
  slots: /props total_slots
  context: /props default_generation_settings.n_ctx
body: {ignore_eos: $exact}
notes: Each slot gets the context (-c) divided by the slots (-np). Raise -np for more streams and -c for longer prompts.
