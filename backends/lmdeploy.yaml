description: LMDeploy
install: Install LMDeploy and put it on the PATH, or use --url.
weights: safetensors
launch:
  command: [lmdeploy, serve, api_server, "{model}", --model-name, model, --server-name, "{host}",
            --server-port, "{port}", --max-batch-size, "{slots}", --session-len, "{context}"]
  ready: /health
model: model
sign: {path: /v1/models, pattern: '"owned_by": ?"lmdeploy"'}
body: {ignore_eos: $exact}
