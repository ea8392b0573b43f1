"""Answers a question from documents with LangChain: it embeds, reranks and chats, and prints what happened.

It needs `langchain-openai` and `langchain-cohere`. The servers' addresses come from EMBED_URL, RERANK_URL and CHAT_URL.
"""

import json
import os

from langchain_cohere import CohereRerank
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

QUESTION = "What is the name of the lighthouse keeper's cat?"
DOCUMENTS = [
    "Bread rises because yeast gives off gas.",
    "The lighthouse was built of granite in 1871.",
    "The lighthouse keeper has a cat whose name is Marmalade.",
    "Cats sleep for most of the day.",
    "The night train leaves from platform four.",
]

embeddings = OpenAIEmbeddings(
    model="model", base_url=f"{os.environ['EMBED_URL']}/v1", api_key="none", check_embedding_ctx_length=False
)
reranker = CohereRerank(model="model", base_url=os.environ["RERANK_URL"], cohere_api_key="none", top_n=1)
chat = ChatOpenAI(model="model", base_url=f"{os.environ['CHAT_URL']}/v1", api_key="none", temperature=0, max_tokens=32)

retrieved = InMemoryVectorStore.from_texts(DOCUMENTS, embeddings).as_retriever(search_kwargs={"k": 3}).invoke(QUESTION)
(best,) = reranker.compress_documents(retrieved[::-1], QUESTION)
chain = ChatPromptTemplate.from_template("{context}\n\n{question}") | chat | StrOutputParser()
answer = chain.invoke({"context": best.page_content, "question": QUESTION})

indices = sorted(DOCUMENTS.index(document.page_content) for document in retrieved)
print(json.dumps({"retrieved": indices, "best": DOCUMENTS.index(best.page_content), "answer": answer}))
