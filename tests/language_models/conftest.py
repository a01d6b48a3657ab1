import pytest
import tokenizers
import transformers

from tests.language_models.families import SIZES, build


@pytest.fixture(scope="session")
def llama():
    return build("llama", num_hidden_layers=2)


@pytest.fixture(scope="session")
def folder(llama, tmp_path_factory):
    """As `save_pretrained` leaves it, with the words w0, w1..."""
    path = tmp_path_factory.mktemp("models") / "tiny-1.5"
    llama.save_pretrained(path)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(SIZES["vocab_size"])}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(path)
    return path


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
