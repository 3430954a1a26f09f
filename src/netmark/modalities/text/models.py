"""Transformers sequence classifiers, behind their tokenizers."""

import copy
import tempfile
from typing import Any

from torch import Tensor, nn

from netmark.core.errors import NetmarkError
from netmark.modalities.text.grouping import grouped
from netmark.modalities.text.tokenizer import Tokenizer
from netmark.models.base import device_of
from netmark.models.description import Description
from netmark.models.formats import peft_folders
from netmark.models.formats.processed import Processed, ProcessedWrappers
from netmark.models.freezing import is_peft

__all__ = ["SequenceClassifier", "SequenceWrappers", "Tokenizer"]


class SequenceClassifier(Processed):
    """It takes floats, or a list of strings."""

    def forward(self, inputs: Tensor) -> Tensor:
        net: Any = self.net
        arguments = {name: part.to(device_of(net)) for name, part in self.processor(inputs).items()}
        if is_peft(net) and net.active_peft_config.is_prompt_learning:  # such an adapter lies outside the layers
            return self.computed(**arguments)
        return grouped(net.get_base_model() if is_peft(net) else net)(**arguments).logits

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
