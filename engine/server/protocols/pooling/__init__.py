"""The APIs of pooling models: OpenAI's embeddings, Cohere's and Jina's reranking, and vLLM's scores."""
