"""Starting vLLM or llama-server: its command line, its processes, and whether it hangs."""
