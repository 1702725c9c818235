description: Ten minutes of reading long prompts, as a coding agent does (for soak)
trials: 1
duration: 10m
cooldown: 10m
prompt_tokens: 4k
output_tokens: 16
workloads:
  - scenario: single
cpu:
  prompt_tokens: 256
  output_tokens: 4
