import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from zerolab.training.serve.text import Answer, Prompt


def bytewise():
    """A token for each byte, so that most characters take several."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    model = tokenizers.models.BPE({letter: index for index, letter in enumerate(alphabet)}, [])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


TOKENIZER = bytewise()
TEXT = st.text("ab é語😀", max_size=12)


@given(TEXT.filter(bool), TEXT, st.text("ab😀", max_size=3))
def test_the_pieces_are_the_text_up_to_its_stop_and_never_half_a_character(prompt, text, stop):
    answer = Answer(TOKENIZER, Prompt(TOKENIZER.encode(prompt), 99, True), [stop])
    pieces = [answer.add(token) for token in TOKENIZER.encode(text) if not answer.stopped]
    assert "".join(pieces) + answer.rest() == (text.partition(stop)[0] if stop else text)
    assert answer.stopped == bool(stop and stop in text)
