description: exo; start it yourself, and place an instance of the model
url: http://127.0.0.1:52415/v1
sign: {path: /v1/models, pattern: '"owned_by": ?"exo"'}
notes: It answers 404 until the model has an instance. Work on other Macs is in neither the energy nor the memory figure.
advice:
  slots: Place more instances of the model.
