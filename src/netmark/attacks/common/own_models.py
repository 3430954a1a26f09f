"""Models that owe nothing to the marked one's weights."""

from torch import Tensor, nn

from netmark.attacks.common.base import Thief, asked
from netmark.core.errors import Diverged, NetmarkError, NotApplicable
from netmark.models.base import Weighted, accuracy, layers_in_order, reinitialised, spec_of
from netmark.models.building import create
from netmark.models.formats import load
from netmark.models.guards import bare
from netmark.models.views import Landmarks
from netmark.training import fit
from netmark.training.tuning import recipe_for


def honest(thief: Thief, number: int) -> nn.Module:
    """One of a series of models trained on her true labels alone. It is shared, so copy it before changing it."""

    def train() -> nn.Module:
        model = reinitialised(bare(thief.model))
        return fit(model, thief.own, recipe_for(model, thief.data), title="Training a model of her own")

    return thief.once(("honest", number), train)


def head_of(model: nn.Module, thief: Thief) -> Weighted:
    if not (layers := layers_in_order(model, thief.own.inputs)):
        raise NotApplicable("The model has no convolution or linear layer to serve as its last.")
    return layers[-1]


def landmarks_of(model: nn.Module) -> Landmarks:
    if not isinstance(model, Landmarks):
        raise NotApplicable("This attack works on a backbone's embeddings, and this model gives classes.")
    return model


def pretrained(model: nn.Module, thief: Thief, steps: int) -> nn.Module:
    """Auxiliary data has no labels, so the model learns a task that needs none. Then it gets a fresh head."""
    head, samples = head_of(model, thief), thief.modality.pretext(asked(thief, 20_000), len(thief.classes))
    fit(model, samples, recipe_for(model, thief.data).but(flip=False).lasting(steps), None, "Pretraining")
    head.reset_parameters()
    return model


def transplanted(path: str, thief: Thief) -> nn.Module:
    """A classifier for her task, with every weight of the file's model that fits, except its last layer's."""
    donor = bare(load(path))
    spec = spec_of(donor)
    if spec is None or spec.shape != thief.own.shape:
        raise NetmarkError(f"{path} takes inputs of another shape. Give a model trained on inputs like these.")
    model = create(spec.arch, thief.data)
    own = model.state_dict()
    if own.keys() != donor.state_dict().keys():
        raise NetmarkError(f"{path} is not a plain {spec.arch}. Give a model that `netmark train` could have made.")
    model.load_state_dict(own | {name: old for name, old in donor.state_dict().items() if old.shape == own[name].shape})
    head_of(model, thief).reset_parameters()
    return model


_TITLE = "Training the thief's own model"
_TUNING_RATES = 4e-3, 1e-3, 2e-4, 4e-5
_USUAL_RATE = 2e-4


def alone(thief: Thief, backbone: dict[str, Tensor]) -> nn.Module:
    """The stolen model's architecture, trained on her labelled samples from any pretrained tensors in `backbone`.

    She makes up for having few samples with smaller batches, more epochs, and shifts where the recipe has none.
    """
    usual, count = recipe_for(thief.model, thief.data), len(thief.own)
    recipe = usual.but(
        batch=min(usual.batch, 64 if count < 2000 else 128),
        epochs=max(15, 3 * usual.epochs),
        shift=max(usual.shift, thief.modality.extent(thief.own.shape) // 14),
    )

    def fresh() -> nn.Module:
        model = reinitialised(bare(thief.model))
        if backbone:
            model.load_state_dict(backbone, strict=False)
            head_of(model, thief).reset_parameters()
        return model

    def promise(rate: float) -> float:
        learnt, spared = thief.split()
        try:
            return accuracy(fit(fresh(), learnt, recipe.but(rate=rate).lasting(60), title=_TITLE), spared)
        except Diverged:
            return 0.0

    if backbone:
        recipe = recipe.but(optimiser="adam", batch=32, epochs=10, rate=_USUAL_RATE)
        recipe = recipe.but(rate=max(_TUNING_RATES, key=promise)) if count >= 10 else recipe
    return fit(fresh(), thief.own, recipe, title=_TITLE)
