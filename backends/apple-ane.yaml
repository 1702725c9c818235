description: Apple's on-device model on the Neural Engine, through apfel
install: Install apfel from github.com/Arthur-Ficial/apfel.
launch:
  command: [apfel, --serve, --host, "{host}", --port, "{port}"]
  ready: /health
model: apple-foundationmodel
sign: {path: /v1/models, pattern: '"id": ?"apple-foundationmodel"'}
read:
  version: /health version
  context: /health context_window
# It refuses fields that it does not support, so it gets the least that will do.
body: {top_p: null}
notes: The model runs in a system process, so the memory figure leaves it out. It has no completions endpoint.
