import pytest
import sentencepiece

from tests.support.tiny_tokenizers import BOS, EOS, write_byte_level
from tokenmill.errors import ModelError, RequestError
from tokenmill.text.tokenizer import Tokenizer

HELLO = [{"role": "user", "content": "hello"}]


def test_spaces_survive_a_tokenizer_class_that_disagrees_with_the_file(tmp_path):
    """S10"""
    write_byte_level(tmp_path, tokenizer_class="LlamaTokenizer", clean_up_tokenization_spaces=True)
    tokenizer = Tokenizer(tmp_path, trust_remote_code=False)
    text = " the cat  sat , on\nthe mat ."
    assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text


def test_config_without_its_vocabulary_is_refused(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    with pytest.raises(ModelError, match="has no vocabulary"):
        Tokenizer(tmp_path, trust_remote_code=False)


def test_sentencepiece_model_alone(tmp_path):
    text = "the cat sat on the mat"
    options = {"model_type": "bpe", "vocab_size": 275, "byte_fallback": True, "minloglevel": 2}
    prefix = str(tmp_path / "tokenizer")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([text] * 9), model_prefix=prefix, **options
    )
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    producer = sentencepiece.SentencePieceProcessor(model_file=f"{prefix}.model")

    tokenizer = Tokenizer(tmp_path, trust_remote_code=False)

    assert tokenizer.encode(text, add_special_tokens=False) == producer.encode(text)


def test_there_is_exactly_one_bos(tokenizer):
    """T3"""
    text, chat_ids = tokenizer.encode_chat(HELLO)
    assert text == "<s>user: hello\nassistant:"
    for ids in (chat_ids, tokenizer.encode(text), tokenizer.encode("hello")):
        assert ids[0] == BOS and ids.count(BOS) == 1
    assert BOS not in tokenizer.encode("hello", add_special_tokens=False)


def test_unknown_ids_decode_to_nothing(tokenizer):
    """T8"""
    ids = [*tokenizer.encode("the cat"), tokenizer.size, 2**40, -1]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "the cat"


def test_special_tokens_show_on_request(tokenizer):
    assert tokenizer.decode([EOS], skip_special_tokens=False) == "</s>"
    assert tokenizer.decode([EOS], skip_special_tokens=True) == ""


def test_a_users_truncation_does_not_stick(tokenizer):
    whole = tokenizer.encode("the cat sat on the mat")
    tokenizer.hf("the cat sat on the mat", truncation=True, max_length=2)
    assert tokenizer.encode("the cat sat on the mat") == whole


def test_a_lone_surrogate_is_refused(tokenizer):
    with pytest.raises(RequestError, match=r"character 2 .* U\+D83D"):
        tokenizer.encode("ab\ud83d")


def test_template_options_reach_the_template(tokenizer):
    def render(messages=HELLO, **options):
        return tokenizer.encode_chat(messages, **options)[0]

    assert render(add_generation_prompt=False) == "<s>user: hello\n"
    assert render(add_generation_prompt=False, continue_final_message=True) == "<s>user: hello"
    assert render(chat_template_kwargs={"speaker": "cat"}).endswith("cat:")
    assert render(chat_template="{{ tools[0].name }}", tools=[{"name": "purr"}]) == "purr"
    assert render([{"role": "user", "content": [{"type": "text", "text": "hello"}]}]) == render()


@pytest.mark.parametrize(
    "messages, options, message",
    [
        ([], {}, "at least one message"),
        ("hello", {}, "list of"),
        (["hello"], {}, "message 0 must be a mapping"),
        ([*HELLO, {"role": "user", "text": "hi"}], {}, "'content' of message 1"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, "text parts"),
        (HELLO, {"continue_final_message": True}, "add_generation_prompt=False"),
        (HELLO, {"chat_template": "{{ raise_exception('no users') }}"}, "no users"),
    ],
)
def test_a_bad_conversation_says_why(tokenizer, messages, options, message):
    with pytest.raises(RequestError, match=message):
        tokenizer.encode_chat(messages, **options)


def test_a_missing_chat_template_says_so(tmp_path):
    tokenizer = Tokenizer(write_byte_level(tmp_path, chat_template=None), trust_remote_code=False)
    with pytest.raises(RequestError, match="no chat template"):
        tokenizer.encode_chat(HELLO)


def test_a_missing_or_damaged_tokenizer_says_so(tmp_path):
    with pytest.raises(ModelError, match="skip_tokenizer_init"):
        Tokenizer(tmp_path, trust_remote_code=False)
    (write_byte_level(tmp_path) / "tokenizer.json").write_text('{"model": ')
    with pytest.raises(ModelError, match="cannot load the tokenizer"):
        Tokenizer(tmp_path, trust_remote_code=False)
