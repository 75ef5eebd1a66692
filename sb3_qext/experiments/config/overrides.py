"""Quotes and parses ``KEY=VALUE`` overrides. No error message includes a value, which may be a secret."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, cast

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sb3_qext.experiments.errors import UsageError

_FUNCTION_OR_CONTAINER = re.compile(r"[\[{]|\w+\(")
# Quoted strings and interpolations are matched first, so that their delimiters do not split them.
_QUOTED_OR_INTERPOLATION = r"""\s*(?:'(?:\\.|[^'])*'|"(?:\\.|[^"])*")\s*|\$\{[^}]*\}"""
_SWEEP_ELEMENT = re.compile(rf"(?:{_QUOTED_OR_INTERPOLATION}|[^,])+")
_NESTED_ELEMENT = re.compile(rf"(?:(?<=[{{,])\s*\w+:)|(?:{_QUOTED_OR_INTERPOLATION}|[^\[\]{{}}(),])+")
_INTERPOLATION_START = re.compile(r"(\\*)\$\{")
_MISSING_VALUE = re.compile(r"\\*\?\?\?")


def get_override_key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def quote_override(override: str) -> str:
    """Quote the text in ``override`` that Hydra's grammar rejects unquoted, such as ``é``, ``&`` or ``~``."""
    key, _, value = override.partition("=")
    parsed = _try_parse(override)
    if get_override_key(override) == "output_dir" and value and value[0] not in "'\"":
        # Hydra would read 1.10 as a number, and the two backslashes of a UNC path as one.
        is_misread = parsed is None or not (parsed.is_sweep_override() or isinstance(parsed.value(), str))
        quoted = f"{key}={_quote_text(value)}" if is_misread or value.startswith("\\\\") else override
    elif parsed is not None:
        return override
    else:
        element = _NESTED_ELEMENT if _FUNCTION_OR_CONTAINER.match(value) else _SWEEP_ELEMENT
        quoted = f"{key}={element.sub(_quote_element, value)}"
    if "=" not in override or _try_parse(f"{key}=") is None:
        raise UsageError("Expected each override as KEY=VALUE, with a dotted KEY such as recipe.gamma.")
    if _try_parse(quoted) is None:
        raise UsageError(f"""Cannot parse the value of {key}. If it is text, quote it twice: "{key}='VALUE'".""")
    return quoted


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    """Return each override's value by key, as ``train`` would parse it. Interpolations are left unresolved."""
    parsed = OverridesParser.create().parse_overrides([quote_override(override) for override in overrides])
    return {override.key_or_group: override.value() for override in parsed}


def resolve_overrides(overrides: Sequence[str], config: Mapping[str, object]) -> dict[str, Any]:
    """Return each override's value by key, with its interpolations resolved against a run's saved ``config``."""
    resolved = {}
    for key, value in parse_overrides(overrides).items():
        try:
            context = OmegaConf.create(escape_interpolations(config) | {"override": value})
            resolved[key] = cast(dict[str, object], OmegaConf.to_container(context, resolve=True))["override"]
        except OmegaConfBaseException as error:
            raise UsageError(f"Expected a single, resolvable value for {key}, got {type(error).__name__}.") from None
    return resolved


def escape_interpolations(value: Any) -> Any:
    """Copy an already resolved ``value`` so that OmegaConf reads ``${`` and ``???`` in its strings as literal text."""
    if isinstance(value, Mapping):
        return {key: escape_interpolations(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(escape_interpolations, value))
    if not isinstance(value, str):
        return value
    return f"\\{value}" if _MISSING_VALUE.fullmatch(value) else _INTERPOLATION_START.sub(r"\1\1\\${", value)


def _try_parse(override: str) -> Override | None:
    try:
        return OverridesParser.create().parse_override(override)
    except HydraException:
        return None


def _quote_element(match: re.Match[str]) -> str:
    text = match[0].strip()
    return match[0] if text.startswith(("'", '"')) or _try_parse(f"key={text}") else _quote_text(text)


def _quote_text(text: str) -> str:
    # Only some shells expand a tilde after "=".
    expanded = os.path.expanduser(text) if text.startswith(("~/", "~\\")) else text  # noqa: PTH111
    return QuotedString(expanded, Quote.single).with_quotes()
