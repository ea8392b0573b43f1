"""Defects that other engines shipped, as edits to `engine/config/`. Each must fail its suite."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Defect:
    name: str
    suite: str  # the folder under tests/regression/ that must notice
    on_a_model: str  # a test there that loads a real model, and must be among those that fail
    path: str  # from the repository root
    correct: str  # occurs exactly once in that file
    planted: str


_PER_LAYER = "        return cls(layers, block_size, layer_groups)\n"

DEFECTS = (
    Defect(
        name="decode-node-forgets-drafts",
        suite="mtp_budget",
        on_a_model="test_engine_serve_as_a_decode_node",
        path="engine/config/budget.py",
        correct="            return self.max_decode_tokens\n",
        planted="            return self.max_num_seqs\n",
    ),
    Defect(
        name="gated-attention-lacks-kv-shard-helper",
        suite="tp_kv_shard",
        on_a_model="test_eight_ranks_load_four_kv_heads_as_0_0_1_1_2_2_3_3[gated",
        path="engine/config/shard.py",
        correct='            heads["gate"] = query_heads\n',
        planted=(
            '            heads["gate"] = query_heads\n'
            "            if attention.kv_heads < self.ranks:\n"
            '                heads["k"] = heads["v"] = self._get_kv_shard_id()\n'
        ),
    ),
    Defect(
        name="one-mla-shape-for-all-layers",
        suite="mla_shape",
        on_a_model="test_a_mixed_model_matches_numpy",
        path="engine/config/cache.py",
        correct="    if attention.window is None:\n",
        planted='    if getattr(attention, "layer_id", None) is None or attention.window is None:\n',
    ),
    Defect(
        name="largest-mla-shape-for-all-layers",
        suite="mla_shape",
        on_a_model="test_a_mixed_model_matches_numpy",
        path="engine/config/cache.py",
        correct=_PER_LAYER,
        planted="        layers = (max(layers, key=lambda row: row.width),) * len(layers)\n" + _PER_LAYER,
    ),
)
