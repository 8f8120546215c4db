// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The netfilter programs, which run at POST_ROUTING and LOCAL_IN.
#pragma once

#include "report.h"

#define CACHE_BITS 10

// An entry says that the rules allowed exactly this connection under exactly
// this header. It names no nf_conn, whose address the kernel reuses.
struct allowed {
	__u64 header;
	struct connection connection;
	bool audit_denies;
};

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1 << CACHE_BITS);
	__type(key, __u32);
	__type(value, struct allowed);
} picket_cache SEC(".maps");

static __always_inline struct allowed *cache_entry(const struct connection *c)
{
	__u64 key = c->client.low ^ c->server.low << 20 ^ (__u64)c->service << 44 ^ (__u64)c->server_device << 12 ^
		    (__u64)c->client_device << 32;
	__u32 slot = key * 0x9e3779b97f4a7c15ULL >> (64 - CACHE_BITS);

	return bpf_map_lookup_elem(&picket_cache, &slot);
}

static __always_inline bool same_connection(const struct connection *a, const struct connection *b)
{
	const __u64 *x = (const __u64 *)a, *y = (const __u64 *)b;
	return !((x[0] ^ y[0]) | (x[1] ^ y[1]) | (x[2] ^ y[2]) | (x[3] ^ y[3]) | (x[4] ^ y[4]) | (x[5] ^ y[5]));
}

static __always_inline struct address tuple_address(const struct nf_conntrack_man *end, bool ipv6)
{
	if (!ipv6)
		return address4(end->u3.all[0]);
	__be32 ip[4] = {end->u3.all[0], end->u3.all[1], end->u3.all[2], end->u3.all[3]};
	return address6(ip);
}

// read_tracked takes the server from the reply tuple, where DNAT has put the
// real backend, and the client from the original one, which SNAT leaves alone.
static __always_inline void read_tracked(const struct nf_conn *ct, bool ipv6, struct event *event)
{
	const struct nf_conntrack_tuple *original = &ct->tuplehash[0].tuple, *reply = &ct->tuplehash[1].tuple;

	event->protocol = original->dst.protonum;
	event->client_port = bpf_ntohs(original->src.u.all);
	event->connection.client = tuple_address(&original->src, ipv6);
	event->connection.server = tuple_address(&reply->src, ipv6);
	event->connection.service = service(event->protocol, reply->src.u.all);
}

// read_untracked describes a packet by its own headers. It returns false for
// one that policy does not govern.
static __noinline bool read_untracked(struct sk_buff *skb, bool ipv6, struct event *event)
{
	struct connection *connection = &event->connection;
	struct transport transport;
	struct bpf_dynptr packet;
	__be16 ports[2];

	connection->service = SERVICE_UNREADABLE;
	if (bpf_dynptr_from_skb((struct __sk_buff *)skb, 0, &packet))
		return true;
	if (ipv6) {
		struct ipv6_header ip;
		__u8 type;

		if (bpf_dynptr_read(&ip, sizeof(ip), &packet, 0, 0))
			return true;
		connection->client = address6(ip.source);
		connection->server = address6(ip.destination);
		transport = (struct transport){sizeof(ip), ip.next};
		if (!skip_extensions(&packet, &transport))
			return true;
		if (transport.protocol == PROTO_ICMPV6 && transport.offset &&
		    !bpf_dynptr_read(&type, 1, &packet, transport.offset, 0) && link_upkeep(&ip, type))
			return false;
	} else {
		struct ipv4_header ip;

		if (bpf_dynptr_read(&ip, sizeof(ip), &packet, 0, 0))
			return true;
		connection->client = address4(ip.source);
		connection->server = address4(ip.destination);
		transport = (struct transport){ip.fragment & bpf_htons(0x1fff) ? 0 : (ip.version_length & 15) * 4, ip.protocol};
	}
	event->protocol = transport.protocol;
	connection->service = 0;
	if (transport.offset && !bpf_dynptr_read(ports, sizeof(ports), &packet, transport.offset, 0)) {
		event->client_port = bpf_ntohs(ports[0]);
		connection->service = service(transport.protocol, ports[1]);
	}
	return true;
}

