"""What the language-model examples share: distilgpt2, which is downloaded, and real text."""

from pydoc_data.topics import topics
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
PARAGRAPHS = [" ".join(x.split()) for x in topics["execmodel"].split("\n\n") if len(x) > 80]


def load_model(**changes: Any) -> Any:
    return AutoModelForCausalLM.from_pretrained(MODEL, **changes)


def load_tokenizer(**changes: Any) -> Any:
    return AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>", **changes)
