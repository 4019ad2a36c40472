from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import processors

from tests.tiny_embedders import wordpiece_tokenizer
from tokenspool.web.dialects.cohere.pairs import tokenize_pairs

TEMPLATES = {
    "bert": processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2)),
    "roberta": processors.RobertaProcessing(("[SEP]", 3), ("[CLS]", 2)),
    "none": processors.ByteLevel(),
}
TEXTS = st.lists(st.sampled_from(["the", "cat", "zq", "[SEP]"]), max_size=14).map(" ".join)


@pytest.mark.parametrize("template", TEMPLATES)
@settings(max_examples=100)
@given(TEXTS, TEXTS, st.integers(6, 17))
def test_a_pair_s_tokens_and_types_are_those_of_the_tokenizer_s_own_truncation(
    template, query, document, context
):
    tokenizer = wordpiece_tokenizer()
    tokenizer.post_processor = TEMPLATES[template]

    def encode_all(texts, add_special_tokens):
        return [tokenizer.encode(text, add_special_tokens=add_special_tokens).ids for text in texts]

    model = SimpleNamespace(tokenizer=tokenizer, context_length=context, encode_all=encode_all)
    [(pair, is_cut)] = tokenize_pairs(model, query, [document], True, None)
    assert is_cut == (len(tokenizer.encode(query, document)) > context)
    tokenizer.enable_truncation(context, strategy="longest_first")
    right = tokenizer.encode(query, document)
    assert pair == right.ids
    assert [int(place >= pair.split) for place in range(len(pair))] == right.type_ids
