"""The routes of pooling models. Clients differ in the prefix that they put before `rerank` and `score`."""

from fastapi import FastAPI, Request, Response

from engine.server.protocols.pooling.adapters import CohereRerankAdapter, EmbeddingAdapter, RerankAdapter, ScoreAdapter
from engine.server.protocols.request_runner import RequestRunner


def add_pooling_routes(app: FastAPI, runner: RequestRunner) -> None:
    @app.post("/v1/embeddings")
    async def embeddings(request: Request) -> Response:
        return await runner.pool(request, EmbeddingAdapter)

    @app.post("/rerank", include_in_schema=False)
    @app.post("/v1/rerank")
    async def rerank(request: Request) -> Response:
        return await runner.pool(request, RerankAdapter)

    @app.post("/v2/rerank", include_in_schema=False)
    async def cohere_rerank(request: Request) -> Response:
        return await runner.pool(request, CohereRerankAdapter)

    @app.post("/score", include_in_schema=False)
    @app.post("/v1/score")
    async def score(request: Request) -> Response:
        return await runner.pool(request, ScoreAdapter)
