// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Reads the image that package table writes, which describes the layout.
#pragma once

#include "packet.h"

#define ROOT_MASK ((1 << 28) - 1)
#define MAX_PROBES 1024
#define MAX_SEARCH_STEPS 24
#define MIN_GUIDED 16
#define MAX_DEVICE_ADDRESSES 32

// The verifier checks a global function by itself, not at each call. But a call
// costs as much as a whole look-up where returns are hardened against
// speculation, so a cached verdict makes none and an uncached one few.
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
	__u64 image; // the address of word 0
	__u64 header;
};

// word loads in place, because a look-up in an inner map of any size is a call.
// Offsets come from the image itself, and the kernel guards such a load.
static __always_inline __u64 word(__u64 image, __u32 offset)
{
	const volatile struct __kernel_timespec *at =
		bpf_rdonly_cast((void *)(image + 8 * (__u64)offset), bpf_core_type_id_kernel(struct __kernel_timespec));
	return at->tv_sec;
}

// open_view finds the image, which stays in memory while the program runs.
static __always_inline bool open_view(struct view *view)
{
	__u32 zero = 0;
	void *array = bpf_map_lookup_elem(&picket_image, &zero);

	if (!array)
		return false;
	// To the verifier, the difference of two pointers is a plain number.
	view->image = (char *)array - (char *)bpf_rdonly_cast(NULL, bpf_core_type_id_kernel(struct bpf_array));
	barrier_var(view->image);
	view->image += bpf_core_field_offset(struct bpf_array, value);
	view->header = word(view->image, 0);
	return true;
}

static __always_inline __u64 root(const struct view *view, __u32 field)
{
	return word(view->image, (view->header & ROOT_MASK) + field);
}

// probe reports whether the search for a key ends at a slot, and with what value.
static __always_inline bool probe(__u64 image, __u64 table, __u32 slot, __u64 high, __u64 low, __u32 *found)
{
	__u32 at = (__u32)table + (slot & table >> 32) * 3;
	__u64 value = word(image, at);

	*found = value;
	return !value || (word(image, at + 2) == low && word(image, at + 1) == high);
}

VERIFIED_ONCE __u32 find_further(__u64 image, __u64 table, __u32 slot, __u64 high, __u64 low)
{
	__u32 found;

	for (int step = 1; step < MAX_PROBES; step++)
		if (probe(image, table, slot + step, high, low, &found))
			return found;
	return 0;
}

// find returns a key's value in one of the root's hash tables, or 0.
static __always_inline __u32 find(const struct view *view, __u32 field, __u64 high, __u64 low)
{
	__u64 table = root(view, field);
	__u64 hash = (high * 0xc2b2ae3d27d4eb4fULL ^ low ^ (__u32)table) * 0x9e3779b97f4a7c15ULL;
	__u32 slot = (hash ^ hash >> 32) * 0xd6e8feb86659fd93ULL >> 32, found;

	return probe(view->image, table, slot, high, low, &found) ? found : find_further(view->image, table, slot, high, low);
}

// A sender is a local pod's interface.
struct sender {
	__u64 image;
	__u32 device;
	__u64 link; // the MAC, flags and the number of addresses
};

// find_sender returns false for an interface that is no pod's.
static __always_inline bool find_sender(const struct view *view, __u32 ifindex, struct sender *sender)
{
	sender->image = view->image;
	sender->device = find(view, ROOT_DEVICES, 0, ifindex);
	if (!sender->device)
		return false;
	sender->link = word(view->image, sender->device + DEVICE_LINK);
	return true;
}

static __always_inline bool owns_address(const struct sender *sender, struct address address)
{
	__u32 count = sender->link >> 56, at = sender->device + DEVICE_ADDRESSES;

#pragma nounroll
	for (__u32 i = 0; i < MAX_DEVICE_ADDRESSES && i < count; i++, at += 2)
		if (word(sender->image, at + 1) == address.low && word(sender->image, at) == address.high)
			return true;
	return false;
}

// step_at returns the value of the last step that starts at or below a key.
static __always_inline __u64 step_at(__u64 image, __u32 steps, __u64 key)
{
	__u32 left, at = steps + 1;
	__u64 header;

	if (!steps)
		return 0;
	left = header = word(image, steps);
	if (left >= MIN_GUIDED) {
		__u64 base = word(image, at + 2), bucket = (key - base) >> (header >> 32);

		if (key < base)
			return word(image, at + 1);
		bucket = word(image, at + 2 * left + (bucket < left / 2 ? bucket : left / 2 - 1));
		at += 2 * (__u32)bucket;
		left = bucket >> 32;
	}
#pragma nounroll
	for (int i = 0; i < MAX_SEARCH_STEPS && left > 1; i++) {
		__u32 half = left / 2;

		if (word(image, at + 2 * half) <= key)
			at += 2 * half;
		left -= half;
	}
	return word(image, at + 1);
}
