"""What a site refuses from a run's options alone, and what it may tell outside its gate."""

from typing import Any

from keras_models.architectures.names import Name
from keras_models.base import trust
from keras_models.base.errors import InputError
from pipelines.options.commands import SitePolicy
from pipelines.options.registry import import_string
from pipelines.training.config import ParsedOptions, parse_training_options
from tff_algos.runtime.backends.sites.gate import Refusal

_SIZES = ("size", "shape", "season", "parties")  # of the file, its arrays and each party's shares


def require_allowed(options: dict[str, Any], policy: SitePolicy, sites: int) -> None:
    """Raises `Refusal` unless the site takes part in a run with these options, at `sites` sites."""
    if policy.methods and options["method"] not in policy.methods:
        raise Refusal(f"its operator allows only {', '.join(policy.methods)}")
    parsed = _parsed(options)
    method, train = parsed.method_class, parsed.train
    if method.pools_rows:
        raise Refusal("its rows never leave it")
    if not train.requested_features().keys() <= method.features:
        raise Refusal(f"{train.method} can't honour the run's options")
    if train.stragglers:
        raise Refusal("under --stragglers it can't tell how many people are behind an update")
    for name in filter(None, (train.model, train.encoder)):  # others are checked as they are built
        if (model := Name.parse(name)).is_own:
            trust.require_trusted(model.base)
    if train.loss and ":" in train.loss:
        trust.require_trusted(train.loss)
    if policy.require_secure_sum and (reason := _why_a_term_shows(parsed, sites)):
        raise Refusal(f"its operator allows only sums with other sites, and {reason}")


def demands(policy: SitePolicy) -> dict[str, Any]:
    """Returns what the coordinator must know of the policy to plan a run."""
    return {
        "hides_terms": policy.require_secure_sum,
        "max_delta": policy.max_delta if policy.max_epsilon else None,
    }


def only_names(answer: Any, is_size: bool = False) -> Any:
    """Returns `answer`, or raises if it holds a number other than the sizes that a site tells."""
    if isinstance(answer, dict):
        for key, value in answer.items():
            only_names(value, is_size or key in _SIZES)
    elif isinstance(answer, list):
        for value in answer:
            only_names(value, is_size)
    elif not (isinstance(answer, str | bool | None) or (is_size and isinstance(answer, int))):
        raise TypeError(f"A {type(answer).__name__} may leave a site only through its gate.")
    return answer


def _parsed(options: dict[str, Any]) -> ParsedOptions:
    try:
        import_string(options["method"])
    except InputError:
        raise Refusal(
            f"it has no method {options['method']!r}. Install that method's package there, and "
            "restart the site"
        ) from None
    try:
        return parse_training_options(options)
    except InputError as error:  # it quotes only what the coordinator sent
        raise Refusal(f"its fedweave does not know these options. {error}".rstrip(".")) from None


def _why_a_term_shows(parsed: ParsedOptions, sites: int) -> str | None:
    """Says which option needs one site's own term. The gate withholds such terms in any case."""
    train = parsed.train
    reasons = {
        "no other site takes part": sites < 2,
        f"{train.method} distils from each site's own model": parsed.method_class.takes_public_data,
        f"--aggregation {train.aggregation} must see each update": train.aggregation != "mean",
        "--compress_bits must see each update": train.compress_bits,
        "--log_clients shows each site's loss": train.log_clients,
        "--clients_per_round 1 leaves it alone in a round": train.clients_per_round < 2,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)
