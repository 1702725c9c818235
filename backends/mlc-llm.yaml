description: MLC-LLM; MODEL is a build of its own, such as HF://mlc-ai/...
install: Install MLC-LLM and put mlc_llm on the PATH.
launch:
  command: [mlc_llm, serve, "{model}", --host, "{host}", --port, "{port}", --mode, server,
            --overrides, "max_num_sequence={slots};max_total_seq_length={total_context}"]
sign: {path: /v1/models, pattern: '"owned_by": ?"MLC-LLM"'}
