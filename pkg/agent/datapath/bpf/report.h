// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Counters and rate-limited flow events.
#pragma once

#include "judge.h"

enum counter {
	COUNTER_DENIED_INGRESS,
	COUNTER_DENIED_EGRESS,
	COUNTER_FORGED,
	COUNTER_WOULD_DENY,
	COUNTER_WOULD_ALLOW,
	COUNTER_EVENTS_LEFT_OUT,
	COUNTERS,
};

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, COUNTERS);
	__type(key, enum counter);
	__type(value, __u64);
} picket_counters SEC(".maps");

struct event {
	__u64 boot_time;
	struct connection connection;
	struct verdict verdict;
	__u32 generation;
	__u16 client_port;
	__u8 protocol;
	__u8 opening; // the connection's first packet
};

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 256 << 10);
	__type(value, struct event);
} picket_events SEC(".maps");

// Events are limited for each pair of addresses, so that one flood does not
// crowd out the rest, and in all. Both limits are for one CPU and one second.
#define PAIR_BUCKETS 255
#define EVENTS_PER_PAIR 50
#define EVENTS_IN_ALL 1000

struct allowance {
	__u32 second, used;
};

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, PAIR_BUCKETS + 1);
	__type(key, __u32);
	__type(value, struct allowance);
} picket_limits SEC(".maps");

// Allowed connections are reported until this time since boot, so that the
// cost ends by itself if the agent that asked is gone.
volatile __u64 report_allowed_until;

static __always_inline void count(enum counter counter)
{
	__u64 *value = bpf_map_lookup_elem(&picket_counters, &counter);
	if (value)
		*value += 1;
}

static __always_inline bool spend(__u32 bucket, __u32 second, __u32 limit)
{
	struct allowance *allowance = bpf_map_lookup_elem(&picket_limits, &bucket);

	if (!allowance)
		return false;
	if (allowance->second != second)
		*allowance = (struct allowance){second, 0};
	if (allowance->used >= limit)
		return false;
	allowance->used++;
	return true;
}

static __always_inline void report(const struct view *view, struct event *event)
{
	__u64 pair = (event->connection.client.low * 31 + event->connection.server.low) * 0x9e3779b97f4a7c15ULL;
	__u32 second;

	event->boot_time = bpf_ktime_get_boot_ns();
	event->generation = root(view, ROOT_GENERATION);
	second = event->boot_time / 1000000000;
	if (!spend((pair >> 32) % PAIR_BUCKETS, second, EVENTS_PER_PAIR) || !spend(PAIR_BUCKETS, second, EVENTS_IN_ALL) ||
	    bpf_ringbuf_output(&picket_events, event, sizeof(*event), 0))
		count(COUNTER_EVENTS_LEFT_OUT);
}
