// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The source guard, which sees each frame that a pod sends.
#pragma once

#include "report.h"

#define ETHER_IPV4 0x0800
#define ETHER_ARP 0x0806
#define ETHER_IPV6 0x86dd

struct ethernet_header {
	__u8 destination[6];
	__be16 source[3];
	__be16 type;
};

struct arp_header {
	__be16 hardware, protocol;
	__u8 hardware_size, protocol_size;
	__be16 operation;
	__be16 sender_mac[3];
	__be32 sender_ip;
} __attribute__((packed));

// A forged MAC matters only on a bridge, which would learn it and hand over
// another pod's frames.
static __always_inline bool owns_mac(const struct sender *sender, __be16 first, __be16 second, __be16 third)
{
	__u64 mac = (__u64)bpf_ntohs(first) << 32 | (__u64)bpf_ntohs(second) << 16 | bpf_ntohs(third);
	return !(sender->link & DEVICE_BRIDGED) || mac == (sender->link & 0xffffffffffffULL);
}

static __always_inline bool honest_arp(struct __sk_buff *skb, const struct sender *sender)
{
	struct arp_header arp;

	if (bpf_skb_load_bytes(skb, sizeof(struct ethernet_header), &arp, sizeof(arp)))
		return false;
	// A probe for a duplicate address has no sender yet.
	return arp.protocol == bpf_htons(ETHER_IPV4) && arp.hardware_size == 6 && arp.protocol_size == 4 &&
	       owns_mac(sender, arp.sender_mac[0], arp.sender_mac[1], arp.sender_mac[2]) &&
	       (!arp.sender_ip || owns_address(sender, address4(arp.sender_ip)));
}

// honest_icmpv6 looks behind extension headers for messages that would
// redirect a neighbour's traffic.
static __noinline bool honest_icmpv6(struct __sk_buff *skb, const struct sender *sender, const struct ipv6_header *ip)
{
	struct transport transport = {sizeof(struct ethernet_header) + sizeof(*ip), ip->next};
	bool anonymous = unspecified(address6(ip->source));
	struct bpf_dynptr packet;
	__be32 target[4];
	__u8 type;

	if (bpf_dynptr_from_skb(skb, 0, &packet) || !skip_extensions(&packet, &transport))
		return false;
	if (transport.protocol != PROTO_ICMPV6 || !transport.offset)
		return !anonymous;
	if (bpf_dynptr_read(&type, 1, &packet, transport.offset, 0))
		return false;
	if (type == ICMPV6_ROUTER_ADVERT || type == ICMPV6_REDIRECT)
		return false;
	if (type == ICMPV6_NEIGHBOUR_ADVERT)
		return !bpf_dynptr_read(target, sizeof(target), &packet, transport.offset + 8, 0) &&
		       owns_address(sender, address6(target));
	return !anonymous || link_upkeep(ip, type);
}

// read_frame copies part of a frame, directly where it is in one piece.
static __always_inline bool read_frame(struct __sk_buff *skb, __u32 offset, void *to, __u32 size)
{
	void *start = (void *)(long)skb->data + offset;

	if (start + size > (void *)(long)skb->data_end)
		return !bpf_skb_load_bytes(skb, offset, to, size);
	__builtin_memcpy(to, __builtin_assume_aligned(start, 4), size);
	return true;
}

static __always_inline bool honest(struct __sk_buff *skb)
{
	const struct ethernet_header *ethernet = (void *)(long)skb->data;
	struct sender sender;
	struct view view;
	__be16 type;

	if ((void *)(ethernet + 1) > (void *)(long)skb->data_end || !open_view(&view))
		return false;
	// A bridge keeps tagged frames, and other protocols, from netfilter.
	if (!find_sender(&view, skb->ifindex, &sender) || skb->vlan_present)
		return false;
	type = ethernet->type;
	if (sender.link & DEVICE_FORWARDS)
		return type == bpf_htons(ETHER_IPV4) || type == bpf_htons(ETHER_IPV6) || type == bpf_htons(ETHER_ARP);
	if (!owns_mac(&sender, ethernet->source[0], ethernet->source[1], ethernet->source[2]))
		return false;

	if (type == bpf_htons(ETHER_IPV4)) {
		__be32 source;

		return read_frame(skb, sizeof(*ethernet) + offsetof(struct ipv4_header, source), &source, sizeof(source)) &&
		       owns_address(&sender, address4(source));
	}
	if (type == bpf_htons(ETHER_IPV6)) {
		struct ipv6_header ip;
		struct address source;

		if (!read_frame(skb, sizeof(*ethernet), &ip, sizeof(ip)))
			return false;
		source = address6(ip.source);
		if (owns_address(&sender, source))
			return ip.next == PROTO_TCP || ip.next == PROTO_UDP || honest_icmpv6(skb, &sender, &ip);
		return unspecified(source) && honest_icmpv6(skb, &sender, &ip);
	}
	return type == bpf_htons(ETHER_ARP) && honest_arp(skb, &sender);
}

// The guard never accepts, so that other tc programs still run.
SEC("tcx/ingress")
int picket_guard(struct __sk_buff *skb)
{
	if (honest(skb))
		return TC_NEXT;
	count(COUNTER_FORGED);
	return TC_DROP;
}
