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
VERIFIED_ONCE int identify(__u64 header, const struct address *address, __u32 ifindex, __u32 flooded, struct end *end)
{
	struct view view = {current_image(), header};
	__u32 device, identity, pod;
	__u64 rows;

	if (!view.image || !address || !end)
		return 0;
	device = ifindex ? find(&view, ROOT_DEVICES, 0, ifindex) : 0;
	if (device && (flooded || !(word(view.image, device + DEVICE_LINK) & DEVICE_FORWARDS)))
		identity = word(view.image, device + DEVICE_IDENTITY);
	else
		identity = find(&view, ROOT_ADDRESSES, address->high, address->low);
	*end = (struct end){*address, identity};
	pod = identity ? find(&view, ROOT_IDENTITIES, 0, identity) : 0;
	if (!pod)
		return 0;
	rows = word(view.image, pod + POD_ROWS);
	end->row = rows;
	end->named_blocks = rows >> 32;
	end->profiles = word(view.image, pod + POD_PROFILES);
	return 0;
}

static __always_inline __u32 block_row(__u32 blocks, const struct address *address)
{
	return blocks ? step_at(step_at(blocks, address->high), address->low) : 0;
}

// Less one, "no match" is the highest number.
static __always_inline __u32 first_match(__u32 a, __u32 b)
{
	return a - 1 < b - 1 ? a : b;
}

// search_row adds a row's first Admin match and first lower match to those so far.
VERIFIED_ONCE __u64 search_row(__u64 so_far, __u32 row, __u32 profile, __u32 service)
{
	__u64 matches;

	if (!row)
		return so_far;
	matches = step_at(step_at(row, profile), service);
	return (__u64)first_match(so_far >> 32, matches >> 32) << 32 | first_match(so_far, matches);
}

// decide returns the match that decides one direction under one profile. A peer
// has four rows: as any address, as a pod, in blocks, and as a pod in blocks
// whose rules name ports.
VERIFIED_ONCE __u32 decide(__u64 root_rows, __u32 profile, const struct end *peer, __u32 service)
{
	__u64 matches;
	__u32 admin;

	if (!profile || !peer)
		return 0;
	if (service == SERVICE_UNREADABLE)
		return ACTION_DENY;
	matches = search_row(0, root_rows, profile, service);
	matches = search_row(matches, peer->row, profile, service);
	matches = search_row(matches, block_row(root_rows >> 32, &peer->address), profile, service);
	matches = search_row(matches, block_row(peer->named_blocks, &peer->address), profile, service);
	admin = matches >> 32;
	return admin && (admin & 3) != ACTION_PASS ? admin : matches;
}

static __always_inline void decide_direction(__u64 root_rows, enum direction direction, const struct end *subject,
					     const struct end *peer, __u32 service, struct verdict *verdict)
{
	__u32 profiles = subject->profiles >> 32 * direction;

	verdict->enforced[direction] = decide(root_rows, profiles & 0xffff, peer, service);
	verdict->audited[direction] =
		profiles >> 16 ? decide(root_rows, profiles >> 16, peer, service) : verdict->enforced[direction];
}

// judge_once returns false for traffic that no rule can govern: a pod's with
// itself, and that which involves no pod.
VERIFIED_ONCE int judge_once(__u64 header, __u64 root_rows, const struct connection *connection, struct verdict *verdict)
{
	struct end client = {}, server = {};

	if (!connection || !verdict)
		return false;
	*verdict = (struct verdict){};
	identify(header, &connection->client, connection->client_device, connection->flooded, &client);
	identify(header, &connection->server, connection->server_device, connection->flooded, &server);
	if (client.identity == server.identity)
		return false;
	decide_direction(root_rows, EGRESS, &client, &server, connection->service, verdict);
	decide_direction(root_rows, INGRESS, &server, &client, connection->service, verdict);
	return true;
}

// judge starts over if the rules were switched under it, since it may then have
// read an address whose identity only the new rules know, or parts of two images.
static __always_inline bool judge(struct view *view, const struct connection *connection, struct verdict *verdict)
{
	for (int attempt = 0; attempt < MAX_ATTEMPTS; attempt++) {
		bool governed = judge_once(view->header, root(view, ROOT_ROWS), connection, verdict);
		struct view now;

		if (!open_view(&now))
			break;
		if (now.image == view->image && !((now.header ^ view->header) & ROOT_MASK))
			return governed;
		*view = now;
	}
	*verdict = (struct verdict){{ACTION_DENY, ACTION_DENY}, {ACTION_DENY, ACTION_DENY}};
	return true;
}
