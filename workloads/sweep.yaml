description: From 1 to 64 users (what sweep runs)
trials: 1
duration: 15s
prompt_tokens: 256
output_tokens: 128
workloads:
  - {scenario: server, concurrency: [1, 2, 4, 8, 16, 32, 64]}
cpu:
  duration: 8s
  prompt_tokens: 48
  output_tokens: 32
