"""The server's side of prefill/decode disaggregation: node roles, the shared key and signed addresses."""
