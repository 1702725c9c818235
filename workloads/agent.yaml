description: A growing conversation under a long system prompt
prompt_tokens: 4000
output_tokens: 128
turns: 8
workloads:
  - scenario: single
cpu:
  prompt_tokens: 256
  output_tokens: 16
  turns: 4
