import pkgutil

import pytest

from benchmarks.rig import ROOT

# A row's first words, and the constants of `tokenspool.web` that it states.
ROWS = {
    "Size": "http.request.body.MAX_BODY_BYTES",
    "JSON values": "http.request.parsing.MAX_VALUES MAX_COSTLY_VALUES MAX_LONG_NUMBERS",
    "Fields": "http.request.body.MAX_FIELDS http.request.parsing.MAX_DEPTH",
    "One key's": "http.request.large_bodies.LARGE_BYTES MAX_BYTES_PER_KEY",
    "Text": "http.services.models.MIN_CHARACTER_LIMIT MAX_CHARACTERS_PER_TOKEN MIN_TOKEN_LIMIT",
    "Messages": "http.request.fields.MAX_MESSAGES",
    "The stored items": "dialects.openai.responses.conversation.MAX_RECALLED_CHARACTERS",
    "Tools": "chat.turn.tools.MAX_TOOLS",
    "A schema": "submit.structured.MAX_SCHEMA_BYTES",
    "`stop`": "http.request.fields.MAX_STOPS MAX_STOP_CHARACTERS",
    "`metadata`": "http.request.fields.MAX_METADATA_BYTES",
    "`Idempotency-Key`": "submit.intake.MAX_KEY_CHARACTERS",
    "`/detokenize`": "dialects.openai.tokens.MAX_DETOKENIZED",
    "Embeddings": "submit.pooling.MAX_INPUTS MAX_CHARACTERS_PER_INPUT MAX_TOKENS_PER_REQUEST",
    "Reranking": "submit.pooling.MAX_INPUTS dialects.cohere.request.MAX_RANK_FIELDS",
    "An image": "chat.media.limits.MAX_IMAGE_BYTES MAX_IMAGE_PIXELS",
    "Decoding": "chat.media.limits.MAX_CHECK_SECONDS",
    "A request's images": "chat.media.limits.MAX_IMAGES MAX_REQUEST_BYTES MAX_REQUEST_PIXELS"
    " MAX_IMAGES_TIMES_CHOICES",
    "Images at": "chat.media.limits.MAX_FETCHED_BYTES http.services.images.MAX_FETCH_SECONDS"
    " MAX_REDIRECTS",
    "`n`": "dialects.openai.fields.MAX_CHOICES dialects.openai.completions.request.MAX_JOBS",
    "All prompts": "dialects.openai.jobs.MAX_PROMPT_TOKENS MAX_REQUEST_CHARACTERS",
    "Tokens": "submit.answer_limits.MAX_ANSWER_TOKENS",
    "Alternatives": "http.request.fields.MAX_TOP_LOGPROBS",
    "Logprobs": "submit.answer_limits.MAX_ANSWER_LOGPROBS MAX_PROMPT_LOGPROBS",
    "A page": "dialects.jobs.routes.MAX_PAGE_SIZE MAX_PAGE_BYTES",
    "A file": "batches.upload.MAX_FILE_BYTES batches.lines.MAX_REQUESTS",
    "A table": "batches.tables.routes.MAX_TABLE_BYTES",
    "A `custom_id`": "batches.lines.MAX_CUSTOM_ID_CHARACTERS",
    "Unfinished batches": "batches.routes.MAX_OPEN_BATCHES",
}


@pytest.mark.parametrize("start", ROWS)
def test_the_table_of_limits_has_the_codes_numbers(start):
    lines = (ROOT / "docs/reference/limits.md").read_text().splitlines()
    [row] = [line for line in lines if line.startswith(f"| {start}")]
    words, module = row.replace(";", "").replace(", ", " ").replace(". ", " "), ""
    for path in ROWS[start].split():
        where, _, name = path.rpartition(".")
        module = where or module
        value = pkgutil.resolve_name(f"tokenspool.web.{module}.{name}")
        forms = (f"{value:,}", f"{value / 2**10:g} KiB", f"{value / 2**20:g} MiB")
        assert any(f" {form} " in words for form in forms), name
