"""Speculative decoding: proposes draft tokens, so that one step can verify several. Drafts never change the output."""
