"""A real worker whose tokens come from a script in the prompt. With no torch, it starts fast.

Without a script it writes words that depend on the prompt, its revision and their position.

    [say:"JSON string"]  that text, then EOS       [pace:0.02]  seconds between tokens
    [hold:N]   no token after the Nth              [fail:N]     the job fails after N tokens
    [crash]    the process dies                    [hang]       the step never returns
    [fault]    the step raises, as a broken device does
    [crash:N]  the process dies after N tokens of an attempt
    [read:1.5] seconds before an attempt's first token
    [cached:N] N of the prompt's tokens were cached

With --vision it takes images, and says each one's size and the colour of its top left corner.
"""

import argparse
import json
import math
import os
import re
import signal
import time
import zlib
from dataclasses import replace
from pathlib import Path

from tests.scripted_embedder import scripted_embedder, scripted_reranker
from tests.tiny_models import BOS, CHAT_TEMPLATE, EOS, EOS_ID, WORDS, byte_level_tokenizer
from tokenspool.options import add_options, from_arguments
from tokenspool.tasks.config.logs import configure_logging
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.tasks.jobs.spec import ABILITIES, IMAGE_ABILITIES
from tokenspool.tasks.models.model import Identity, Model, Name, Offer
from tokenspool.tasks.models.token_bytes import TokenBytes
from tokenspool.tasks.start import connect
from tokenspool.workers.engine.results import Failure, Logprobs, Output
from tokenspool.workers.engine.stops import AnswerStops
from tokenspool.workers.engine.text import Detokenizer, Vocabulary
from tokenspool.workers.serving.service import serve

TOKENIZER = byte_level_tokenizer()
VOCABULARY = Vocabulary(TOKENIZER)
WORD_IDS = [TOKENIZER.token_to_id(f"Ġ{word}") for word in WORDS.split()]


def say(text):
    return f"[say:{json.dumps(text)}]"


def scripted_model(name="scripted", revision="1", template=CHAT_TEMPLATE):
    specials = {"bos_token": BOS, "eos_token": EOS}
    size = TOKENIZER.get_vocab_size()
    return Model(
        Name(name, template, specials), Identity(revision, size, [EOS_ID], TOKENIZER.to_str())
    )


def word_at(prompt, index, revision="1"):
    return WORD_IDS[zlib.crc32(f"{prompt} {revision} {index}".encode()) % len(WORD_IDS)]


def undisturbed(prompt, tokens, revision="1"):
    """The text of a job with this prompt that nothing happens to."""
    return TOKENIZER.decode([word_at(prompt, index, revision) for index in range(tokens)])


class Script:
    def __init__(self, key, spec, logged, revision):
        self.key, self._spec, self._revision = key, spec, revision
        self.prompt = TOKENIZER.decode(spec.prompt)
        self._numbers = {k: float(v) for k, v in re.findall(r"\[(\w+):([\d.]+)\]", self.prompt)}
        said = re.findall(r'\[say:("(?:[^"\\]|\\.)*")\]', self.prompt)
        self._said = said and [*TOKENIZER.encode(json.loads(said[-1])).ids[1:], EOS_ID]
        self._decoder, self._stops = Detokenizer(VOCABULARY), AnswerStops(spec.stop, spec.markup)
        self._made, self._due = 0, time.monotonic() + self._numbers.get("read", 0)
        self._crash_at = len(logged) + self._numbers.get("crash", math.inf)
        for token in logged:
            self._accept(token)

    def advance(self):
        if time.monotonic() < self._due or self._made == self._numbers.get("hold"):
            return None
        if self._made == self._crash_at:
            os.kill(os.getpid(), signal.SIGKILL)
        if self._made == self._numbers.get("fail"):
            return Failure(self.key, "sampling failed: as scripted")
        self._due = time.monotonic() + self._numbers.get("pace", 0)
        if self._said:
            return self._accept(self._said[self._made])
        return self._accept(word_at(self.prompt, self._made, self._revision))

    def _accept(self, token):
        self._made += 1
        text = self._stops.push(self._decoder.push(token), token)
        held = "" if self._stops.found else self._stops.held + self._decoder.unfinished
        reason = "length" if self._made >= self._spec.max_tokens else None
        reason = "stop" if token == EOS_ID or self._stops.found else reason
        logprobs = None
        if (count := self._spec.logprobs) is not None:
            logprobs = Logprobs(
                -0.5, [(t, -0.5 - i) for i, t in enumerate([token, *WORD_IDS])][:count]
            )
        cached = int(self._numbers.get("cached", 0))
        return Output(self.key, token, text, held, cached, reason, logprobs)


class ScriptedSource:
    def __init__(self, model, offer, slots):
        self.model, self.offer, self.slots = model, offer, slots
        self.token_bytes = TokenBytes(TOKENIZER)
        self._scripts = {}

    def prepare(self, key, spec, logged, priority, crashes=0, read_image=None):
        if spec.images:
            from tests.pictures import describe

            seen = say(" ".join(describe(read_image(each)) for each in spec.images))
            spec = replace(spec, prompt=TOKENIZER.encode(seen).ids + spec.prompt)
        return Script(key, spec, logged, self.model.identity.weights)

    def report(self):
        return {"device": "cpu", "sequences": len(self._scripts)}

    def enter_thread(self):
        pass

    @property
    def busy(self):
        return bool(self._scripts)

    def add(self, script):
        self._scripts[script.key] = script

    def remove(self, key):
        self._scripts.pop(key, None)

    def step(self):
        prompts = "".join(script.prompt for script in self._scripts.values())
        if "[crash]" in prompts:
            os.kill(os.getpid(), signal.SIGKILL)
        if "[hang]" in prompts:
            time.sleep(3600)
        if "[fault]" in prompts:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        results = [each for script in self._scripts.values() if (each := script.advance())]
        time.sleep(0.001 if results else 0.005)
        for result in results:
            if isinstance(result, Failure) or result.finish_reason:
                self.remove(result.key)
        return results


def main():
    parser = argparse.ArgumentParser()
    add_options(parser, WorkerSettings)
    parser.add_argument("--template", type=Path, help="a file with another chat template")
    parser.add_argument("--hold", action="store_true", help="see tests/scripted_embedder.py")
    parser.add_argument("--vision", action="store_true")
    arguments = parser.parse_args()
    settings = from_arguments(WorkerSettings, arguments)
    configure_logging("worker", settings.log_level, settings.log_format)
    model = scripted_model(
        settings.name or "scripted",
        settings.revision or "1",
        arguments.template.read_text() if arguments.template else CHAT_TEMPLATE,
    )
    source = ScriptedSource(model, Offer(settings.context or 8192), settings.concurrency or 8)
    if arguments.vision:
        from tests.pictures import with_vision

        source.model = with_vision(model)
        source.offer = replace(source.offer, abilities=ABILITIES + IMAGE_ABILITIES)
    if settings.task == "embed":
        source = scripted_embedder(settings.name or "embedder", arguments.hold)
    if settings.task == "rerank":
        source = scripted_reranker(settings.name or "reranker", arguments.hold)
    serve(source, connect(settings.redis_url, lease=settings.lease), settings)


if __name__ == "__main__":
    main()
