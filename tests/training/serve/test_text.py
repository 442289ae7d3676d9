import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st
from recited import byte_fallback_tokenizer

from zerolab.training.serve.transformers_engine.text import Answer, Prompt


def bytewise():
    """A token for each byte, so that most characters take several."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    model = tokenizers.models.BPE({letter: index for index, letter in enumerate(alphabet)}, [])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


TOKENIZERS = st.sampled_from([bytewise(), byte_fallback_tokenizer()])
TEXT = st.text("ab é語न्😀", max_size=12)


@given(TOKENIZERS, TEXT.filter(bool), TEXT, st.text("ab😀", max_size=3))
def test_the_pieces_are_the_text_up_to_its_stop_and_never_half_a_character(
    tokenizer, prompt, text, stop
):
    answer = Answer(tokenizer, Prompt(tokenizer.encode(prompt), 99, True), [stop])
    pieces = [answer.add(token) for token in tokenizer.encode(text) if not answer.stopped]
    assert "".join(pieces) + answer.rest() == (text.partition(stop)[0] if stop else text)
    assert answer.stopped == bool(stop and stop in text)


def test_an_answer_that_is_cut_inside_a_character_keeps_those_before_it():
    tokenizer = byte_fallback_tokenizer()
    answer = Answer(tokenizer, Prompt([1], 99, False), [])
    pieces = [answer.add(token) for token in tokenizer.encode("你好")[:4]]
    assert "".join(pieces) + answer.rest() == "你\ufffd"
