description: MLC-LLM; MODEL is a build of its own, such as HF://mlc-ai/...
title: MLC-LLM
install: Install MLC-LLM and put mlc_llm on the PATH.
launch:
  command: [mlc_llm, serve, "{model}", --host, "{host}", --port, "{port}", --mode, server,
            --overrides, "max_num_sequence={slots};max_total_seq_length={total_context}"]
  device: metal
sign: {path: /v1/models, pattern: '"owned_by": ?"MLC-LLM"'}
# With --tokenizer, this holds answers to their length.
ban_end_tokens: true
advice: {slots: Raise max_num_sequence in --overrides., context: Raise max_total_seq_length in --overrides.}
