"""Transformers sequence classifiers and text encoders, behind their tokenizers."""

import copy
import tempfile
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from netmark.core.errors import NetmarkError
from netmark.modalities.text.grouping import grouped
from netmark.modalities.text.tokenizer import Tokenizer
from netmark.models.base import Spec, device_of, plain
from netmark.models.description import Description
from netmark.models.formats import peft_folders
from netmark.models.formats.processed import Processed, ProcessedWrappers, Processor, base_of
from netmark.models.freezing import is_peft
from netmark.models.libraries import encoder_in, transformers_classifiers

__all__ = ["SequenceClassifier", "SequenceWrappers", "Tokenizer"]


class SequenceClassifier(Processed):
    """It takes floats, or a list of strings. An encoder without a head gives the mean of its tokens."""

    def __init__(self, net: nn.Module, spec: Spec, processor: Processor) -> None:
        super().__init__(net, spec, processor)
        self.netmark_outputs = None if spec.classes else "embeddings"

    def forward(self, inputs: Tensor) -> Tensor:
        net: Any = self.net
        arguments = {name: part.to(device_of(net)) for name, part in self.processor(inputs).items()}
        if is_peft(net) and net.active_peft_config.is_prompt_learning:  # such an adapter lies outside the layers
            return self.computed(**arguments)
        return plain(grouped(base_of(net))(**arguments), arguments["attention_mask"])

    def computed(self, **arguments: Tensor) -> Tensor:
        return plain(self.net(**arguments), arguments["attention_mask"])

    def handed_back(self) -> Any:
        if (pipeline := copy.copy(getattr(self.processor, "pipeline", None))) is None:
            return self
        pipeline.model = self.net.to(pipeline.device)
        return pipeline


class SequenceWrappers(ProcessedWrappers):
    head = "SEQUENCE_CLASSIFICATION"
    processor = Tokenizer
    model = SequenceClassifier
    task = peft_folders.SEQUENCES

    def takes(self, config: Mapping[str, Any]) -> bool:
        is_known = "model_type" in config and config["model_type"] in transformers_classifiers(self.head)
        return is_known and (super().takes(config) or bool(encoder_in(config)))

    def adopted(self, model: Any, given: Description) -> nn.Module | None:
        if not any(kind.__name__ == "TextClassificationPipeline" for kind in type(model).__mro__):
            return super().adopted(model, given)
        with tempfile.TemporaryDirectory() as folder:
            model.tokenizer.save_pretrained(folder)
            adopted: Any = super().adopted(model.model, given.but(arch=folder))
        if adopted is None:
            raise NetmarkError("The pipeline's model is no sequence classifier of Transformers. Give the model itself.")
        adopted.processor.pipeline = model  # copies of the model share their processor
        return adopted
