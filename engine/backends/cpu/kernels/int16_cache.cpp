// The entry points that size a cache in the layout of int16_cache.h, and that convert its rows from and to float16.
#include "int16_cache.h"

namespace {

// Calls visit(group, index in the group, key, value) for each KV head of each row.
template <class Element, class Visit>
void for_each_head(const Attention& op, const int32_t* pages, int num_tokens, Element* rows, const Visit& visit) {
  for (int token = 0; token < num_tokens; ++token) {
    const size_t slot = slot_of(op, pages, token);
    for (int kv_head = 0; kv_head < op.kv_heads; ++kv_head, rows += 2 * op.head_dim) {
      visit(SlotGroup::of(op, kv_head, slot), int(slot % kGroupSlots), rows, rows + op.head_dim);
    }
  }
}

}  // namespace

int64_t engine_int16_cache_bytes(const Attention* op, int64_t num_pages) {
  if (!kFastInt16Dot || op->head_dim % kGroupSlots) return 0;
  const int64_t num_groups = (num_pages * op->block_size + kGroupSlots - 1) / kGroupSlots;
  return num_groups * op->kv_heads * SlotGroup::bytes(op->head_dim);
}

void engine_read_int16_cache(const Attention* op, const int32_t* pages, int32_t num_tokens, void* rows) {
  for_each_head(*op, pages, num_tokens, static_cast<Float16*>(rows),
                [&](SlotGroup group, int index, Float16* key, Float16* value) {
                  group.decode(index, key, value, op->head_dim);
                });
}

void engine_write_int16_cache(const Attention* op, const int32_t* pages, int32_t num_tokens, const void* rows) {
  for_each_head(*op, pages, num_tokens, static_cast<const Float16*>(rows),
                [&](SlotGroup group, int index, const Float16* key, const Float16* value) {
                  group.encode(index, key, value, op->head_dim);
                });
}
