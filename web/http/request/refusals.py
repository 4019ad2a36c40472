"""Fields that would change the answer. A route either honours one or refuses it."""

from collections.abc import Container
from typing import Any

from tokenspool.web.http.request.errors import invalid

USE_FORMAT = "Use a JSON Schema as the response format."
# Those of vLLM, SGLang, llama.cpp, Ollama, TGI and Triton, with advice where there is any.
ADVICE = {
    **dict.fromkeys(("json_schema", "grammar", "structured_outputs", "structural_tag"), USE_FORMAT),
    **dict.fromkeys(("regex", "ebnf", "format", "grammar_string", "guided_decoding"), USE_FORMAT),
    **{f"guided_{kind}": USE_FORMAT for kind in ("json", "regex", "choice", "grammar")},
    **dict.fromkeys(("guided_decoding_guide", "output_format"), USE_FORMAT),
    **dict.fromkeys(("stop_token_ids", "stop_sequences", "stop_regex", "stop_words"), "Use stop."),
    **dict.fromkeys(("allowed_token_ids", "bad_words", "embedding_bias_words"), "Use logit_bias."),
    **dict.fromkeys(("banned_tokens", "banned_strings", "custom_token_bans"), "Use logit_bias."),
    **dict.fromkeys(("lora", "lora_name", "lora_path", "adapter_id"), "Name the adapter as model."),
    **dict.fromkeys(("n_predict", "max_new_tokens", "max_output_tokens"), "Use max_tokens."),
    **dict.fromkeys(("min_new_tokens", "min_length"), "Use min_tokens."),
    **dict.fromkeys(("repeat_penalty", "rep_pen"), "Use repetition_penalty."),
    **dict.fromkeys(("reasoning", "thinking", "think", "enable_thinking"), "See reasoning_effort."),
    **dict.fromkeys(("system", "instructions"), "Send a system message."),
    **dict.fromkeys(("image", "images", "image_data"), "Send images in a chat's messages."),
    **dict.fromkeys(("truncate_prompt_tokens", "truncate"), 'A chat takes "truncation": "auto".'),
    **dict.fromkeys(("options", "sampling_params"), "Send its fields at the top level."),
    "chat_template": "The model's own template is used.",
    "documents": "Put them in chat_template_kwargs.",
    "prompt_logprobs": "Use echo and logprobs on /v1/completions.",
}
WITHOUT_ADVICE = (
    *("suffix", "echo", "prompt_embeds", "functions"),
    *("use_beam_search", "beam_width", "num_beams", "best_of", "length_penalty", "penalty_alpha"),
    *("include_stop_str_in_output", "no_stop_trim", "skip_special_tokens", "do_sample"),
    *("typical_p", "typical", "tfs", "tfs_z", "top_a", "top_n_sigma", "smoothing_factor"),
    *("mirostat", "mirostat_mode", "dynatemp_range", "dry_multiplier", "xtc_probability"),
    *("no_repeat_ngram_size", "logits_processors", "custom_logit_processor", "guidance_scale"),
    *("reasoning_budget", "thinking_budget", "thinking_token_budget"),
    *("return_log_probs", "return_logprobs", "return_context_logits", "return_generation_logits"),
    # Other routes of ours have these.
    *("prompt", "messages", "input", "previous_response_id", "response_format", "text", "n"),
    *("tools", "tool_choice", "reasoning_effort", "chat_template_kwargs", "truncation"),
    *("add_generation_prompt", "continue_final_message", "logprobs", "top_logprobs"),
)
# The values that change nothing, which clients send by default. Elsewhere those are the empty ones.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        ("n", "best_of", "num_beams", "beam_width", "length_penalty", "guidance_scale"), (1,)
    ),
    **dict.fromkeys(("repeat_penalty", "rep_pen"), (1,)),
    **dict.fromkeys(("typical_p", "typical", "tfs", "tfs_z"), (1,)),
    **dict.fromkeys(("skip_special_tokens", "add_generation_prompt", "do_sample"), (True,)),
    **dict.fromkeys(("top_n_sigma", "n_predict", "reasoning_budget"), (-1,)),
    **dict.fromkeys(("response_format", "format"), ({"type": "text"}, "text")),
    "tool_choice": ("auto", "none"),
    "truncation": ("disabled",),
}
# Even false, zero or an empty object asks for something here.
NEVER_EMPTY = (
    *("skip_special_tokens", "add_generation_prompt", "do_sample", "think"),
    *("enable_thinking", "reasoning_budget", "thinking_budget", "thinking_token_budget"),
    *("json_schema", "guided_json"),
)


def refuse_unhonoured(body: dict[str, Any], honoured: Container[str]) -> None:
    """Raise a 400 for a field that would change the answer and is not among those `honoured`."""
    for name, value in body.items():
        is_known = name in ADVICE or name in WITHOUT_ADVICE
        if is_known and name not in honoured and not _is_neutral(name, value):
            message = f"{name} is not supported on this route. {ADVICE.get(name, '')}".strip()
            raise invalid(name, message, "unsupported_parameter")


def _is_neutral(name: str, value: Any) -> bool:
    if value is None or value in NEUTRAL.get(name, ()):
        return True
    return name not in NEVER_EMPTY and (not value or value == [""])
