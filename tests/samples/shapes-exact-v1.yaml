format: 1
calls:
- {op: add, exact: '{"overload":"add_.Tensor","args":[{"tensor":{"shape":[4,8],"strides":[8,1],"dtype":"float32","offset":0,"address":0,"storage":0,"on_host":false}},{"tensor":{"shape":[4,8],"strides":[8,1],"dtype":"float32","offset":0,"address":0,"storage":0,"on_host":false}}],"kwargs":{"alpha":2},"tf32":false,"deterministic":false,"default_dtype":{"torch":"float32"},"device":null}'}
