"""A program for `confined.call`, which runs the Python that it is sent."""

from tokenspool.tasks import confined

kept = []

if __name__ == "__main__":
    confined.serve(lambda code: eval(code, {"kept": kept}), seconds=1)
