// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Reads the image that package table writes, which describes the layout.
#pragma once

#include "packet.h"

#define ROOT_MASK ((1 << 28) - 1)
#define MAX_PROBES 1024
#define MAX_SEARCH_STEPS 24
#define MAX_DEVICE_ADDRESSES 32

// The verifier checks a global function by itself, not at each call. It cannot
// be handed a map, so it looks the image up again, and judge makes sure that
// they all saw the same one.
#define VERIFIED_ONCE __noinline

enum { ROOT_ADDRESSES, ROOT_DEVICES, ROOT_IDENTITIES, ROOT_ROWS, ROOT_GENERATION };
enum { DEVICE_IDENTITY, DEVICE_LINK, DEVICE_ADDRESSES };
enum { POD_ROWS, POD_PROFILES };

#define DEVICE_BRIDGED (1ULL << 48)
#define DEVICE_FORWARDS (1ULL << 49)

struct image {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__uint(map_flags, BPF_F_MMAPABLE | BPF_F_INNER_MAP);
	__uint(key_size, 4);
	__uint(value_size, 8);
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	__uint(max_entries, 1);
	__type(key, __u32);
	__array(values, struct image);
} picket_image SEC(".maps");

// A view is one packet's hold on the tables. The header, which is read once,
// pins the epoch and the rules together.
struct view {
	void *image;
	__u64 header;
};

static __always_inline __u64 word(void *image, __u32 offset)
{
	volatile __u64 *value = bpf_map_lookup_elem(image, &offset);
	return value ? *value : 0;
}

static __always_inline void *current_image(void)
{
	__u32 zero = 0;
	return bpf_map_lookup_elem(&picket_image, &zero);
}

static __always_inline bool open_view(struct view *view)
{
	view->image = current_image();
	if (!view->image)
		return false;
	view->header = word(view->image, 0);
	return true;
}

static __always_inline __u64 root(const struct view *view, __u32 field)
{
	return word(view->image, (view->header & ROOT_MASK) + field);
}

struct probe {
	void *image;
	struct address key;
	__u32 slots, mask, slot, found;
};

static long probe_step(__u32 step, struct probe *probe)
{
	__u32 at = probe->slots + ((probe->slot + step) & probe->mask) * 3;
	__u64 value = word(probe->image, at);

	if (!value)
		return 1;
	if (word(probe->image, at + 2) != probe->key.low || word(probe->image, at + 1) != probe->key.high)
		return 0;
	probe->found = value;
	return 1;
}

// find returns a key's value in one of the root's hash tables, or 0.
static __noinline __u32 find(const struct view *view, __u32 field, __u64 high, __u64 low)
{
	__u64 table = root(view, field);
	__u64 hash = (high * 0xc2b2ae3d27d4eb4fULL ^ low ^ (__u32)table) * 0x9e3779b97f4a7c15ULL;
	struct probe probe = {view->image, {high, low}, table, table >> 32};

	probe.slot = (hash ^ hash >> 32) * 0xd6e8feb86659fd93ULL >> 32;
	bpf_loop(MAX_PROBES, probe_step, &probe, 0);
	return probe.found;
}

// step_at returns the value of the last step that starts at or below a key.
VERIFIED_ONCE __u64 step_at(__u32 steps, __u64 key)
{
	void *image = current_image();
	__u32 count, left, at = steps + 1;

	if (!steps || !image)
		return 0;
	count = left = word(image, steps);
	for (int i = 0; i < MAX_SEARCH_STEPS && left > 1; i++) {
		__u32 half = left / 2, middle = at + half;
		__u64 *start = bpf_map_lookup_elem(image, &middle);

		if (!start)
			return 0;
		if (*start <= key)
			at += half;
		left -= half;
	}
	return word(image, at + count);
}
