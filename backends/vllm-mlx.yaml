description: vllm-mlx, with continuous batching
install: Install vllm-mlx and put it on the PATH.
weights: safetensors
launch:
  command: [vllm-mlx, serve, "{model}", --host, "{host}", --port, "{port}", --continuous-batching,
            --max-num-seqs, "{slots}"]
sign: {path: /v1/models, pattern: '"owned_by": ?"vllm-mlx"'}
