from tests.tiny_embedders import PIECES, SPECIALS, wordpiece_tokenizer
from tokenspool.workers.checkpoints.gguf.tokenizer import CONTROL, NORMAL, build_tokenizer


def test_wordpiece_is_rebuilt_from_the_marks_of_a_word_s_start():
    words = [each[2:] if each[:2] == "##" else f"▁{each}" for each in PIECES[len(SPECIALS) :]]
    fields = {"model": "bert", "tokens": SPECIALS + words}
    fields |= {"token_type": [CONTROL] * len(SPECIALS) + [NORMAL] * len(words)}
    fields |= {"unknown_token_id": 1, "cls_token_id": 2, "seperator_token_id": 3}
    text = "The  CATS: été, 漢 #dog"
    assert (
        build_tokenizer(fields, "bert").encode(text).ids == wordpiece_tokenizer().encode(text).ids
    )


def test_unigram_is_rebuilt_from_its_scores_and_only_a_text_to_embed_gets_eos():
    scores = {"<s>": 0, "</s>": 0, "<unk>": 0, "▁": -3, "▁a": -1, "b": -1, "▁ab": -5, "▁ba": -1}
    fields = {"model": "t5", "tokens": list(scores), "scores": list(map(float, scores.values()))}
    fields |= {"bos_token_id": 0, "eos_token_id": 1, "add_bos_token": True}
    fields |= {"add_space_prefix": True, "remove_extra_whitespaces": True}
    tokens = [
        build_tokenizer(fields, "bert", embeds).encode(" ab  ba ").tokens for embeds in (0, 1)
    ]
    assert tokens == [["<s>", "▁a", "b", "▁ba"], ["<s>", "▁a", "b", "▁ba", "</s>"]]
