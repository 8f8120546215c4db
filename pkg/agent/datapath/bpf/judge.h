// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The verdict on a connection, from the tables alone.
#pragma once

#include "table.h"

enum direction { INGRESS, EGRESS };
enum { ACTION_NONE, ACTION_ACCEPT, ACTION_DENY, ACTION_PASS };

// No rule can be checked against a packet whose transport cannot be found.
#define SERVICE_UNREADABLE (4 << 16)

#define MAX_ATTEMPTS 4

struct connection {
	struct address client, server;
	// The interfaces that this packet shows the two ends to be behind, or 0.
	__u32 client_device, server_device;
	__u32 service; // protocol and server port, as table.Service numbers them
	__u32 flooded; // the frame is a broadcast or a multicast
};

// Each field holds the match that decided a direction, or 0 where no rule did.
struct verdict {
	__u32 enforced[2];
	__u32 audited[2]; // as if audit policies were enforced
};

// One end of a connection.
struct end {
	struct address address;
	__u32 identity;
	__u32 row, named_blocks; // the end as a peer
	__u64 profiles; // the end as a subject
};

static __always_inline __u32 service(__u8 protocol, __be16 port)
{
	__u32 kind = protocol == PROTO_TCP ? 1 : protocol == PROTO_UDP ? 2 : protocol == PROTO_SCTP ? 3 : 0;
	return kind ? kind << 16 | bpf_ntohs(port) : 0;
}

static __always_inline bool denies(__u32 match)
{
	return (match & 3) == ACTION_DENY;
}

// identify trusts the interface over the address: that covers broadcast and
// multicast, and frames sent to one pod's MAC with another's address. What a
// forwarding pod carries for others is theirs, so there the address decides.
static __always_inline void identify(const struct view *view, const struct address *address, __u32 ifindex, __u32 flooded,
				     struct end *end)
{
	__u32 device = ifindex ? find(view, ROOT_DEVICES, 0, ifindex) : 0, identity, pod;
	__u64 rows;

	if (device && (flooded || !(word(view->image, device + DEVICE_LINK) & DEVICE_FORWARDS)))
		identity = word(view->image, device + DEVICE_IDENTITY);
	else
		identity = find(view, ROOT_ADDRESSES, address->high, address->low);
	*end = (struct end){*address, identity};
	pod = identity ? find(view, ROOT_IDENTITIES, 0, identity) : 0;
	if (!pod)
		return;
	rows = word(view->image, pod + POD_ROWS);
	end->row = rows;
	end->named_blocks = rows >> 32;
	end->profiles = word(view->image, pod + POD_PROFILES);
}

static __always_inline __u32 block_row(__u64 image, __u32 blocks, const struct address *address)
{
	return step_at(image, step_at(image, blocks, address->high), address->low);
}

// Less one, "no match" is the highest number.
static __always_inline __u32 first_match(__u32 a, __u32 b)
{
	return a - 1 < b - 1 ? a : b;
}

// search_row adds a row's first Admin match and first lower match to those so far.
static __always_inline __u64 search_row(__u64 image, __u64 so_far, __u32 row, __u32 profile, __u32 service)
{
	__u64 matches = step_at(image, step_at(image, row, profile), service);

	return (__u64)first_match(so_far >> 32, matches >> 32) << 32 | first_match(so_far, matches);
}

// decide returns the match that decides one direction under one profile. A peer
// has four rows: as any address, as a pod, in blocks, and as a pod in blocks
// whose rules name ports.
VERIFIED_ONCE __u32 decide(__u64 image, __u64 root_rows, __u32 profile, const struct end *peer, __u32 service)
{
	__u64 matches;
	__u32 admin;

	if (!peer)
		return 0;
	if (service == SERVICE_UNREADABLE)
		return ACTION_DENY;
	matches = search_row(image, 0, root_rows, profile, service);
	matches = search_row(image, matches, peer->row, profile, service);
	matches = search_row(image, matches, block_row(image, root_rows >> 32, &peer->address), profile, service);
	matches = search_row(image, matches, block_row(image, peer->named_blocks, &peer->address), profile, service);
	admin = matches >> 32;
	return admin && (admin & 3) != ACTION_PASS ? admin : matches;
}

static __always_inline void decide_direction(const struct view *view, enum direction direction, const struct end *subject,
					     const struct end *peer, __u32 service, struct verdict *verdict)
{
	__u32 profiles = subject->profiles >> 32 * direction, enforced = profiles & 0xffff, audited = profiles >> 16;
	__u64 rows = root(view, ROOT_ROWS);

	verdict->enforced[direction] = enforced ? decide(view->image, rows, enforced, peer, service) : 0;
	verdict->audited[direction] = audited ? decide(view->image, rows, audited, peer, service) : verdict->enforced[direction];
}

// judge_once returns false for traffic that no rule can govern: a pod's with
// itself, and that which involves no pod.
VERIFIED_ONCE int judge_once(__u64 image, __u64 header, const struct connection *connection, struct verdict *verdict)
{
	struct view view = {image, header};
	struct end client, server;

	if (!connection || !verdict)
		return false;
	*verdict = (struct verdict){};
	identify(&view, &connection->client, connection->client_device, connection->flooded, &client);
	identify(&view, &connection->server, connection->server_device, connection->flooded, &server);
	if (client.identity == server.identity)
		return false;
	decide_direction(&view, EGRESS, &client, &server, connection->service, verdict);
	decide_direction(&view, INGRESS, &server, &client, connection->service, verdict);
	return true;
}

// judge starts over if the rules were switched under it, since it may then have
// read an address whose identity only the new rules know.
static __always_inline bool judge(struct view *view, const struct connection *connection, struct verdict *verdict)
{
	for (int attempt = 0; attempt < MAX_ATTEMPTS; attempt++) {
		bool governed = judge_once(view->image, view->header, connection, verdict);
		__u64 now = word(view->image, 0);

		if (!((now ^ view->header) & ROOT_MASK))
			return governed;
		view->header = now;
	}
	*verdict = (struct verdict){{ACTION_DENY, ACTION_DENY}, {ACTION_DENY, ACTION_DENY}};
	return true;
}
