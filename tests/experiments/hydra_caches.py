"""Caches for Hydra and OmegaConf, whose parsing and copying take over half of the time of a tiny run.

They change no result, which test_hydra_caches.py checks. Tests that start a subprocess run without them.
"""

import copy
from functools import cache
from itertools import takewhile
from types import SimpleNamespace

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.importlib_resources_config_source import ImportlibResourcesConfigSource
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, ListConfig, ValueNode, grammar_parser

_parse_interpolation = cache(grammar_parser.parse)
_parse_override_rule = cache(OverridesParser.create().parse_rule)
_read_config_uncached = ImportlibResourcesConfigSource._read_config
_merge_defaults_uncached = ConfigLoaderImpl._compose_config_from_defaults_list
_packaged_configs = {}
_merged_configs = {}


def install_hydra_caches(monkeypatch):
    for module_name in ("omegaconf.base", "omegaconf._utils"):
        monkeypatch.setattr(f"{module_name}.parse", _parse_interpolation)
    monkeypatch.setattr(OverridesParser, "parse_rule", lambda _, *args: copy.deepcopy(_parse_override_rule(*args)))
    monkeypatch.setattr(ImportlibResourcesConfigSource, "_read_config", _read_packaged_config)
    monkeypatch.setattr(ConfigLoaderImpl, "_compose_config_from_defaults_list", _merge_defaults)
    for container_class in (DictConfig, ListConfig):
        monkeypatch.setattr(container_class, "__deepcopy__", lambda node, _: _copy_node(node, node._parent))


def _read_packaged_config(source, resource):
    key = source.provider, source.path, str(resource), resource.read_bytes()
    if key not in _packaged_configs:
        _packaged_configs[key] = _read_config_uncached(source, resource)
    return copy.deepcopy(_packaged_configs[key])


def _merge_defaults(loader, defaults, repo):
    """Return the config before its overrides. The configs that tests write are not cached."""
    sources = {repo.load_config(default.config_path).path for default in defaults}
    if not sources <= {"pkg://hydra.conf", "pkg://sb3_qext.conf", "structured://"}:
        return _merge_onto_hydra_defaults(loader, defaults, repo)
    key = tuple((default.config_path, default.package, default.primary) for default in defaults)
    if key not in _merged_configs:
        _merged_configs[key] = _merge_onto_hydra_defaults(loader, defaults, repo)
    return copy.deepcopy(_merged_configs[key])


def _merge_onto_hydra_defaults(loader, defaults, repo):
    """Most defaults lists start with the same ``hydra/`` entries, so their merged config has its own cache entry."""
    prefix = list(takewhile(lambda default: default.config_path.startswith("hydra/"), defaults))
    if len(prefix) in (0, len(defaults)):
        return _merge_defaults_uncached(loader, defaults, repo)

    def load_config(default, repo):
        if default is prefix[0]:
            return SimpleNamespace(config=_merge_defaults(loader, prefix, repo))
        return loader._load_single_config(default, repo)

    proxy_loader = SimpleNamespace(_load_single_config=load_config)
    return _merge_defaults_uncached(proxy_loader, [prefix[0], *defaults[len(prefix) :]], repo)


def _copy_node(node, parent):
    """Equivalent to OmegaConf's ``__deepcopy__``, which runs the validating constructor of every node."""
    if not isinstance(node, ValueNode) and type(node) not in (DictConfig, ListConfig):
        result = copy.deepcopy(node)
        vars(result)["_parent"] = parent
        return result
    result, metadata = object.__new__(type(node)), object.__new__(type(node._metadata))
    resolver_cache = node._metadata.resolver_cache
    vars(metadata).update(
        vars(node._metadata),
        flags=copy.copy(node._metadata.flags),
        resolver_cache=copy.deepcopy(resolver_cache) if resolver_cache else resolver_cache.copy(),
    )
    state = vars(result)
    state.update(vars(node), _metadata=metadata, _parent=parent, _flags_cache=None)
    match state.get("_content"):
        case dict(children):
            state["_content"] = {key: _copy_node(child, result) for key, child in children.items()}
        case list(children):
            state["_content"] = [_copy_node(child, result) for child in children]
    return result
