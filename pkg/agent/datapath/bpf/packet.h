// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Addresses and IP headers.
#pragma once

#include "kernel.h"

#define PROTO_HOP_BY_HOP 0
#define PROTO_TCP 6
#define PROTO_UDP 17
#define PROTO_ROUTING 43
#define PROTO_FRAGMENT 44
#define PROTO_ESP 50
#define PROTO_AUTH 51
#define PROTO_ICMPV6 58
#define PROTO_DEST_OPTIONS 60
#define PROTO_SCTP 132

#define PORT_ESP_IN_UDP 4500

#define ICMPV6_MLD_QUERY 130
#define ICMPV6_MLD_DONE 132
#define ICMPV6_ROUTER_SOLICIT 133
#define ICMPV6_ROUTER_ADVERT 134
#define ICMPV6_NEIGHBOUR_SOLICIT 135
#define ICMPV6_NEIGHBOUR_ADVERT 136
#define ICMPV6_REDIRECT 137
#define ICMPV6_MLD2_REPORT 143

// Twice as many as a packet that uses every kind of extension header has.
#define MAX_EXTENSION_HEADERS 12

// An address as a 128-bit number, with IPv4 at ::ffff:0:0/96.
struct address {
	__u64 high, low;
};

struct ipv4_header {
	__u8 version_length, tos;
	__be16 length, id, fragment;
	__u8 ttl, protocol;
	__be16 checksum;
	__be32 source, destination;
};

struct ipv6_header {
	__be32 flow;
	__be16 length;
	__u8 next, hop_limit;
	__be32 source[4], destination[4];
};

static __always_inline struct address address4(__be32 ip)
{
	return (struct address){0, 0xffffULL << 32 | bpf_ntohl(ip)};
}

static __always_inline struct address address6(const __be32 *ip)
{
	struct address address = {
		(__u64)bpf_ntohl(ip[0]) << 32 | bpf_ntohl(ip[1]),
		(__u64)bpf_ntohl(ip[2]) << 32 | bpf_ntohl(ip[3]),
	};
	// An IPv4-mapped address on the wire must not pass for the IPv4 one.
	if (!address.high && address.low >> 32 == 0xffff)
		address.low = 1;
	return address;
}

static __always_inline bool unspecified(struct address address)
{
	return !(address.high | address.low);
}

static __always_inline bool link_local(struct address address)
{
	return address.high >> 54 == 0xfe80 >> 6;
}

// Where a packet's transport header is.
struct transport {
	__u32 offset; // 0 in a fragment after the first
	__u8 protocol;
};

struct chain {
	struct bpf_dynptr *packet;
	struct transport at;
	bool ended;
};

static long skip_extension(__u32 index, struct chain *chain)
{
	__u8 kind = chain->at.protocol;
	struct {
		__u8 next, length;
		__be16 fragment;
	} header;

	if (kind != PROTO_HOP_BY_HOP && kind != PROTO_ROUTING && kind != PROTO_FRAGMENT && kind != PROTO_AUTH &&
	    kind != PROTO_DEST_OPTIONS) {
		chain->ended = true;
		return 1;
	}
	if (bpf_dynptr_read(&header, sizeof(header), chain->packet, chain->at.offset, 0))
		return 1;
	chain->at.protocol = header.next;
	if (kind == PROTO_FRAGMENT && header.fragment & bpf_htons(0xfff8)) {
		chain->at.offset = 0;
		chain->ended = true;
		return 1;
	}
	if (kind == PROTO_FRAGMENT)
		chain->at.offset += 8;
	else if (kind == PROTO_AUTH)
		chain->at.offset += (header.length + 2) * 4;
	else
		chain->at.offset += (header.length + 1) * 8;
	return 0;
}

// skip_extensions moves from the header after IPv6's own to the transport
// header. It fails on a chain that is cut short or too long.
static __always_inline bool skip_extensions(struct bpf_dynptr *packet, struct transport *transport)
{
	struct chain chain = {packet, *transport};

	bpf_loop(MAX_EXTENSION_HEADERS + 1, skip_extension, &chain, 0);
	*transport = chain.at;
	return chain.ended;
}

// link_upkeep recognises neighbour discovery and MLD. The hop limits and the
// link-local source keep them from carrying anything off the link.
static __always_inline bool link_upkeep(const struct ipv6_header *ip, __u8 type)
{
	struct address source = address6(ip->source);

	if (type >= ICMPV6_ROUTER_SOLICIT && type <= ICMPV6_REDIRECT)
		return ip->hop_limit == 255;
	if ((type >= ICMPV6_MLD_QUERY && type <= ICMPV6_MLD_DONE) || type == ICMPV6_MLD2_REPORT)
		return ip->hop_limit == 1 && (link_local(source) || unspecified(source));
	return false;
}