static __always_inline bool ipsec(const struct event *event)
{
	return event->protocol == PROTO_ESP || event->connection.service == service(PROTO_UDP, bpf_htons(PORT_ESP_IN_UDP));
}

static __noinline bool sent_by_pod(const struct view *view, __u32 ifindex, const struct address *source)
{
	struct sender sender;

	return find_sender(view, ifindex, &sender) && owns_address(&sender, *source);
}

static __always_inline bool either_denies(const __u32 *matches)
{
	return denies(matches[EGRESS]) || denies(matches[INGRESS]);
}

static __always_inline bool allowed_by_rules(struct view *view, struct event *event)
{
	const struct verdict *verdict = &event->verdict;
	bool denied, denied_in_audit;

	if (!judge(view, &event->connection, &event->verdict))
		return true;
	denied = either_denies(verdict->enforced);
	denied_in_audit = either_denies(verdict->audited);
	if (denied)
		count(denies(verdict->enforced[EGRESS]) ? COUNTER_DENIED_EGRESS : COUNTER_DENIED_INGRESS);
	if (denied != denied_in_audit && event->opening)
		count(denied ? COUNTER_WOULD_ALLOW : COUNTER_WOULD_DENY);
	if (denied || denied_in_audit ||
	    (event->opening && report_allowed_until && bpf_ktime_get_boot_ns() < report_allowed_until))
		report(view, event);
	return !denied;
}

static __always_inline int filter(struct bpf_nf_ctx *ctx, bool ipv6)
{
	struct sk_buff *skb = ctx->skb;
	bool leaving = ctx->state->hook == NF_INET_POST_ROUTING;
	unsigned long nfct = skb->_nfct, ct = nfct & ~CT_INFO_MASK;
	bool reply = ct && (nfct & CT_INFO_MASK) >= CT_INFO_FIRST_REPLY;
	__u32 in = skb->skb_iif, out = 0, sender;
	struct allowed *entry = NULL;
	struct event event = {};
	struct view view;
	__u8 type;

	// The node opened this connection. A source address could not tell:
	// NodePort traffic bears the node's too.
	if (leaving ? !reply && !in : reply)
		return NF_ACCEPT;

	if (ct)
		read_tracked(bpf_rdonly_cast((void *)ct, bpf_core_type_id_kernel(struct nf_conn)), ipv6, &event);
	else if (!read_untracked(skb, ipv6, &event))
		return NF_ACCEPT;
	if (leaving)
		out = skb->dev->ifindex;
	type = BPF_CORE_READ_BITFIELD(skb, pkt_type);
	event.connection.flooded = type == PACKET_BROADCAST || type == PACKET_MULTICAST;
	// On its way into IPsec a packet has no output interface yet, and must not
	// pass for one that a pod sends to itself. The address tells that too.
	if (out == in && !event.connection.flooded)
		out = 0;
	if (!open_view(&view))
		return NF_ACCEPT; // never: programs are attached after their image
	// What the node wraps in IPsec keeps the input interface of the pod's packet
	// inside, which has been judged. Only the address tells whose the wrapper is.
	sender = in;
	if (ipsec(&event) && !sent_by_pod(&view, in, reply ? &event.connection.server : &event.connection.client))
		sender = 0;
	event.connection.client_device = reply ? out : sender;
	event.connection.server_device = reply ? sender : out;
	event.opening = !ct || (nfct & CT_INFO_MASK) == CT_INFO_NEW;

	// Only received packets use the cache. They run with softirqs off, so
	// nothing on this CPU can interleave with them and tear an entry.
	if (in)
		entry = cache_entry(&event.connection);
	// A new connection that has to be reported goes the long way.
	if (entry && entry->header == view.header && same_connection(&entry->connection, &event.connection) &&
	    !(event.opening && (entry->audit_denies || report_allowed_until)))
		return NF_ACCEPT;

	if (!allowed_by_rules(&view, &event))
		return NF_DROP;
	if (entry)
		*entry = (struct allowed){view.header, event.connection, either_denies(event.verdict.audited)};
	return NF_ACCEPT;
}

SEC("netfilter")
int picket_verdict4(struct bpf_nf_ctx *ctx)
{
	return filter(ctx, false);
}

SEC("netfilter")
int picket_verdict6(struct bpf_nf_ctx *ctx)
{
	return filter(ctx, true);
}
