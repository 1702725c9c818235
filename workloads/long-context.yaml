description: Speed and RULER-style accuracy at 4k, 32k, 128k and 1M, as far as fits
trials: 1
walk: true
timeout: 4h
# Just under each power of two, which leaves room for the answer.
prompt_tokens: [3900, 32000, 128000, 1000000]
workloads:
  - {scenario: single, cache_hit: [0, 0.99], output_tokens: 64, requests: 1}
  - {scenario: single, task: ruler, requests: 8}
