description: Batches of 1, 4, 16 and 64 (what --scenario batch runs)
prompt_tokens: 128
output_tokens: 128
workloads:
  - {scenario: batch, batch_size: [1, 4, 16, 64]}
cpu:
  prompt_tokens: 48
  output_tokens: 16
