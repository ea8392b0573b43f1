"""A checkpoint's files. Only JSON, text and safetensors are ever read: no code and no pickle."""
