"""Reranking, in the form that Cohere and Jina share."""
