"""Codex, opencode and Claude Code, each editing a file while a process of the server is killed."""
