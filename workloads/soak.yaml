description: Ten minutes of steady decoding (what soak runs)
trials: 1
duration: 10m
cooldown: 10m
# Requests of one size, again and again, so that a growing cache cannot pass for heat.
prompt_tokens: 128
output_tokens: 256
workloads:
  - scenario: single
cpu:
  prompt_tokens: 48
  output_tokens: 128
