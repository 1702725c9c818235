description: For sweep, the full-length Endpoints curve with accuracy (over 90 minutes)
trials: 1
warmup: 8
timeout: 30m
# Each point runs a little over the required window, since its ramp is cropped.
workloads:
  - {scenario: server, concurrency: 1, prompt_tokens: 256, output_tokens: 128, duration: 15m}
  - {scenario: server, concurrency: 1, task: qa, requests: 128}
  - {scenario: server, concurrency: [2, 4], prompt_tokens: 256, output_tokens: 128, duration: 13m}
  - {scenario: server, concurrency: 4, task: qa, requests: 128}
  - {scenario: server, concurrency: [8, 16], prompt_tokens: 256, output_tokens: 128, duration: 13m}
  - {scenario: server, concurrency: 16, task: qa, requests: 128}
  - {scenario: server, concurrency: 32, prompt_tokens: 256, output_tokens: 128, duration: 13m}
  - {scenario: server, concurrency: 64, prompt_tokens: 256, output_tokens: 128, duration: 23m}
  - {scenario: server, concurrency: 64, task: qa, requests: 128}
