import dataclasses

from keras_models.options import InputError, Options, option


@dataclasses.dataclass(frozen=True, kw_only=True)
class DdomeOptions(Options):
    experts: int | None = option(None, "M. By default one for each anchor, or else 5.", least=1)
    top_k: int | None = option(
        None, "K. By default 2, or 1 if M < 3 or if each anchor holds every label.", least=1
    )
    gate_learning_rate: float = option(0.05, "Rate of the gate's SGD.", least=0)
    mix: bool | None = option(
        None, "Predict with all K experts, not each row's best. By default, only with adapt."
    )
    anchor_share: float = option(0.5, "The anchors' share of a cohort.", least=0, below=1)
    anchor_rounds: int = option(10, "First rounds in which only anchors train.", least=0)

    def settled(self, *, adapt: bool, experts: int = 5, top_k: int = 2) -> "DdomeOptions":
        """With every default filled in."""
        experts = self.experts or experts
        top_k = self.top_k or (top_k if experts > top_k else 1)
        if top_k > experts:
            raise InputError(
                f"top_k (K = {top_k}) can't be above experts (M = {experts}). "
                "Lower top_k or raise experts."
            )
        mix = adapt if self.mix is None else self.mix
        return dataclasses.replace(self, experts=experts, top_k=top_k, mix=mix)
