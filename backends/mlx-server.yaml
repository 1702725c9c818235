description: mlx_lm.server, which comes with macbench
tested: true
weights: safetensors
launch:
  command: ["{python}", -m, mlx_lm, server, --model, "{model}", --host, "{host}", --port, "{port}",
            --decode-concurrency, "{slots}", --prompt-concurrency, "{prefill_slots}",
            --prefill-step-size, "{prefill_step}"]
  ready: /health
  env: {HF_HUB_OFFLINE: 1}
model: default_model
default_model: default_model
sign: {path: /v1/models, pattern: 'server: BaseHTTP.*access-control-allow-methods: \*'}
# It ignores ignore_eos, but obeys a ban on the end tokens.
ban_end_tokens: true
notes: A seed, a draft model or --kv-bits turns its batching off. Any model name but default_model makes it load again.
