"""The images in prompts: their pixels, and where they are kept."""
