description: vLLM
install: Install vLLM and put it on the PATH, or use --url.
weights: safetensors
launch:
  command: [vllm, serve, "{model}", --served-model-name, model, --host, "{host}", --port, "{port}",
            --max-num-seqs, "{slots}", --max-model-len, "{context}", --enable-prompt-tokens-details]
  ready: /health
  env: {VLLM_NO_USAGE_STATS: 1}
model: model
sign: {path: /v1/models, pattern: '"owned_by": ?"vllm"'}
read:
  version: /version version
  context: /v1/models data.0.max_model_len
body: {ignore_eos: $exact}
notes: Raise --max-num-seqs for more streams and --max-model-len for longer prompts.
