description: A short prompt, a long prompt and a batch (what compare runs)
trials: 4
output_tokens: 128
workloads:
  - {scenario: single, prompt_tokens: [128, 2048], requests: 1}
  - {scenario: batch, batch_size: 4, prompt_tokens: 128}
cpu:
  output_tokens: 16
  quality_tokens: 128
  workloads:
    - {scenario: single, prompt_tokens: [32, 96], requests: 1}
    - {scenario: batch, batch_size: 2, prompt_tokens: 32}
