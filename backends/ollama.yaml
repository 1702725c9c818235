description: Ollama, with a store of its own that is deleted afterwards
tested: true
install: Install it with `brew install ollama`.
weights: gguf
launch:
  command: [ollama, serve]
  ready: /api/version
  env:
    HOME: "{scratch}"
    OLLAMA_MODELS: "{scratch}/models"
    OLLAMA_HOST: "{host}:{port}"
    OLLAMA_NO_CLOUD: 1
    OLLAMA_NUM_PARALLEL: "{slots}"
    OLLAMA_CONTEXT_LENGTH: "{context}"
    OLLAMA_KV_CACHE_TYPE: "{kv_type}"
    OLLAMA_KEEP_ALIVE: -1
    OLLAMA_MAX_QUEUE: 8192
  files:
    Modelfile: |
      FROM "{model}"
      PARAMETER num_thread {threads}
  setup:
    - [ollama, create, model, -f, Modelfile]
model: model
sign: {path: /v1/models, pattern: '"owned_by": ?"library"'}
read:
  version: /api/version version
notes: It cuts long prompts without a word; raise OLLAMA_CONTEXT_LENGTH. Raise OLLAMA_NUM_PARALLEL for more streams.
