// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The few kernel types that the programs read. CO-RE finds their real offsets.
#pragma once

#include <stdbool.h>
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_core_read.h>
#include <bpf/bpf_endian.h>

#define NF_DROP 0
#define NF_ACCEPT 1
#define NF_INET_POST_ROUTING 4
#define NFPROTO_IPV6 10
#define TC_NEXT (-1)
#define TC_DROP 2

// The low bits of skb->_nfct.
#define CT_INFO_MASK 7UL
#define CT_INFO_NEW 2
#define CT_INFO_FIRST_REPLY 3

#define PACKET_BROADCAST 1
#define PACKET_MULTICAST 2

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct net_device {
	int ifindex;
};

struct sk_buff {
	struct net_device *dev;
	unsigned long _nfct;
	int skb_iif;
	__u8 pkt_type : 3;
};

struct nf_hook_state {
	__u8 hook;
};

struct bpf_nf_ctx {
	const struct nf_hook_state *state;
	struct sk_buff *skb;
};

union nf_inet_addr {
	__u32 all[4];
};

union nf_conntrack_man_proto {
	__be16 all;
};

struct nf_conntrack_man {
	union nf_inet_addr u3;
	union nf_conntrack_man_proto u;
};

struct nf_conntrack_tuple {
	struct nf_conntrack_man src;
	struct {
		__u8 protonum;
	} dst;
};

struct nf_conntrack_tuple_hash {
	struct nf_conntrack_tuple tuple;
};

struct nf_conn {
	struct nf_conntrack_tuple_hash tuplehash[2];
};

struct bpf_array {
	char value[0];
};

// Any type that starts with 64 bits would do, to read a word through.
struct __kernel_timespec {
	long long tv_sec;
};

#pragma clang attribute pop

extern void *bpf_rdonly_cast(const void *object, __u32 type_id) __ksym;
extern int bpf_dynptr_from_skb(struct __sk_buff *skb, __u64 flags, struct bpf_dynptr *packet) __ksym;
