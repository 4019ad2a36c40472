"""Running an engine of any kind: its GPUs, its processes, and whether it hangs."""
