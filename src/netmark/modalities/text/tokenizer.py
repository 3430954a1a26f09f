"""A tokenizer from the text of its files. Only the `tokenizers` library reads them, and it opens and runs nothing."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from netmark.core.errors import NetmarkError
from netmark.core.samples import Shape, floats
from netmark.modalities.text import strings
from netmark.models.formats.processed import Processor
from netmark.models.libraries import explained, imported

WHOLE, CONFIG, SPECIAL = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"

_ADDED, _SENTENCE_CONFIG = "added_tokens.json", "sentence_bert_config.json"
_USUAL_TOKENS, _MOST_TOKENS = 512, 32_768
_WORD_PIECES = "Bert", "DistilBert", "Electra", "MobileBert", "ConvBert", "SqueezeBert"
_EXAMPLES = (
    ("Where is it?", "I have been waiting since the first of May, and nobody has called me."),
    ("Hello",),
    ("No.", "Could you tell me how much this costs?", "It was not as good as the last one, but I would go. " * 2),
)


class Tokenizer(Processor):
    """It pads to the longest text of a batch, and takes strings as well as floats."""

    names: ClassVar[tuple[str, ...]] = WHOLE, CONFIG, SPECIAL, "vocab.txt", "vocab.json", "merges.txt", _ADDED

    def __init__(self, texts: Mapping[str, str]) -> None:
        super().__init__(texts)
        library = imported("tokenizers", "transformers")
        with explained("read the tokenizer"):
            self.config: dict[str, Any] = json.loads(texts.get(SPECIAL, "{}")) | json.loads(texts.get(CONFIG, "{}"))
            self.engine = library.Tokenizer.from_str(texts[WHOLE]) if WHOLE in texts else self._older(library)
            stated, padding = self.config.get("model_max_length") or 0, self.engine.padding or {}
            pad = self.config.get("pad_token") or padding.get("pad_token", "<pad>")
            self.pad = self.engine.token_to_id(pad["content"] if isinstance(pad, dict) else pad) or 0
            self.pads_left = self.config.get("padding_side", padding.get("direction")) == "left"
            self.engine.no_padding()
            self.cut_to(int(stated) if 0 < stated <= _MOST_TOKENS else _USUAL_TOKENS)
            self.has_types = any(self.engine.encode("a").type_ids)

    def cut_to(self, tokens: int) -> None:
        self.most = tokens
        self.engine.enable_truncation(tokens, direction=self.config.get("truncation_side", "right"))

    def suiting(self, config: Any) -> Self:
        """Transformers' classes know defaults that the files may leave out. Those that matter are the network's too."""
        changes: dict[str, Any] = {}
        if 0 < (tokens := getattr(config, "max_position_embeddings", 0) // 4 * 4) < self.most:  # RoBERTa states 514
            changes["model_max_length"] = tokens
        if (pad := getattr(config, "pad_token_id", None)) not in (None, self.pad):
            changes["pad_token"] = self.engine.id_to_token(pad)
        if getattr(config, "summary_type", None) == "last" and not self.pads_left:
            changes["padding_side"] = "left"
        stated = json.dumps(json.loads(self.texts.get(CONFIG, "{}")) | changes, indent=2)
        return type(self)(self.texts | {CONFIG: stated}) if changes else self

    @property
    def shape(self) -> Shape:
        return strings.SHAPE

    def __call__(self, inputs: strings.Texts, length: int | None = None) -> dict[str, Tensor]:
        rows = self.engine.encode_batch_fast(strings.decoded(inputs))
        lengths = np.array([len(row) for row in rows], np.int64)
        real = np.arange(length or lengths.max(initial=1)) < lengths[:, None]
        real = real[:, ::-1] if self.pads_left else real

        def padded(field: str, filler: int) -> Tensor:
            values = np.full(real.shape, filler, np.int64)
            values[real] = [value for row in rows for value in getattr(row, field)]
            return torch.from_numpy(values)

        arguments = {"input_ids": padded("ids", self.pad), "attention_mask": torch.from_numpy(real.astype(np.int64))}
        return arguments | {"token_type_ids": padded("type_ids", 0)} if self.has_types else arguments

    def examples(self) -> list[Tensor]:
        return [floats(strings.encoded(batch)) for batch in _EXAMPLES]

    def _older(self, library: Any) -> Any:
        """BERT's and RoBERTa's tokenizers, from the files that came before tokenizer.json."""
        kind = (self.config.get("tokenizer_class") or "").removesuffix("Fast").removesuffix("Tokenizer")
        vocabulary = json.loads(self.texts.get("vocab.json", "{}"))
        if "[CLS]" in (lines := self.texts.get("vocab.txt", "").split("\n")) and kind in ("", *_WORD_PIECES):
            engine = library.BertWordPieceTokenizer(
                {word: number for number, word in enumerate(lines) if word},
                handle_chinese_chars=self.config.get("tokenize_chinese_chars", True),
                strip_accents=self.config.get("strip_accents"),
                lowercase=self.config.get("do_lower_case", True),
            )
        elif "<s>" in vocabulary and "merges.txt" in self.texts and kind in ("", "Roberta", "Bart", "Longformer"):
            lines = self.texts["merges.txt"].split("\n")
            merges = [tuple(line.split(" ")) for line in lines if line and not line.startswith("#version")]
            engine = library.ByteLevelBPETokenizer(vocabulary, merges, self.config.get("add_prefix_space", False))
            ends = ((token, vocabulary[token]) for token in ("</s>", "<s>"))
            engine.post_processor = library.processors.RobertaProcessing(*ends)
        else:
            raise NetmarkError(
                f"The tokenizer has no {WHOLE}. To write one, load it with AutoTokenizer.from_pretrained(folder) and "
                "call its save_pretrained(folder)."
            )
        added = json.loads(self.texts.get(_ADDED, "{}"))
        engine.add_tokens(sorted(added, key=added.get))
        return library.Tokenizer.from_str(engine.to_str())


class SentenceTokenizer(Tokenizer):
    """Sentence Transformers has a limit and a switch for lower case of its own."""

    names = *Tokenizer.names, _SENTENCE_CONFIG, "config_sentence_transformers.json"

    def __init__(self, texts: Mapping[str, str]) -> None:
        super().__init__(texts)
        with explained(f"read {_SENTENCE_CONFIG}"):
            settings = json.loads(texts.get(_SENTENCE_CONFIG, "{}"))
            self.lowers = settings.get("do_lower_case")
            self.cut_to(settings.get("max_seq_length") or self.most)

    def __call__(self, inputs: strings.Texts, length: int | None = None) -> dict[str, Tensor]:
        return super().__call__([text.lower() for text in strings.decoded(inputs)] if self.lowers else inputs, length)
