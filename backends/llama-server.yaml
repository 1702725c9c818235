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
  device: metal
  device_if: {cpu: 'no usable GPU|offloaded 0/|(-ngl|gpu-layers)[ =]0\b|(-dev|--device)[ =]none'}
model: model
sign: {path: /v1/models, pattern: 'server: llama\.cpp|"owned_by": ?"llamacpp"'}
read:
  version: /props build_info
  quantization: /props model_ftype
  slots: /props total_slots
  context: /props default_generation_settings.n_ctx
body: {ignore_eos: $exact}
advice:
  slots: Raise -np, and -c with it.
  context: Raise -c, which the slots (-np) divide among them.
