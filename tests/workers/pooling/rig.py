"""Loading a model that embeds or reranks, and running one job on it."""

import numpy as np
import torch

from tests.workers.engine.rig import KERNEL_DIR
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.workers.checkpoints.files import find_model
from tokenspool.workers.pooling.loading import load_pooling_model

# They share one step, so all but the first are padded.
INPUTS = [[2, *range(10, 10 + length), 3] for length in (9, 7, 6, 1)]


def load(model, **options):
    threads = torch.get_num_threads()  # It would stay for the tests that follow.
    options |= {"device": "cpu", "threads": threads, "kernel_dir": str(KERNEL_DIR)}
    return load_pooling_model(find_model(str(model)), WorkerSettings(model=str(model), **options))


def vectors_of(source, inputs=INPUTS):
    source.add(source.prepare("job", JobSpec.of_inputs(inputs), [], 0))
    made = []
    while source.busy:
        made += source.step()[0].vectors
    return np.array([np.frombuffer(each, "<f4") for each in made])
