apiVersion: v2
name: tokenspool
description: A server for long language-model jobs, with workers that scale on their backlog
version: 0.1.0
kubeVersion: ">=1.27.0-0"
annotations:
  # The store format of the images that this chart is for.
  storeFormat: "3"
