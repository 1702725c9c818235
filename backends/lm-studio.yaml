description: LM Studio; start its server yourself with `lms server start`
url: http://127.0.0.1:1234/v1
sign: {path: /v1/models, pattern: '"owned_by": ?"organization_owner"'}
notes: Set the context length and the number of parallel requests when you load the model.
