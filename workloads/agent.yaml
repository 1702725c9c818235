description: A coding agent's turns, with tools, long results and a last message that is replaced
prompt_tokens: 4000
output_tokens: 128
tool_tokens: 1200
turns: 8
workloads:
  - scenario: single
cpu:
  prompt_tokens: 256
  output_tokens: 16
  tool_tokens: 96
  turns: 4
