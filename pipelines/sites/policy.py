"""Decides whether a site takes part in a run, from the run's options and its operator's policy."""

from typing import Any

from keras_models.base.errors import InputError
from pipelines.options.sites import SitePolicy
from pipelines.training.config import parse_training_options
from tff_algos.runtime.backends.sites.worker import Refusal


def require_allowed(options: dict[str, Any], policy: SitePolicy) -> None:
    if policy.methods and options["method"] not in policy.methods:
        raise Refusal(f"its operator allows only {', '.join(policy.methods)}")
    try:
        method, train, _, _ = parse_training_options(options)
    except InputError as error:  # it quotes only what the coordinator sent
        raise Refusal(f"its fedweave does not know these options. {error}".rstrip(".")) from None
    if method.pools_rows:
        raise Refusal("its rows never leave it")
    if not train.requested_features().keys() <= method.features:
        raise Refusal(f"{train.method} can't honour the run's options")
    if policy.max_epsilon and not 0 < (train.epsilon or 0) <= policy.max_epsilon:
        raise Refusal(
            f"its operator demands privacy, with --epsilon {policy.max_epsilon:g} or less"
        )
    if policy.require_secure_sum and not train.secure_sum:
        raise Refusal("its operator demands --secure_sum")
