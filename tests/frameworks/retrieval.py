"""Run in the frameworks' environment: compares a server with sentence-transformers, or saves a model with it."""

import sys

import numpy as np
import openai
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

QUERY = "Where is the kitten?"
TEXTS = ["Stocks fell on Monday.", "A cat sat on the mat.", "", " Ünïcödé 東京 🙂 [SEP]\n", "The city grew. " * 300]


def embeddings(model, url):
    expected = SentenceTransformer(model, device="cpu").encode([*TEXTS, QUERY])
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
    reply = client.embeddings.create(model="any", input=TEXTS, extra_body={"truncate_prompt_tokens": -1})
    direct = np.array([entry.embedding for entry in reply.data])

    # As docs/embeddings.md has it.
    embeddings = OpenAIEmbeddings(
        base_url=f"{url}/v1",
        api_key="unused",
        check_embedding_ctx_length=False,
        model_kwargs={"extra_body": {"truncate_prompt_tokens": -1}},
    )
    store = InMemoryVectorStore.from_texts(TEXTS, embeddings)
    stored = np.array([entry["vector"] for entry in store.store.values()])
    found = store.as_retriever(search_kwargs={"k": len(TEXTS)}).invoke(QUERY)
    assert [document.page_content for document in found] == [
        TEXTS[i] for i in np.argsort(-expected[:-1] @ expected[-1])
    ]
    return max(np.abs(ours - expected[:-1]).max() for ours in (direct, stored))


def scores(model, url):
    expected = CrossEncoder(model, device="cpu").predict([(QUERY, text) for text in TEXTS])
    body = {"query": QUERY, "documents": TEXTS, "truncate_prompt_tokens": -1}
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
    results = client.post("/rerank", body=body, cast_to=object)["results"]
    return max(abs(result["relevance_score"] - expected[result["index"]]) for result in results)


def save(model, folder):
    """In today's format, with all that the published models lack."""
    transformer = Transformer(model, max_seq_length=64)
    size = transformer.get_embedding_dimension()
    modules = [transformer, Pooling(size, "max"), Dense(size, 50), Normalize()]
    SentenceTransformer(modules=modules, prompts={"query": "query: "}, default_prompt_name="query").save(folder)


def save_reranker(model, folder):
    CrossEncoder(model, max_length=64).save(folder)


if __name__ == "__main__":
    print(globals()[sys.argv[1]](*sys.argv[2:]))
