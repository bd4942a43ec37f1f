"""Explains the answers to a request, in steps between which other requests get their turn."""

import json
from typing import Any

from keras_models.base.errors import InputError
from tfx_artifacts.export.explanation import Explainer, Explanation, Predict, for_client
from tfx_artifacts.server.service import Service
from tfx_artifacts.server.signature import DEFAULT_SIGNATURE, Arrays, RequestError, Signature
from tfx_artifacts.server.versions import LoadedModel

_SIGNATURES = (DEFAULT_SIGNATURE, "zero_shot", "with_experts")


def check_rows(service: Service, rows: int) -> None:
    if rows > service.options.max_explain_rows:
        raise RequestError(
            f"The request has more than {service.options.max_explain_rows:,} rows to explain. "
            "Send fewer, or serve with a higher --max_explain_rows.",
            413,
        )


async def explain(
    service: Service, model: LoadedModel, signature: Signature, inputs: Arrays, name: Any
) -> tuple[Arrays, list[dict[str, Any]]]:
    """Returns the signature's outputs, and each row's explanation as JSON.

    `name` is the request's `explain_for`, or None.
    """
    lane = service.long_lane
    try:
        explainer = await lane.run(Explainer, model.manifest, _as_text(name))
        if signature.name not in _SIGNATURES:
            raise RequestError(
                f"The answers of {signature.name} can't be explained. Set signature_name to "
                f"{', '.join(n for n in _SIGNATURES if n in model.manifest['signatures'])}."
            )
        outputs = await service.predict(signature, inputs)
        inputs = signature.complete(inputs)
        predict = await lane.run(_with_fixed_route, model, signature, inputs)
        steps, parts = explainer.explain(predict, inputs, outputs), []
        while part := await lane.run(next, steps, None):
            parts.append(part)
    except InputError as error:
        raise RequestError(str(error)) from None
    heading, numbers = explainer.explained(outputs)
    columns = (array.tolist() for array in (numbers, *Explanation.joined(parts)))
    return outputs, [
        {
            "explained": heading,
            "value": value,
            "baseline": baseline,
            "contributions": dict(zip(explainer.reference, contributions, strict=True)),
        }
        for value, baseline, contributions in zip(*columns, strict=True)
    ]


def _as_text(name: Any) -> str | None:
    """A class that is a code, such as 4, may be sent as a number."""
    return name if name is None or isinstance(name, str) else json.dumps(name)


def _with_fixed_route(model: LoadedModel, signature: Signature, inputs: Arrays) -> Predict:
    """Returns a function that answers any rows as the signature answers this request's."""
    if signature.name == "zero_shot":
        is_routed = "route" in model.manifest["signatures"]
        return for_client(lambda name, rows: model.signature(name).run(rows), inputs, is_routed)
    route = {name: cells[:1] for name, cells in inputs.items() if name not in signature.features}
    return lambda rows: signature.run({**rows, **route})
