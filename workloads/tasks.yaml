description: Quality beside speed and energy, on four tasks
trials: 1
requests: 100
workloads:
  - {scenario: single, task: [mmlu, qa, summarization, sql]}
cpu:
  requests: 8
