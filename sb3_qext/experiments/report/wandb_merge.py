"""Updates the generated blocks of a W&B Report, and preserves what users added.

Blocks are handled as JSON. A round trip through the classes of wandb-workspaces would drop what they do not model,
such as bold text and newer panel types.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

# W&B's JSON, whose schema is not published.
type Block = dict[str, Any]

PANEL_ID_FIELD = "__id__"
_RUN_SET_ID_FIELD = "id"
# Prefixes the ids of generated run sets and panels. W&B's own ids are random.
_ID_PREFIX = "sb3qext"
_DIGEST_LENGTH = 10


def mark_as_generated(key: str, block: Block) -> None:
    """Give the run sets and panels of ``block`` ids that derive from ``key``."""
    for field_index, (id_field, items) in enumerate(get_grid_items(block).items()):
        for item_index, item in enumerate(items):
            item[id_field] = f"{_ID_PREFIX}{_compute_digest(key)}{field_index}{item_index}"


def get_grid_items(block: Block) -> dict[str, list[Block]]:
    """Return the run sets and the panels of a panel grid, by the name of their id field."""
    if block.get("type") != "panel-grid":
        return {}
    metadata = block.get("metadata", {})
    panels = metadata.get("panelBankSectionConfig", {}).get("panels", [])
    return {_RUN_SET_ID_FIELD: metadata.get("runSets", []), PANEL_ID_FIELD: panels}


def compute_fingerprint(block: Block) -> str:
    """Return an identifier that ignores the fields that W&B's editor adds, and changes if a user edits the text."""
    for id_field, items in get_grid_items(block).items():
        for item in items:
            if _is_generated(item, id_field):
                return item[id_field][: len(_ID_PREFIX) + _DIGEST_LENGTH]
    text = "".join(child.get("text", "") for child in block.get("children", []))
    return _compute_digest(f"{block.get('type')} {block.get('content', '')} {text}")


def merge_blocks(
    existing_blocks: list[Block], fingerprints: Mapping[str, str], new_blocks: Mapping[str, Block]
) -> list[Block]:
    """Replace the generated blocks at their current positions, and keep all others.

    :param fingerprints: Those of the previously published blocks, by key.
    """
    unmatched = dict(fingerprints)
    # For each replaced block: the list that contains it, and the block.
    locations: dict[str, tuple[list[Block], Block]] = {}

    def replace_blocks(blocks: list[Block]) -> list[Block]:
        merged: list[Block] = []
        for block in blocks:
            fingerprint = compute_fingerprint(block)
            key = next((key for key, published in unmatched.items() if published == fingerprint), None)
            if key is not None:
                del unmatched[key]
            # A collapsed heading contains the blocks under it.
            if block.get("collapsedChildren"):
                block = block | {"collapsedChildren": replace_blocks(block["collapsedChildren"])}
            if key is None:
                merged.append(block)
            elif key in new_blocks:
                merged.append(_update_block(block, new_blocks[key]))
                locations[key] = merged, merged[-1]
            elif any((user_items := _get_user_items(block)).values()):
                items = get_grid_items(block) | {PANEL_ID_FIELD: user_items[PANEL_ID_FIELD]}
                merged.append(_replace_grid_items(block, items))
            elif children := block.get("collapsedChildren"):
                merged += children
                locations.update(
                    {key: (merged, child) for key, (parent, child) in locations.items() if parent is children}
                )
        return merged

    result = replace_blocks(existing_blocks)
    # A new block goes before the next generated one, so that a user's comment stays under the block it follows.
    siblings, index = result, len(result)
    for key in reversed(list(new_blocks)):
        if key in locations:
            siblings, anchor = locations[key]
            index = next(index for index, block in enumerate(siblings) if block is anchor)
        else:
            siblings.insert(index, new_blocks[key])
    return result


def _update_block(old_block: Block, new_block: Block) -> Block:
    if not (new_items := get_grid_items(new_block)):
        return old_block if compute_fingerprint(old_block) == compute_fingerprint(new_block) else new_block
    user_items = _get_user_items(old_block)
    return _replace_grid_items(old_block, {field: [*items, *user_items[field]] for field, items in new_items.items()})


def _get_user_items(block: Block) -> dict[str, list[Block]]:
    return {
        id_field: [item for item in items if not _is_generated(item, id_field)]
        for id_field, items in get_grid_items(block).items()
    }


def _replace_grid_items(grid: Block, items: Mapping[str, list[Block]]) -> Block:
    section = grid["metadata"].get("panelBankSectionConfig", {}) | {"panels": items[PANEL_ID_FIELD]}
    return grid | {
        "metadata": grid["metadata"] | {"runSets": items[_RUN_SET_ID_FIELD], "panelBankSectionConfig": section}
    }


def _is_generated(item: Block, id_field: str) -> bool:
    return str(item.get(id_field)).startswith(_ID_PREFIX)


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", errors="replace")).hexdigest()[:_DIGEST_LENGTH]
